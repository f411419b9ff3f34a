"""What changed between two cards."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from pydantic import Field

from claimcard.core.arrays import Floats, Indices
from claimcard.core.record import Record
from claimcard.core.stats import codes
from claimcard.evidence.bounds import ALPHA, Bounded, change_of_rate, change_of_share
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.records import Effect
from claimcard.report.document import Document, Table, notes, number, span
from claimcard.report.result import NestedResult

# MERGED: Changes between two cards of the same pairs. Each pair is compared with itself, which takes out most of the noise.


@dataclass(frozen=True, eq=False)
class SharedRows:
    before: RowResults
    after: RowResults
    group: Indices

    @classmethod
    def of(cls, before: ClaimCard, after: ClaimCard) -> "SharedRows | None":
        if not (before.per_row and after.per_row and before.boundary.data == after.boundary.data):
            return None
        return cls(before.per_row, after.per_row, codes(np.array(before.per_row.group or before.per_row.pair)))

    def accuracy_change(self) -> Bounded | None:
        if self.before.is_right is None or self.after.is_right is None:
            return None
        return change_of_rate(1.0 * np.array(self.after.is_right) - np.array(self.before.is_right), self.group)

    def share_change(self, before: ClaimCard, after: ClaimCard) -> Bounded | None:
        """Of the share at stake between the two values that head both cards."""
        old, new = before.decisions, after.decisions
        if not (old and new and self.before.decision and self.after.decision) or (old.first, old.second) != (
            new.first,
            new.second,
        ):
            return None
        members = {key: row for row, key in enumerate(zip(self.before.pair, self.before.value, strict=True))}
        whole = [pair for pair, value in members if value == old.first and (pair, old.second) in members]
        if not whole:
            return None
        couples = np.array([[members[pair, old.first], members[pair, old.second]] for pair in whole])

        def counts(rows: RowResults) -> tuple[Floats, Floats]:
            decisions = np.array(rows.decision)[couples]
            flips = decisions[:, 0] != decisions[:, 1]
            if decisions.dtype == bool:
                return flips, (decisions ^ (decisions.mean() > 0.5)).any(1)  # The rarer decision, as in an audit.
            return 2 * flips, 1 + flips  # A change of answer is two cases.

        found = change_of_share(counts(self.before), counts(self.after), self.group[couples[:, 0]])
        reach = max(found.quantile(ALPHA) * found.error, 1 - ALPHA ** (1 / (found.degrees + 1)))
        return Bounded(found.value, found.value - reach, found.value + reach)


Interval = tuple[float, float, float]  # A value, and its lower and upper bounds.


class Change(Record):
    """A figure before and after, with the 95% interval of the difference.

    An interval that `is_paired` comes from the same examples under both models. Any other treats the two audits as
    independent, so it is too wide where they share examples.
    """

    figure: str
    before: float
    after: float
    low: float
    high: float
    is_paired: bool = False

    @property
    def is_clear(self) -> bool:
        return not self.low <= 0 <= self.high


class Difference(NestedResult):
    """What changed between two cards.

    Attributes:
        findings: Each verdict, rung or action that differs, as (before, after).
        changes: Each figure that both cards hold, with the interval of its change.
        warnings: Each way in which the audits themselves differ, such as their data.
    """

    kind: Literal["difference"] = Field(default="difference", exclude=True)
    findings: dict[str, tuple[str, str]]
    changes: list[Change]
    warnings: list[str]

    def _document(self) -> Document:
        return _difference_document(self)


def diff(before: ClaimCard, after: ClaimCard) -> Difference:
    """Compare two cards, such as those of a model before and after retraining.

    Args:
        before: The earlier card.
        after: The later card.

    Returns:
        The findings that differ, and the change of each figure with its interval.

    Examples:
        >>> card = cc.audit(model, examples, ["1"])
        >>> cc.diff(card, card).findings
        {}
    """
    old_findings = _findings(before)
    new_findings = _findings(after)
    findings = {}
    for name, old in old_findings.items():
        if name in new_findings and new_findings[name] != old:
            findings[name] = (old, new_findings[name])

    new_boundary = _boundary(after)
    warnings = []
    for name, setting in _boundary(before).items():
        if new_boundary[name] != setting:
            warnings.append(f"The {name} changed, from {setting} to {new_boundary[name]}.")
    return Difference(findings=findings, changes=_changes(before, after), warnings=warnings)


def _findings(card: ClaimCard) -> dict[str, str]:
    named = {"verdict": card.verdict.value, "action": card.action.name, "rung": card.rung or "none"}
    return named | {f"{site.name}: verdict": site.verdict.value for site in card.sites}


def _boundary(card: ClaimCard) -> dict[str, object]:
    boundary = card.boundary
    return {
        "model": f"{boundary.model} ({boundary.fingerprint_of} {boundary.weights})",
        "number type": boundary.dtype,
        "data": f"{card.rows:,} rows ({boundary.data})",
        "concept": f"{card.concept} {card.concept_values}",
        "outputs": f"{len(card.outputs)} {card.output_kind} {card.outputs[:8]}",
        "sites": [site.name for site in card.sites],
        "kind of edit": boundary.edit,
        "margins": str(card.margins),
        "rule for verdicts": card.rule,
        "operating point": (card.decisions.threshold, card.decisions.top) if card.decisions else (None, None),
        "decision": card.decision,
        "seed": boundary.seed,
    }


def _changes(before: ClaimCard, after: ClaimCard) -> list[Change]:
    """Decisions and accuracy, then the input's effect, then each site that both cards hold."""
    changes = []
    shared = SharedRows.of(before, after)
    if before.decisions and after.decisions:
        old_share = (before.decisions.share, before.decisions.low, before.decisions.high)
        new_share = (after.decisions.share, after.decisions.low, after.decisions.high)
        change = _change("input: share of decisions at stake", old_share, new_share)
        changes.append(_narrowed(change, shared.share_change(before, after) if shared else None))
    old_errors = before.values and before.values.errors
    new_errors = after.values and after.values.errors
    if old_errors and new_errors:
        old, new = ((each.accuracy.value, each.accuracy.low, each.accuracy.high) for each in (old_errors, new_errors))
        changes.append(_narrowed(_change("accuracy", old, new), shared.accuracy_change() if shared else None))
    changes += _effects("input", before.input_effect, after.input_effect)

    later_sites = {site.name: site for site in after.sites}
    for site in before.sites:
        if later := later_sites.get(site.name):
            old_auc = (site.probe.auc, site.probe.low, site.probe.high)
            new_auc = (later.probe.auc, later.probe.low, later.probe.high)
            changes.append(_change(f"{site.name}: AUC", old_auc, new_auc))
            changes += _effects(site.name, site.effect, later.effect)
    return changes


