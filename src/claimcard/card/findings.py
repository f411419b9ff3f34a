"""What the tests of a candidate subspace found."""

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pydantic import Field

from typing import Any
from claimcard.core.record import Record
from claimcard.core.stored import StoredSubspace
from claimcard.report.result import NestedResult


Figure: TypeAlias = bool | int | float | str | list[float] | list[str] | None
CandidateVerdict: TypeAlias = Literal["carries", "partial", "inert", "inconclusive"]


class Finding(Record):
    """One test's result. A test without a pass mark is only `measured`."""

    test: str = ""
    status: Literal["passed", "failed", "measured", "not run"]
    summary: str
    pass_mark: str | None = None
    figures: dict[str, Figure]

    def __getitem__(self, figure: str) -> Any:
        return self.figures[figure]


def judged(passed: Any, summary: str, pass_mark: str, **figures: Any) -> Finding:
    return Finding(
        status="passed" if passed else "failed", summary=summary, pass_mark=pass_mark, figures=_plain(figures)
    )


def measured(summary: str, **figures: Any) -> Finding:
    return Finding(status="measured", summary=summary, figures=_plain(figures))


def not_run(reason: str) -> Finding:
    return Finding(status="not run", summary=reason, figures={})


def _plain(figures: dict[str, Any]) -> dict[str, Figure]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in figures.items()}


class Profile(NestedResult):
    """A candidate, and what its tests found. `profile[test]` gives one finding.

    Attributes:
        site: Where the candidate lies.
        method: How it was found.
        rank: Its number of dimensions.
        fitted_on: The number of rows that we fitted it on. None if the user supplied it.
        tested_on: The number of rows that the tests used.
        depends_on_basis: Whether it is made of the site's own coordinates, such as neurons.
        findings: One for each test.
        patterns: What it means where the tests disagree, by name.
    """

    _described_by = "claimcard.auditing.card_description:profile"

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
    """The tested subspace's own figures, on held-out examples, with their 95% intervals.

    Attributes:
        own: Whether the user gave it.
        share, low, high: Its part of the site's effect. Bounds of ±10 mean that the site shows no effect to share.
        auc, auc_low, auc_high: How well its coordinates alone tell the concept, within labels.
    """

    own: bool
    share: float
    low: float
    high: float
    auc: float | None
    auc_low: float | None
    auc_high: float | None


class Entry(Record):
    """A source's best candidate. All but `choosing_miss` is measured on the held-out half.

    Attributes:
        units: The neurons, heads, components or features that it is made of.
        miss: Its distance from the whole site's effect, pair by pair: 0 is equal, and 1 is no effect.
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
    """Candidates at one site. `smallest` names the source whose unit carries the effect and beats its controls."""

    site: str
    entries: list[Entry]
    smallest: str | None
    summary: str
    stored: StoredSubspace

    @property
    def subspace(self) -> Any:
        """The candidate that was chosen, and that the profile tests."""
        return self.stored.restored()

    def __getitem__(self, source: str) -> Entry:
        return {entry.source: entry for entry in self.entries}[source]
