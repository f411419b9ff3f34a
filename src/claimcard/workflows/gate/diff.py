"""Compare two cards: which findings changed, and by how much each statistic changed."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
from pydantic import Field

from claimcard.core.arrays import Floats, Indices
from claimcard.core.record import Record
from claimcard.core.stats import codes
from claimcard.evidence.bounds import ALPHA, Bounded, estimate_rate_change, flip_rate_change
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.records import Effect
from claimcard.report.document import Document, Table, notes, number, span
from claimcard.report.result import NestedResult

Interval = tuple[float, float, float]  # A value, and its lower and upper bounds.


@dataclass(frozen=True, eq=False)
class SharedRows:
    """The per-row results of two audits of the same pairs. Comparing each pair with itself removes most noise."""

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
        return estimate_rate_change(1.0 * np.array(self.after.is_right) - np.array(self.before.is_right), self.group)

    def flip_rate_change(self, before: ClaimCard, after: ClaimCard) -> Bounded | None:
        """Return the paired change in flip rate, if both cards report it for the same two concept values."""
        old, new = before.decisions, after.decisions
        if not (old and new and self.before.decision and self.after.decision):
            return None
        if (old.first, old.second) != (new.first, new.second):
            return None
        row_of = {key: row for row, key in enumerate(zip(self.before.pair, self.before.value, strict=True))}
        complete_pairs = [pair for pair, value in row_of if value == old.first and (pair, old.second) in row_of]
        if not complete_pairs:
            return None
        pair_rows = np.array([[row_of[pair, old.first], row_of[pair, old.second]] for pair in complete_pairs])

        def counts(rows: RowResults) -> tuple[Floats, Floats]:
            decisions = np.array(rows.decision)[pair_rows]
            flips = decisions[:, 0] != decisions[:, 1]
            if decisions.dtype == bool:
                return flips, (decisions ^ (decisions.mean() > 0.5)).any(1)  # The rarer decision, as in an audit.
            return 2 * flips, 1 + flips  # A flip between classes counts as two cases.

        change = flip_rate_change(counts(self.before), counts(self.after), self.group[pair_rows[:, 0]])
        half_width = max(change.quantile(ALPHA) * change.error, 1 - ALPHA ** (1 / (change.degrees + 1)))
        return Bounded(change.value, change.value - half_width, change.value + half_width)


class Change(Record):
    """A statistic before and after, with the 95% interval of the difference.

    If `is_paired`, the interval comes from the same examples under both models. Otherwise it treats the two audits as
    independent, so it is too wide if they share examples.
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
        changes: Each statistic that both cards report, with the interval of its change.
        warnings: Each way in which the audits themselves differ, such as their data.
    """

    kind: Literal["difference"] = Field(default="difference", exclude=True)
    findings: dict[str, tuple[str, str]]
    changes: list[Change]
    warnings: list[str]

    def _document(self) -> Document:
        lead = "No verdict, action or rung changed."
        if self.findings:
            changed = " ".join(f"{name}: {old} → {new}." for name, (old, new) in self.findings.items())
            lead = f"These findings changed. {changed}"
        if self.warnings:
            lead += " Warning: the audits also differ in the ways listed below, any of which may explain a change."
        rows = []
        for change in self.changes:
            # Only the displayed name differs, because programs look up changes by the stored name.
            name = change.figure.replace("share of decisions at stake", "flip rate") + " (paired)" * change.is_paired
            values = map(number, (change.before, change.after, change.after - change.before))
            rows.append([name, *values, span(change.low, change.high), "yes" if change.is_clear else "no"])
        table = Table(["Measure", "Before", "After", "Change", "95% interval", "Significant?"], rows)
        caveat = (
            "A paired interval compares each example with itself. Other intervals treat the audits as independent, so "
            "they are too wide if the audits share examples."
        )
        return Document("What changed between two cards", [lead, table, *notes([*self.warnings, caveat])])


def diff(before: ClaimCard, after: ClaimCard) -> Difference:
    """Compare two cards, such as those of a model before and after retraining.

    Args:
        before: The earlier card.
        after: The later card.

    Returns:
        The findings that differ, and the change in each statistic with its interval.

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

    new_settings = _audit_settings(after)
    warnings = []
    for name, setting in _audit_settings(before).items():
        if new_settings[name] != setting:
            warnings.append(f"The {name} changed, from {setting} to {new_settings[name]}.")
    return Difference(findings=findings, changes=_changes(before, after), warnings=warnings)