def _narrowed(change: Change, paired: Bounded | None) -> Change:
    """The paired interval, if it is of the same figure."""
    if paired is None or not math.isclose(paired.value, change.after - change.before, abs_tol=1e-9):
        return change
    return change.model_copy(update={"low": paired.low, "high": paired.high, "is_paired": True})


def _effects(place: str, before: Effect, after: Effect) -> list[Change]:
    """The largest R on each card, and the signed effect of the first contrast that both hold."""
    old_r = (before.logit.r.value, before.logit.r.low, before.logit.r.high)
    new_r = (after.logit.r.value, after.logit.r.low, after.logit.r.high)
    size = _change(f"{place}: R, in σ", old_r, new_r)
    for old, new in product(before.decisive, after.decisive):
        if (old.first, old.second, old.output) == (new.first, new.second, new.output):
            name = f"{place}: effect"
            if before.others:
                name += f" on {old.output}, {old.first} → {old.second}"
            return [size, _change(name, (old.mean, old.low, old.high), (new.mean, new.low, new.high))]
    return [size]


def _change(figure: str, before: Interval, after: Interval) -> Change:
    old, old_low, old_high = before
    new, new_low, new_high = after
    # Independent errors add in quadrature. Each side is taken apart, because the intervals need not be symmetric.
    low = new - old - math.hypot(new - new_low, old_high - old)
    high = new - old + math.hypot(new_high - new, old - old_low)
    return Change(figure=figure, before=old, after=new, low=low, high=high)


def _difference_document(found: Difference) -> Document:
    lead = "No verdict, action or rung changed."
    if found.findings:
        changed = " ".join(f"{name}: {old} → {new}." for name, (old, new) in found.findings.items())
        lead = f"These findings changed. {changed}"
    if found.warnings:
        lead += " Warning: the audits differ in other ways too, listed below, so a change may come from any of those."
    rows = []
    for change in found.changes:
        # The stored name stays, since programs look changes up by it.
        name = change.figure.replace("share of decisions at stake", "flip rate") + " (paired)" * change.is_paired
        values = map(number, (change.before, change.after, change.after - change.before))
        rows.append([name, *values, span(change.low, change.high), "yes" if change.is_clear else "no"])
    table = Table(["Measure", "Before", "After", "Change", "95% interval", "Significant?"], rows)
    limit = (
        "A paired interval compares each example with itself. Any other treats the audits as independent, and so is "
        "too wide where they share examples."
    )
    return Document("What changed between two cards", [lead, table, *notes([*found.warnings, limit])])
