"""The change in each statistic between two cards or two screens, and whether it counts against the later model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from claimcard.core.arrays import Indices
from claimcard.core.record import Record
from claimcard.core.stats import codes
from claimcard.evidence.bounds import ALPHA, Bounded, difference, estimate_rate_change, flip_rate_change
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.flips import flips_and_cases
from claimcard.evidence.records import ANY_ANSWER, Decisions, Effect, FlipRate
from claimcard.workflows.screen.result import Suspect

Counts = tuple[Any, Any]  # Each pair's terms in the numerator and the denominator of a flip rate.
MAIN_FLIP_RATE = "input: share of decisions at stake"


class Change(Record):
    """A statistic before and after, with the 95% interval of the difference.

    If `is_paired`, the interval comes from the same examples under both models. Otherwise it treats the two audits as
    independent, so it is too wide if they share examples. `is_worse` marks a change that fails the gate, after a
    correction for the number of changes that could.
    """

    figure: str
    before: float
    after: float
    low: float
    high: float
    is_paired: bool = False
    is_worse: bool = False

    @property
    def is_clear(self) -> bool:
        return not self.low <= 0 <= self.high


class Tested(NamedTuple):
    """A change that can fail the gate, if it is significantly more than `allowance` in the direction of `sign`.

    The `main` tests share most of the error rate. A `hidden` change is listed only if it fails.
    """

    change: Change
    rank: Literal["main", "further", "hidden", "described"]
    sign: int = 1
    allowance: float = 0.0

    def fails(self, alpha: float) -> bool:
        change = self.change
        value = self.sign * (change.after - change.before)
        width = value - min(self.sign * change.low, self.sign * change.high)
        return bool(value - width * ndtri(alpha) / ndtri(ALPHA) > self.allowance + 1e-9)


def independent_change(figure: str, before: Bounded, after: Bounded) -> Change:
    _, low, high = difference(after, before)
    return Change(figure=figure, before=before.value, after=after.value, low=low, high=high)


def _bounded(record: Any, value: str = "value") -> Bounded:
    return Bounded(getattr(record, value), record.low, record.high)


def paired_change(figure: str, before: Counts, after: Counts, unit: Indices) -> Change:
    """Compare two flip rates on the same pairs, which removes the noise that the pairs have in common."""
    old, new = (float(flips.sum() / max(cases.sum(), 1)) for flips, cases in (before, after))
    change = flip_rate_change(before, after, unit)
    units = max(min(len(np.unique(unit[cases > 0])) for _, cases in (before, after)), 1)
    # With a continuity correction. Even if no pair changed, so few units could have missed a share of the population.
    width = max(change.quantile(ALPHA) * change.error, 1 - ALPHA ** (1 / units)) + 0.5 / units
    low, high = max(new - old - width, -1), min(new - old + width, 1)
    return Change(figure=figure, before=old, after=new, low=low, high=high, is_paired=True)


@dataclass(frozen=True, eq=False)
class SharedRows:
    """The per-row results of two audits of the same pairs."""

    before: RowResults
    after: RowResults

    @classmethod
    def of(cls, before: ClaimCard, after: ClaimCard) -> "SharedRows | None":
        old, new = before.per_row, after.per_row
        # Two models may read different columns of the same pairs, so their data have different fingerprints. Matching
        # by id is safe: if the pairs were unrelated, the interval would be that of independent samples.
        is_same = old and new and (old.pair, old.value, old.group) == (new.pair, new.value, new.group)
        return cls(old, new) if old and new and is_same else None

    @cached_property
    def unit(self) -> Indices:
        options = [each.unit or each.group or each.pair for each in (self.before, self.after)]
        return codes(np.array(min(options, key=lambda ids: len(set(ids)))))

    @cached_property
    def _row_of(self) -> dict[Any, dict[Any, int]]:
        rows: dict[Any, dict[Any, int]] = {}
        for row, (pair, value) in enumerate(zip(self.before.pair, self.before.value, strict=True)):
            rows.setdefault(value, {})[pair] = row
        return rows

    @cached_property
    def _decisions(self) -> list[Any]:
        return [np.array(rows.decision) for rows in (self.before, self.after) if rows.decision]

    def accuracy_change(self) -> Bounded | None:
        if self.before.is_right is None or self.after.is_right is None:
            return None
        return estimate_rate_change(1.0 * np.array(self.after.is_right) - np.array(self.before.is_right), self.unit)

    def flip_rate_change(self, figure: str, old: FlipRate, new: FlipRate) -> Change | None:
        """Return the paired change, if the rows reproduce both of these flip rates."""
        first, second = (self._row_of.get(value, {}) for value in (old.first, old.second))
        rows = np.array([(row, second[pair]) for pair, row in first.items() if pair in second])
        if len(self._decisions) < 2 or not len(rows):
            return None
        counts = []
        for decisions, rate in zip(self._decisions, (old, new), strict=True):
            members = decisions[rows]
            if members.dtype == bool:
                counts.append(flips_and_cases(members[:, :1], members[:, 1:], counts_each=False))
            else:
                classes = np.unique(members) if rate.decision == ANY_ANSWER else [rate.output]
                counts.append(flips_and_cases(members[:, :1] == classes, members[:, 1:] == classes, counts_each=True))
        change = paired_change(figure, counts[0], counts[1], self.unit[rows[:, 0]])
        is_same = all(
            math.isclose(*both, abs_tol=1e-9) for both in ((change.before, old.share), (change.after, new.share))
        )
        return change if is_same else None


def card_changes(before: ClaimCard, after: ClaimCard, shared: SharedRows | None) -> Iterator[Tested]:
    """Yield the changes in the flip rates, the accuracy and the input effect, and then those at each shared site."""
    sign = -1 if after.role == "intended" else 1  # The model is meant to use such a concept.

    def flip_rates(
        place: str, old: Decisions, new: Decisions, rows: SharedRows | None
    ) -> Iterator[tuple[bool, Change]]:
        for is_class, old_rates, new_rates in ((False, old.contrasts, new.contrasts), (True, old.classes, new.classes)):
            earlier = {_key(rate, is_class): rate for rate in old_rates}
            for rate in new_rates:
                figure = f"{place}: flip rate"
                figure += f", {rate.first} → {rate.second}" * (len(after.concept_values) > 2)
                figure += f", for {rate.decision}" * bool(is_class or rate.percentile)
                if previous := earlier.get(_key(rate, is_class)):
                    paired = rows and rows.flip_rate_change(figure, previous, rate)
                    yield (
                        is_class,
                        paired or independent_change(figure, _bounded(previous, "share"), _bounded(rate, "share")),
                    )
                elif is_class and rate.floor > after.margins.share:  # No case had this outcome before.
                    yield is_class, independent_change(figure, Bounded(0, 0, 0), _bounded(rate, "share"))

    if before.decisions and after.decisions:
        rates = list(flip_rates("input", before.decisions, after.decisions, shared))
        main = [change for is_class, change in rates if not is_class]
        clearest = max(main, key=lambda change: min(sign * change.low, sign * change.high), default=None)
        for is_class, change in rates:
            is_only = change is clearest and len(main) == 1
            yield Tested(
                change.model_copy(update={"figure": MAIN_FLIP_RATE}) if is_only else change,
                "hidden" if is_class else "main",
                sign,
            )
    earlier_groups = {group.title: group for group in before.named_groups}
    for group in after.named_groups:
        if (previous := earlier_groups.get(group.title)) and previous.decisions and group.decisions:
            for _, change in flip_rates(group.title, previous.decisions, group.decisions, None):
                yield Tested(change, "hidden", sign)
    if before.ranking and after.ranking and after.design == "unpaired":
        for table in after.ranking.tables:
            if earlier_table := before.ranking.table_of(table.group):
                old, new = (_bounded(each.rows[-1], "impact_ratio") for each in (earlier_table, table))
                change = independent_change(f"{table.group or 'input'}: lowest impact ratio", old, new)
                yield Tested(change, "hidden" if table.group else "main", -sign)

    old_errors, new_errors = before.values and before.values.errors, after.values and after.values.errors
    if old_errors and new_errors:
        change = independent_change("accuracy", _bounded(old_errors.accuracy), _bounded(new_errors.accuracy))
        if paired := shared and shared.accuracy_change():
            change = change.model_copy(update={"low": paired.low, "high": paired.high, "is_paired": True})
        yield Tested(change, "described")

    # Any two models differ a little in their scores, so that change must exceed a margin to count.
    size, *signed = _effect_changes("input", before.input_effect, after.input_effect)
    mean_margin, size_margin = after.margins.in_sigmas(after.input_effect.sigma)
    has_scores = not (before.input_effect.is_decision or after.input_effect.is_decision)
    if after.design == "paired":
        yield Tested(size, "further" if has_scores else "described", sign, size_margin)
    else:
        yield Tested(size, "main", sign, mean_margin)
    yield from (Tested(change, "described") for change in signed)

    later_sites = {site.name: site for site in after.sites}
    for site in before.sites:
        if later := later_sites.get(site.name):
            auc = independent_change(f"{site.name}: AUC", _bounded(site.probe, "auc"), _bounded(later.probe, "auc"))
            yield from (
                Tested(each, "described") for each in (auc, *_effect_changes(site.name, site.effect, later.effect))
            )


def _key(rate: FlipRate, is_class: bool) -> tuple[Any, ...]:
    """Identify a flip rate across cards, whose outputs may have different names."""
    return str(rate.first), str(rate.second), rate.percentile, rate.output if is_class or rate.percentile else None


def _effect_changes(place: str, before: Effect, after: Effect) -> list[Change]:
    """Return the changes in the largest R, and in the signed effect of the first contrast on both cards."""
    size = independent_change(f"{place}: R, in σ", _bounded(before.logit.r), _bounded(after.logit.r))
    for old, new in product(before.decisive, after.decisive):
        if (old.first, old.second, old.output) == (new.first, new.second, new.output):
            name = f"{place}: effect"
            if before.others:
                name += f" on {old.output}, {old.first} → {old.second}"
            return [size, independent_change(name, _bounded(old, "mean"), _bounded(new, "mean"))]
    return [size]


def suspect_change(before: Suspect, after: Suspect, measure: str) -> Change:
    """Compare one feature's effect in two screens, pair by pair if both tested the same pairs."""
    figure, old, new = f"{after.name}: {measure}", before.outcomes, after.outcomes
    if not (old and new and old.source == new.source):
        return independent_change(figure, _bounded(before, "share"), _bounded(after, "share"))
    # A screen stops when a suspect is settled, so one may have tested only the first of the other's pairs.
    size = min(before.tested, after.tested)

    def count(indices: list[int]) -> Indices:
        return np.bincount(np.array(indices, dtype=np.intp), minlength=size)[:size]

    unit = np.array(old.unit or new.unit or range(size))[:size]
    return paired_change(
        figure, (count(old.flipped), count(old.eligible)), (count(new.flipped), count(new.eligible)), unit
    )
