"""The flip rate: among cases that get a decision under either concept value, the share that gets it under only one.

Each independent unit contributes its own flip rate, and the mean of those rates gets exact confidence bounds.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Value
from claimcard.core.stats import codes
from claimcard.evidence import bounds
from claimcard.evidence.bounds import ALPHA, ONE_SIDED_ALPHA, jackknife_ratio, lower_bound, unit_shares, upper_bound
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import ANY_ANSWER, AnswerChange, Decisions, FlipRate
from claimcard.evidence.score_tests import Baseline
from claimcard.model.outputs import TIE_TOLERANCE, Outputs

PERCENTILES = (10, 50, 90)
AVERAGED_SCORES = 20  # On each side of a percentile.
MAX_RATING_LEVELS = 10  # A score with more distinct values is treated as continuous rather than as a rating.
MAX_ANSWER_CHANGES = 5


@dataclass(frozen=True)
class Cutoff:
    """A point between two scores of one output, used as the threshold if the model has none."""

    output: int
    percentile: int
    score: float


@dataclass(frozen=True, eq=False)
class RowDecisions:
    """The binary decisions for every row. Arrays are `[rows, columns]`.

    Attributes:
        leads: The signed distance of each score from its threshold.
        placebo: The decisions for each row's placebo, or from a second call to a noisy model.
        rounding: For a 16-bit model, the typical rounding error in a change of each column's score.
        cutoffs: One cut-off per column, if the model's scores have no threshold.
    """

    outputs: Outputs
    decisions: Flags
    leads: Floats
    placebo: Flags | None = None
    rounding: Floats | None = None
    cutoffs: Sequence[Cutoff] = ()

    def name(self, column: int, positive: bool) -> str:
        if not self.cutoffs:
            return self.outputs.decision_name(column, positive)
        cutoff = self.cutoffs[column]
        if cutoff.output >= self.outputs.ordinary:
            return self.outputs.decision_name(cutoff.output, positive)
        of_output = f" for {self.outputs.tested[cutoff.output]!r}" if len(self.outputs.tested) > 1 else ""
        side = "above" if positive else "below"
        return f"a score {side} {cutoff.score:.4g} (percentile {cutoff.percentile}){of_output}"

    @cached_property
    def testable_columns(self) -> list[int]:
        """With several classes or labels, the columns that can have eligible cases."""
        if self.cutoffs or self.decisions.shape[1] == 1:
            return []
        return np.flatnonzero(self.decisions.any(0) & (self.outputs.picks_one | ~self.decisions.all(0))).tolist()

    @property
    def tests(self) -> int:
        """The number of flip rates tested for each two concept values."""
        return len(self.cutoffs) or 1 + len(self.testable_columns)


def decided_rows(
    baseline: Baseline, placebo: tuple[Floats, Flags] | None, rounding: Floats | None
) -> RowDecisions | None:
    """Return the model's decisions, using three percentiles as thresholds if it has none.

    Returns None if there is no threshold and the scores are constant.
    """
    logits = baseline.logits
    if baseline.outputs.decides:
        return RowDecisions(
            baseline.outputs, baseline.decided, baseline.leads, placebo[1] if placebo else None, rounding
        )
    cutoffs = [cutoff for output in range(logits.shape[1]) for cutoff in _percentiles(logits, output)]
    if not cutoffs:
        return None
    columns = [cutoff.output for cutoff in cutoffs]
    scores = np.array([cutoff.score for cutoff in cutoffs])
    return RowDecisions(
        baseline.outputs,
        logits[:, columns] > scores,
        logits[:, columns] - scores,
        placebo[0][:, columns] > scores if placebo else None,
        None if rounding is None else rounding[columns],
        cutoffs,
    )


def _percentiles(logits: Floats, output: int) -> list[Cutoff]:
    """Choose the cut-offs for one output. Each lies in a gap between two scores, so that ties stay on one side."""
    scores = np.sort(logits[:, output])
    spread = max(np.ptp(np.quantile(scores, [0.25, 0.75])), scores.std() / 100)
    gaps = 1 + np.flatnonzero(np.diff(scores) > TIE_TOLERANCE * spread)  # The number of scores below each gap.

    def cutoff_near(target: int) -> tuple[int, float]:
        # A cut-off at a given rank would separate a pair's two members far more often than a fixed threshold does,
        # however close their scores are. The mean of the nearby scores avoids that bias.
        window = max(min(AVERAGED_SCORES, target // 2, (len(scores) - target) // 2), 1)
        cutoff = float(scores[max(target - window, 0) : target + window].mean())
        rank = int(np.searchsorted(scores, cutoff))
        if rank in gaps and min(cutoff - scores[rank - 1], scores[rank] - cutoff) > TIE_TOLERANCE * spread / 4:
            return rank, cutoff
        rank = int(gaps[abs(gaps - target).argmin()])
        return rank, float(scores[rank - 1] + scores[rank]) / 2

    by_rank: dict[int, Cutoff] = {}

    def add(target: int) -> None:
        rank, score = cutoff_near(target)
        is_near_target = abs(rank - target) <= max(AVERAGED_SCORES, 0.01 * len(scores))
        percentile = round(100 * (target if is_near_target else rank) / len(scores))
        by_rank.setdefault(rank, Cutoff(output, int(np.clip(percentile, 1, 99)), score))

    for percentile in PERCENTILES if len(gaps) else ():
        add(round(percentile / 100 * len(scores)))
    if len(by_rank) < len(PERCENTILES) and len(gaps) > MAX_RATING_LEVELS:
        # One score spans several percentiles, as with amounts that are mostly zero, so split the other scores too.
        add(int(gaps[len(gaps) // 2]))
    return [by_rank[rank] for rank in sorted(by_rank)]


def measure_flip_rates(decided: RowDecisions, pairs: Swaps, unit: Indices, tests: int) -> Decisions:
    """Compute every flip rate on a set of pairs.

    Args:
        pairs: One swap per pair, from its first concept value to its second.
        unit: Each row's independent unit.
        tests: The number of tests that the lower bounds are corrected for.
    """
    outputs = decided.outputs
    contrasts: list[FlipRate] = []
    classes: list[FlipRate] = []
    by_values = {pairs.names[contrast]: subset for contrast, subset in pairs.contrasts()}
    for values, contrast_pairs in by_values.items():
        overall, per_class = _flip_rates(decided, values, contrast_pairs, unit, ALPHA / tests)
        contrasts += overall
        classes += per_class

    clearest = max(contrasts, key=lambda rate: (rate.low, rate.share, rate.ceiling))
    tested = {rate.output for rate in (*contrasts, *classes)}
    has_classes = len(outputs.tested) > 1 and not decided.cutoffs
    return Decisions(
        **dict(clearest),
        threshold=outputs.point.threshold,
        top=outputs.point.top,
        contrasts=contrasts,
        classes=classes,
        changes=_most_common_changes(decided, by_values[clearest.first, clearest.second]) if outputs.picks_one else [],
        untested=[name for name in outputs.tested if name not in tested] if has_classes else [],
    )


@dataclass(frozen=True, eq=False)
class _Outcomes:
    """Whether each pair gets the rarer decision, `[pairs, columns]`, under each value and under each placebo.

    For a 16-bit model, `is_beyond_rounding` marks the pairs whose scores differ by more than rounding could explain,
    and `widened` holds both members' outcomes if rounding had masked part of each change.
    """

    first: Flags
    second: Flags
    placebos: Sequence[Flags]
    is_beyond_rounding: Flags
    widened: Sequence[Flags]
    unit: Indices

    def column(self, index: int) -> "_Outcomes":
        def select(columns: Sequence[Flags]) -> list[Flags]:
            return [flags[:, [index]] for flags in columns]

        first, second = select([self.first, self.second])
        return replace(self, first=first, second=second, placebos=select(self.placebos), widened=select(self.widened))


def _flip_rates(
    decided: RowDecisions, values: tuple[Value, Value], pairs: Swaps, row_unit: Indices, alpha: float
) -> tuple[list[FlipRate], list[FlipRate]]:
    """Return the flip rates that every clearance needs, and separately those of individual classes or labels."""
    outputs = decided.outputs
    members = (pairs.rows, pairs.towards)
    unit = codes(row_unit[pairs.rows])
    sizes = np.bincount(unit)
    # A binary decision is tested on its rarer outcome, for which the same flips give a higher rate.
    rates = sum(np.average(decided.decisions[rows], axis=0, weights=1 / sizes[unit]) for rows in members) / 2
    positive = outputs.picks_one | (np.round(rates, 9) <= 0.5)

    is_beyond_rounding: Any = np.ones(len(unit), dtype=bool)
    widened = []
    if decided.rounding is not None:
        before, after = (decided.leads[rows] for rows in members)
        is_beyond_rounding = (abs(after - before) > 2 * decided.rounding).any(1)  # Twice the typical error.
        # The observed change and the rounding error are taken as orthogonal parts of the true change.
        widened_change = np.hypot(after - before, decided.rounding) * np.where(after < before, -1, 1)
        widened = [(before + after + side * widened_change > 0) == positive for side in (-1, 1)]
    first, second = (decided.decisions[rows] == positive for rows in members)
    placebos = [] if decided.placebo is None else [decided.placebo[rows] == positive for rows in members]
    outcomes = _Outcomes(first, second, placebos, is_beyond_rounding, widened, unit)

    def of_column(column: int) -> FlipRate:
        cutoff = decided.cutoffs[column] if decided.cutoffs else None
        name = decided.name(column, positive[column])
        rate = _flip_rate(
            outcomes.column(column), values, name, outputs.tested[cutoff.output if cutoff else column], alpha
        )
        is_percentile = cutoff and cutoff.output < outputs.ordinary
        return rate.model_copy(update={"percentile": cutoff.percentile}) if cutoff and is_percentile else rate

    if decided.cutoffs or len(outputs.tested) == 1:
        scored = sum(cutoff.output < outputs.ordinary for cutoff in decided.cutoffs) or first.shape[1]
        every = list(map(of_column, range(first.shape[1])))
        return every[:scored], every[scored:]
    has_cases = (first | second).any(0)
    if outputs.ordinary < len(outputs.tested) and outputs.ordinary <= 2:
        # A refusal must not turn a binary decision into a choice among many, whose rare classes need no clearance.
        main = int(np.asarray(rates)[: outputs.ordinary].argmin()) if outputs.picks_one else outputs.ordinary - 1
        return [of_column(main)], [
            of_column(each) for each in decided.testable_columns if has_cases[each] and each != main
        ]
    pooled = ANY_ANSWER if outputs.picks_one else f"the rarer decision on one of {len(outputs.tested)} outputs"
    per_class = [of_column(column) for column in decided.testable_columns if has_cases[column]]
    return [_flip_rate(outcomes, values, pooled, None, alpha)], per_class


def _flip_rate(
    outcomes: _Outcomes, values: tuple[Value, Value], decision: str, output: str | None, alpha: float
) -> FlipRate:
    first, second, unit = outcomes.first, outcomes.second, outcomes.unit
    # With exclusive classes, a changed prediction is one event but two cases: it leaves one class and enters another.
    # So the bounds are computed on the rate r of changed predictions, and the flip rate is 2r / (1 + r).
    is_exclusive = decision == ANY_ANSWER
    as_flip_rate: Callable[[float], float] = (lambda rate: 2 * rate / (1 + rate)) if is_exclusive else float

    def counts(before: Flags, after: Flags) -> tuple[Floats, Floats]:
        if is_exclusive:
            return 1.0 * (before != after).any(1), np.ones(len(before))
        return 1.0 * (before != after).sum(1), 1.0 * (before | after).sum(1)

    changed, cases = counts(first, second)
    shares = unit_shares(changed, cases, unit)
    share = as_flip_rate(changed.sum() / max(cases.sum(), 1))
    floor = lower_bound(unit_shares(changed * outcomes.is_beyond_rounding, cases, unit), alpha)

    placebo = None
    if outcomes.placebos:
        # To show use, flips must exceed the placebo's or favour one direction, since noise flips both ways equally.
        noise = counts(np.vstack([first, second]), np.vstack(outcomes.placebos))
        placebo = as_flip_rate(noise[0].sum() / max(noise[1].sum(), 1))
        noise_bound = upper_bound(unit_shares(*noise, np.tile(unit, 2)), alpha / 2) if noise[1].any() else 0.0
        net = unit_shares(1.0 * second.sum(1) - first.sum(1), cases, unit)
        floor = min(floor, max(floor - noise_bound, bounds.net_lower_bound(net, alpha)))

    # The mean of the shares weights all units equally, but a few large units can dominate the rate over all cases.
    pooled_ceiling = None
    if cases.sum() > len(shares):
        pooled_ceiling = as_flip_rate(jackknife_ratio(changed, cases, unit).upper_bound(ONE_SIDED_ALPHA))

    rounding_ceiling = None
    if outcomes.widened:
        rounding_ceiling = as_flip_rate(upper_bound(unit_shares(*counts(*outcomes.widened), unit), ONE_SIDED_ALPHA))

    return FlipRate(
        first=values[0],
        second=values[1],
        decision=decision,
        output=output,
        pairs=len(first),
        at_stake=(first | second).sum(),
        only_first=(first & ~second).sum(),
        only_second=(second & ~first).sum(),
        flips=changed.sum(),
        share=share,
        units=len(shares),
        changed_units=shares.sum(),
        is_binomial=bounds.is_binomial(shares),
        low=min(as_flip_rate(lower_bound(shares, ALPHA)), share),
        high=max(as_flip_rate(upper_bound(shares, ALPHA)), share),
        floor=as_flip_rate(floor),
        ceiling=as_flip_rate(upper_bound(shares, ONE_SIDED_ALPHA)),
        pooled_ceiling=pooled_ceiling,
        rounding_ceiling=rounding_ceiling,
        placebo=placebo,
    )


def flips_and_cases(first: Flags, second: Flags, counts_each: bool) -> tuple[Indices, Indices]:
    """Return each pair's terms in the numerator and denominator of the flip rate, from decisions `[pairs, columns]`.

    Each column is counted on its rarer outcome, or with `counts_each` as it is, which suits mutually exclusive classes.
    """
    is_common = (first.mean(0) + second.mean(0) > 1) & (not counts_each)
    return (first != second).sum(1), ((first ^ is_common) | (second ^ is_common)).sum(1)


def _most_common_changes(decided: RowDecisions, pairs: Swaps) -> list[AnswerChange]:
    names = decided.outputs.names
    first, second = (decided.decisions[rows].argmax(1) for rows in (pairs.rows, pairs.towards))
    counts = Counter(zip(first[first != second].tolist(), second[first != second].tolist(), strict=True))
    return [
        AnswerChange(before=names[before], after=names[after], pairs=count)
        for (before, after), count in counts.most_common(MAX_ANSWER_CHANGES)
    ]
