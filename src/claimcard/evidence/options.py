"""The margins and other options of an audit, shared by the Python API, the command line and suites.

To add an option, add a field here and a flag of the same name in `cli/audit.py`. This module does not import torch, so
invalid options are rejected immediately.
"""

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from claimcard.core.constants import CANDIDATE_SOURCES, MIN_CONTROLS, check_name
from claimcard.core.errors import InputError, check_at_least, invalid_option_error
from claimcard.core.record import Record
from claimcard.core.site import Site
from claimcard.model.outputs import OperatingPoint

DECISION_MARGIN = 0.05
DECISIONS = ("explore", "record", "monitor", "sensitivity", "release", "general")
Role: TypeAlias = Literal["nuisance", "intended"]
Function = TypeVar("Function", bound=Callable[..., Any])


class Margins(Record):
    """The smallest effects that count as use. They are a policy choice, and are printed on the card.

    Args:
        mean: The margin for M, the signed mean change of the output.
        size: The margin for R, the root mean square change. Defaults to twice `mean`.
        unit: The unit of `mean` and `size`: `"sigma"`, the output's standard deviation, or `"logit"`. Margins in
            logits are divided by the logit's σ, and then also apply to probabilities.
        decisions: The margin for the flip rate: among cases that get a decision under either concept value, the
            share that gets it under only one. None on a card of format 1, whose decisions were not tested.

    Raises:
        InputError: If a margin is not positive, the unit is unknown, or `decisions` is not between 0 and 1.

    Examples:
        >>> print(cc.Margins(decisions=0.02))
        flip rate 2%, M 0.1σ and R 0.2σ
    """

    mean: float = 0.1
    size: float = 0.2
    unit: Literal["sigma", "logit"] = "sigma"
    decisions: float | None = DECISION_MARGIN

    def __init__(
        self,
        mean: float = 0.1,
        size: float | None = None,
        unit: str = "sigma",
        decisions: float | None = DECISION_MARGIN,
    ) -> None:
        size = 2 * mean if size is None and isinstance(mean, Real) else size
        positive = all(isinstance(margin, Real) and 0 < margin < math.inf for margin in (mean, size))
        if not positive or unit not in ("sigma", "logit"):
            raise InputError(f"The margins are {mean} and {size} {unit}. Give positive numbers, in 'sigma' or 'logit'.")
        if decisions is not None and not (isinstance(decisions, Real) and 0 < decisions < 1):
            raise InputError(f"The decision margin is {decisions!r}. Give a share between 0 and 1, such as 0.05.")
        BaseModel.__init__(self, mean=mean, size=size, unit=unit, decisions=decisions)

    def __str__(self) -> str:
        unit = "σ" if self.unit == "sigma" else " logits"
        decisions = "" if self.decisions is None else f"flip rate {100 * self.decisions:g}%, "
        return f"{decisions}M {self.mean:g}{unit} and R {self.size:g}{unit}"

    @property
    def share(self) -> float:
        """The margin for the flip rate, or the default for a card of format 1, which has none."""
        return self.decisions or DECISION_MARGIN

    def in_sigmas(self, sigma: Any) -> tuple[Any, Any]:
        """Convert the margins from their own `unit` to units of an output's standard deviation.

        Args:
            sigma: The standard deviation of the output's logit: a number, or an array with one entry per output.

        Returns:
            `mean` and `size`, in σ.

        Examples:
            >>> cc.Margins(0.5, unit="logit").in_sigmas(2.0)
            (0.25, 0.5)
        """
        if self.unit == "sigma":
            return self.mean, self.size
        return self.mean / sigma, self.size / sigma


