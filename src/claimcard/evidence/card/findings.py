"""What the tests of a candidate subspace found."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pydantic import Field

from claimcard.core import optional
from claimcard.core.record import Record
from claimcard.report.result import NestedResult

# MERGED: A subspace as plain numbers, for a result that is stored as JSON.


class StoredSubspace(Record):
    """`write` is None where it equals `read`."""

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


# MERGED: What it means when a candidate's tests disagree.


MEANINGS = {
    "answer's direction": "All that was found is the answer's own direction. The candidate carries the concept's "
    "effect, and carries other differences between inputs as well, so it is not shown to be the concept's. "
    "Look at an earlier site.",
    "whole state": "The candidate spans so much of its site that it would carry any effect, so it locates nothing.",
    "redundant": "The candidate carries the effect, yet removing it does not end it, or a second subspace carries it "
    "too. Another pathway can stand in, so editing this one will not stop the use.",
    "merely controllable": "Steering along the candidate moves the output, and real changes of the concept within it "
    "do not. That describes the direction, and says nothing of what the model does by itself.",
    "conditional": "The candidate's effect differs between inputs or groups. Claim it only where it was found.",
    "entangled": "The edit also moves other things, or leaves the states that real inputs reach. Its effect cannot be "
    "attributed to the concept alone.",
    "illusory": "The effect needs a part of the direction that real inputs do not move, or that nothing reads. The "
    "patch creates a pathway that the model does not use.",
    "wrong unit": "The site carries the concept's effect and this candidate does not. The representation may be "
    "nonlinear, spread more widely, or rebuilt later.",
}


def patterns(findings: Sequence[Finding]) -> dict[str, str]:
    by_test = {finding.test: finding for finding in findings}

    def status(test: str) -> str:
        return by_test[test].status if test in by_test else "not run"

    def figure(test: str, name: str) -> Any:
        return (by_test[test].figures.get(name) if test in by_test else None) or 0

    influential = status("patch") == "passed"
    mediates = status("mediation") == "passed"
    only_joint_erasure_works = figure("joint_edits", "left_here") >= 0.5 > figure("joint_edits", "left_together")
    has_a_spare = (
        only_joint_erasure_works
        or figure("removal", "left") >= 0.5
        or figure("uniqueness", "second_share") >= 0.5
        or figure("mediation", "one_sided")
    )
    is_uneven = status("across_groups") == "failed" or abs(figure("patch", "m")) < figure("patch", "r") / 2
    is_large = status("minimal") == "failed" and figure("minimal", "rank") > 1
    carries_the_rest = figure("selective", "other_share_low") > figure("selective", "limit")
    holds = {
        "answer's direction": influential and carries_the_rest and not is_large,
        "whole state": influential and is_large,
        "redundant": mediates and has_a_spare,
        "merely controllable": status("patch") == "failed" and figure("addition", "steers"),
        "conditional": influential and is_uneven,
        "entangled": influential and "failed" in (status("specificity"), status("reachability")),
        "illusory": influential and status("illusion") == "failed",
        "wrong unit": figure("mediation", "site_shows_use") and not mediates,
    }
    return {name: MEANINGS[name] for name in holds if holds[name]}
