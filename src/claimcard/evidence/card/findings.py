"""The results of a candidate subspace's tests, and the patterns that explain disagreements between them."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pydantic import Field

from claimcard.core import optional
from claimcard.core.record import Record
from claimcard.report.result import NestedResult

Figure: TypeAlias = bool | int | float | str | list[float] | list[str] | None
CandidateVerdict: TypeAlias = Literal["carries", "partial", "inert", "inconclusive"]

MEANINGS = {
    "answer's direction": "All that was found is the answer's own direction. The candidate carries the concept's "
    "effect, but also other differences between inputs, so it is not shown to be specific to the concept. "
    "Audit an earlier site.",
    "whole state": "The candidate spans so much of its site that it would carry any effect, so it localises nothing.",
    "redundant": "The candidate carries the effect, but the effect survives its removal, or a second subspace "
    "carries it too. Another pathway can replace this one, so editing it will not stop the use.",
    "merely controllable": "Steering along the candidate changes the output, but real changes of the concept along "
    "it do not. The direction can control the model, which does not show that the model uses it.",
    "conditional": "The candidate's effect differs between inputs or groups. Claim it only where it was found.",
    "entangled": "The edit has side effects, or produces activations unlike those of real inputs. Its effect cannot "
    "be attributed to the concept alone.",
    "illusory": "The effect depends on a component of the direction that real inputs do not change, or that the "
    "model does not read. The patch creates a pathway that the model does not use.",
    "wrong unit": "The site carries the concept's effect and this candidate does not. The representation may be "
    "nonlinear, more widely distributed, or reconstructed in a later layer.",
}


class StoredSubspace(Record):
    """A subspace as plain numbers, for a result that is stored as JSON. `write` is None if it equals `read`."""

    read: list[list[float]]
    write: list[list[float]] | None
    centre: list[float]
    method: str
    model: str
    site: str

    @classmethod
    def of(cls, subspace: Any, method: str, model: str, site: object) -> "StoredSubspace":
        read, write, centre = subspace.read.tolist(), subspace.write.tolist(), subspace.centre.tolist()
        return cls(
            read=read, write=None if write == read else write, centre=centre, method=method, model=model, site=str(site)
        )

    def restored(self) -> Any:
        return (
            optional.network_backend()
            .Subspace(self.read, self.write or self.read, self.centre)
            .marked(self.method, self.model, self.site)
        )


class Finding(Record):
    """One test's result. A test without a pass criterion has the status `measured`."""

    test: str = ""
    status: Literal["passed", "failed", "measured", "not run"]
    summary: str
    pass_mark: str | None = None
    figures: dict[str, Figure]

    def __getitem__(self, figure: str) -> Any:
        return self.figures[figure]


def judged(passed: Any, summary: str, pass_mark: str, **figures: Any) -> Finding:
    return Finding(
        status="passed" if passed else "failed", summary=summary, pass_mark=pass_mark, figures=_as_builtins(figures)
    )


def measured(summary: str, **figures: Any) -> Finding:
    return Finding(status="measured", summary=summary, figures=_as_builtins(figures))


def not_run(reason: str) -> Finding:
    return Finding(status="not run", summary=reason, figures={})


def _as_builtins(figures: dict[str, Any]) -> dict[str, Figure]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in figures.items()}


class Profile(NestedResult):
    """A candidate subspace and the results of its tests. `profile[test]` returns one finding.

    Attributes:
        site: The candidate's site.
        method: How the candidate was found.
        rank: Its number of dimensions.
        fitted_on: The number of rows that it was fitted on. None if the user supplied it.
        tested_on: The number of rows that the tests used.
        depends_on_basis: Whether it consists of the site's own coordinates, such as neurons.
        findings: One finding per test.
        patterns: The name and explanation of each disagreement between the tests.
    """

    _described_by = "claimcard.evidence.card.description:profile"

    kind: Literal["profile"] = Field(default="profile", exclude=True)
    site: str
    method: str
    rank: int
    fitted_on: int | None
    tested_on: int
    depends_on_basis: bool
    findings: list[Finding]
    patterns: dict[str, str]

    def __getitem__(self, test: str) -> Finding:
        return {finding.test: finding for finding in self.findings}[test]


class CandidateResult(Record):
    """The tested subspace's statistics on held-out examples, with their 95% intervals.

    Attributes:
        own: Whether the user supplied the subspace.
        share, low, high: Its share of the site's effect. Bounds of ±10 mean that the site shows no effect.
        miss: Its relative distance from the site's effect, as in `Entry`. None on cards of earlier releases.
        auc, auc_low, auc_high: How well its coordinates alone predict the concept, within labels. The user's vector or
            linear model keeps its sign, so its AUC is under 0.5 if it points to the concept's first value.
    """

    own: bool
    share: float
    low: float
    high: float
    miss: float | None = None
    auc: float | None
    auc_low: float | None
    auc_high: float | None


class Entry(Record):
    """One source's best candidate. Everything except `choosing_miss` is measured on the held-out half.

    Attributes:
        units: The neurons, heads, components or features that it consists of.
        miss: Its relative distance from the whole site's effect, pair by pair: 0 if equal, and 1 if it has no effect.
    """

    source: str
    rank: int
    units: str
    choosing_miss: float
    share: float
    share_low: float | None = None
    share_high: float | None = None
    miss: float
    carries: bool
    controls: Finding


class Comparison(Record):
    """The candidates at one site. `smallest` names the source whose unit carries the effect and beats its controls."""

    site: str
    entries: list[Entry]
    smallest: str | None
    summary: str
    stored: StoredSubspace

    @property
    def subspace(self) -> Any:
        """The chosen candidate, which the profile tests."""
        return self.stored.restored()

    def __getitem__(self, source: str) -> Entry:
        return {entry.source: entry for entry in self.entries}[source]


def patterns(findings: Sequence[Finding]) -> dict[str, str]:
    by_test = {finding.test: finding for finding in findings}

    def status(test: str) -> str:
        return by_test[test].status if test in by_test else "not run"

    def statistic(test: str, name: str) -> Any:
        return (by_test[test].figures.get(name) if test in by_test else None) or 0

    influential = status("patch") == "passed"
    mediates = status("mediation") == "passed"
    only_joint_erasure_works = statistic("joint_edits", "left_here") >= 0.5 > statistic("joint_edits", "left_together")
    has_backup = (
        only_joint_erasure_works
        or statistic("removal", "left") >= 0.5
        or statistic("uniqueness", "second_share") >= 0.5
        or statistic("mediation", "one_sided")
    )
    is_uneven = status("across_groups") == "failed" or abs(statistic("patch", "m")) < statistic("patch", "r") / 2
    is_large = status("minimal") == "failed" and statistic("minimal", "rank") > 1
    is_unselective = statistic("selective", "other_share_low") > statistic("selective", "limit")
    holds = {
        "answer's direction": influential and is_unselective and not is_large,
        "whole state": influential and is_large,
        "redundant": mediates and has_backup,
        "merely controllable": status("patch") == "failed" and statistic("addition", "steers"),
        "conditional": influential and is_uneven,
        "entangled": influential and "failed" in (status("specificity"), status("reachability")),
        "illusory": influential and status("illusion") == "failed",
        "wrong unit": statistic("mediation", "site_shows_use") and not mediates,
    }
    return {name: MEANINGS[name] for name in holds if holds[name]}