def _findings(card: ClaimCard) -> dict[str, str]:
    named = {"verdict": card.verdict.value, "action": card.action.name, "rung": card.rung or "none"}
    return named | {f"{site.name}: verdict": site.verdict.value for site in card.sites}


def _audit_settings(card: ClaimCard) -> dict[str, object]:
    boundary = card.boundary
    return {
        "model": f"{boundary.model} ({boundary.fingerprint_of} {boundary.weights})",
        "dtype": boundary.dtype,
        "data": f"{card.rows:,} rows ({boundary.data})",
        "concept": f"{card.concept} {card.concept_values}",
        "outputs": f"{len(card.outputs)} {card.output_kind} {card.outputs[:8]}",
        "sites": [site.name for site in card.sites],
        "kind of edit": boundary.edit,
        "margins": str(card.margins),
        "verdict rule": card.rule,
        "operating point": (card.decisions.threshold, card.decisions.top) if card.decisions else (None, None),
        "decision": card.decision,
        "seed": boundary.seed,
    }


def _changes(before: ClaimCard, after: ClaimCard) -> list[Change]:
    """Return the changes in flip rate, accuracy and input effect, followed by those at each site on both cards."""
    changes = []
    shared = SharedRows.of(before, after)
    if before.decisions and after.decisions:
        old_rate = (before.decisions.share, before.decisions.low, before.decisions.high)
        new_rate = (after.decisions.share, after.decisions.low, after.decisions.high)
        change = _independent_change("input: share of decisions at stake", old_rate, new_rate)
        changes.append(_with_paired_interval(change, shared.flip_rate_change(before, after) if shared else None))
    old_errors = before.values and before.values.errors
    new_errors = after.values and after.values.errors
    if old_errors and new_errors:
        old, new = ((rate.value, rate.low, rate.high) for rate in (old_errors.accuracy, new_errors.accuracy))
        change = _independent_change("accuracy", old, new)
        changes.append(_with_paired_interval(change, shared.accuracy_change() if shared else None))
    changes += _effect_changes("input", before.input_effect, after.input_effect)

    later_sites = {site.name: site for site in after.sites}
    for site in before.sites:
        if later := later_sites.get(site.name):
            old_auc = (site.probe.auc, site.probe.low, site.probe.high)
            new_auc = (later.probe.auc, later.probe.low, later.probe.high)
            changes.append(_independent_change(f"{site.name}: AUC", old_auc, new_auc))
            changes += _effect_changes(site.name, site.effect, later.effect)
    return changes


def _with_paired_interval(change: Change, paired: Bounded | None) -> Change:
    """Substitute the paired interval, provided that it estimates the same difference."""
    if paired is None or not math.isclose(paired.value, change.after - change.before, abs_tol=1e-9):
        return change
    return change.model_copy(update={"low": paired.low, "high": paired.high, "is_paired": True})


def _effect_changes(place: str, before: Effect, after: Effect) -> list[Change]:
    """Return the changes in the largest R, and in the signed effect of the first contrast on both cards."""
    old_r = (before.logit.r.value, before.logit.r.low, before.logit.r.high)
    new_r = (after.logit.r.value, after.logit.r.low, after.logit.r.high)
    size = _independent_change(f"{place}: R, in σ", old_r, new_r)
    for old, new in product(before.decisive, after.decisive):
        if (old.first, old.second, old.output) == (new.first, new.second, new.output):
            name = f"{place}: effect"
            if before.others:
                name += f" on {old.output}, {old.first} → {old.second}"
            return [size, _independent_change(name, (old.mean, old.low, old.high), (new.mean, new.low, new.high))]
    return [size]


def _independent_change(figure: str, before: Interval, after: Interval) -> Change:
    old, old_low, old_high = before
    new, new_low, new_high = after
    # Independent errors add in quadrature. Each side is computed separately, because intervals can be asymmetric.
    low = new - old - math.hypot(new - new_low, old_high - old)
    high = new - old + math.hypot(new_high - new, old - old_low)
    return Change(figure=figure, before=old, after=new, low=low, high=high)
