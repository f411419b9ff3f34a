"""The smallest effects that count as use."""

import math
from numbers import Real
from typing import Any, Literal

from pydantic import BaseModel

from claimcard.core.errors import InputError
from claimcard.core.record import Record

DECISION_MARGIN = 0.05


class Margins(Record):
    """The smallest effects that count as use. They are policy, and the card prints them.

    Args:
        mean: For the signed effect M.
        size: For its root mean square R. Twice `mean` unless given.
        unit: That of `mean` and `size`: `"sigma"`, the spread of the output, or `"logit"`. Logits are divided by
            their σ, and then hold on probabilities too.
        decisions: For the flip rate: of the cases that get a decision under either value of the concept, the
            share that gets it under only one. It is None on a card of format 1, whose decisions were not tested.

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
        """The margin that decisions are held to. The margins of an old card, which have none, get the default."""
        return self.decisions or DECISION_MARGIN

    def in_sigmas(self, sigma: Any) -> tuple[Any, Any]:
        """The margins in units of an output's spread, whatever their own `unit`.

        Args:
            sigma: The σ of the output's logit: a number, or an array with one for each output.

        Returns:
            `mean` and `size`, in σ.

        Examples:
            >>> cc.Margins(0.5, unit="logit").in_sigmas(2.0)
            (0.25, 0.5)
        """
        if self.unit == "sigma":
            return self.mean, self.size
        return self.mean / sigma, self.size / sigma