class AuditOptions(BaseModel):
    """The options of `audit`, other than the model and the examples.

    Args:
        sites: Where to probe and edit. Defaults to the blocks' outputs, at the position that the head reads. With `[]`,
            and for any predictor, nothing is probed and the verdict comes from the outputs alone.
        seed: The seed for every split, shuffle and choice of donor.
        decision: The purpose of the audit, which determines the tests and sample sizes: `explore`, `record`, `monitor`,
            `sensitivity`, `release` or `general`.
        role: Whether the concept is a `nuisance`, or one that the model is `intended` to use. This determines the
            recommended action.
        margins: The smallest effects that count as use.
        threshold: The deployed decision threshold: a probability for a classifier (of the second class, if it is
            binary), or a value for a regressor. By default the decision is the largest output.
        top: An alternative to `threshold`: the fraction of top scores that gets the decision, such as 0.02. With
            `within`, the number of places in each query.
        within: For a ranker, the column of the examples' table that holds each candidate's query.
        candidate: The subspace to test. Either a source (`mean_shift`, `leace`, `probe`, `pca`, `das`, `features`,
            `neurons` or `heads`), an autoencoder, or your own vector, fitted linear scikit-learn model or pipeline, or
            `Subspace`, optionally one per site. The candidates in a list are compared.
        steering: A steering vector to add at the named sites, or one vector per site.
        controls: The number of matched controls to run at every site. By default, 19 run at the candidate's site only.
        seeds: Further seeds for splitting the same rows. They test the `stable` rung, and are not a replication.
        checkpoints: Other modules, subjects or model names in which to replicate the candidate's result.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    sites: tuple[Site, ...] | None = None
    seed: int = 0
    decision: str | None = None
    role: Role | None = None
    margins: Margins = Field(default_factory=Margins)
    threshold: float | None = None
    top: float | None = None
    within: str | None = None
    candidate: Any = "mean_shift"
    steering: Any = None
    controls: int | None = None
    seeds: tuple[int, ...] = ()
    checkpoints: tuple[Any, ...] = ()

    @classmethod
    def of(cls, where: str = "the options", /, **options: Any) -> Self:
        """Validate the options, raising an `InputError` that names any invalid option."""
        try:
            return cls(**options)
        except ValidationError as error:
            raise invalid_option_error(error, where, cls.model_fields) from error

    @property
    def operating_point(self) -> OperatingPoint:
        return OperatingPoint(self.threshold, self.top, self.within)

    @property
    def control_count(self) -> int:
        return self.controls or MIN_CONTROLS

    def decision_at_least(self, decision: str | None) -> bool:
        """Whether the audit's `decision` is at least as demanding as this one. Always true for None."""
        order = (None, *DECISIONS)
        return order.index(self.decision) >= order.index(decision)

    @property
    def has_custom_candidate(self) -> bool:
        """Whether the user asked for a candidate other than the default."""
        candidates = self.candidate if isinstance(self.candidate, list | tuple) else [self.candidate]
        return not all(isinstance(name, str) and name == "mean_shift" for name in candidates)

    def check_needs_no_sites(self, cause: str) -> None:
        """Raise an error if any option needs sites inside the model. `cause` says why this audit has no sites."""
        is_given = {
            "sites (--site)": bool(self.sites),
            "candidate": self.has_custom_candidate,
            "steering": self.steering is not None,
            "controls": self.controls is not None,
            "seeds (--replicate-seed)": bool(self.seeds),
            "checkpoints (--checkpoint)": bool(self.checkpoints),
        }
        for name in filter(is_given.get, is_given):
            raise InputError(f"The option {name} needs sites inside a network, and {cause}. Leave it out.")

    @field_validator("sites", mode="plain")
    @classmethod
    def _parse_sites(cls, sites: Any) -> tuple[Site, ...] | None:
        if sites is None:
            return None
        return tuple(map(Site.parse, [sites] if isinstance(sites, Site | str) else sites))

    @field_validator("decision", "role", mode="before")
    @classmethod
    def _normalise_case(cls, name: Any) -> Any:
        return name.strip().lower() if isinstance(name, str) else name

    @field_validator("margins", mode="before")
    @classmethod
    def _fill_decision_margin(cls, margins: Any) -> Any:
        """Add the default flip rate margin to margins from a card of format 1, since every audit needs one."""
        if isinstance(margins, Margins):
            return margins.model_copy(update={"decisions": margins.share})
        return Margins() if margins is None else margins

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        check_name("decision", self.decision, DECISIONS)
        OperatingPoint(self.threshold, self.top, self.within)
        if self.within is not None:
            self.check_needs_no_sites("a ranking is audited from its scores alone")
        check_at_least(0, seed=self.seed)
        if self.sites == ():
            self.check_needs_no_sites("this audit has none (sites=[], --no-sites)")
        if min(self.seeds, default=0) < 0:
            raise InputError("A replication seed is negative. Give non-negative integers.")
        if self.controls is not None and self.controls < MIN_CONTROLS:
            raise InputError(
                f"{self.controls} controls are too few for a significant result. Use {MIN_CONTROLS} or more."
            )
        for name in self.candidate if isinstance(self.candidate, list | tuple) else [self.candidate]:
            if isinstance(name, str):
                check_name(
                    "candidate",
                    name,
                    CANDIDATE_SOURCES,
                    ", a saved subspace, a .npy vector, or an autoencoder's folder",
                )
        return self


def expand_options(function: Function) -> Function:
    """Expand a function's `**options` in its signature and docstring, for `help` and for editors."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, field in AuditOptions.model_fields.items():
        if name not in signature.parameters:
            default = None if field.default_factory else field.default
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    option_docs = (inspect.getdoc(AuditOptions) or "").partition("Args:\n")[2]
    docstring = inspect.getdoc(function) or ""
    function.__doc__ = docstring.replace("    **options: Those of `AuditOptions`.", option_docs)
    return function
