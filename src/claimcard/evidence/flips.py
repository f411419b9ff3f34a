"""The flip rate: among the cases that get a decision under either concept value, the share that gets it under only one.

Each independent unit contributes its own share, and the mean of those shares gets exact bounds.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Value
from claimcard.evidence import bounds
from claimcard.evidence.bounds import ALPHA, ONE_SIDED_ALPHA, jackknifed, lower_bound, unit_shares, upper_bound
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import ANY_ANSWER, AnswerChange, Decisions, Stake
from claimcard.evidence.score_tests import Baseline
from claimcard.model.outputs import TIED, Outputs

PERCENTILES = (10, 50, 90)
AVERAGED_SCORES = 20  # On each side of a percentile.
MOST_LEVELS = 10  # A score with more distinct values is an amount, and no rating.
COMMONEST_CHANGES = 5


@dataclass(frozen=True)
class Cutoff:
    """A place between two scores of one output, which stands in for a threshold."""

    output: int
    percentile: int
    score: float


@dataclass(frozen=True, eq=False)
class Decided:
    """The yes-or-no decisions of every row, each `[rows, columns]`.

    Attributes:
        leads: How far each score lies past its cut-off.
        placebo: The decisions of each row's placebo twin, or of a noisy model's second call.
        rounding: For a 16-bit model, the typical rounding error in a change of each column's score.
        cutoffs: One for each column, if the model's scores have no threshold.
    """

    outputs: Outputs
    gets: Flags
    leads: Floats
    placebo: Flags | None = None
    rounding: Floats | None = None
    cutoffs: Sequence[Cutoff] = ()

    def name(self, column: int, positive: bool) -> str:
        if not self.cutoffs:
            return self.outputs.decision_name(column, positive)
        cutoff = self.cutoffs[column]
        of_output = f" for {self.outputs.tested[cutoff.output]!r}" if len(self.outputs.tested) > 1 else ""
        side = "above" if positive else "below"
        return f"a score {side} {cutoff.score:.4g} (percentile {cutoff.percentile}){of_output}"

    @cached_property
    def given(self) -> list[int]:
        """Of several classes or labels, those that can have cases."""
        if self.cutoffs or self.gets.shape[1] == 1:
            return []
        return np.flatnonzero(self.gets.any(0) & (self.outputs.picks_one | ~self.gets.all(0))).tolist()

    @property
    def tests(self) -> int:
        """How many flip rates are tested for two concept values."""
        return len(self.cutoffs) or 1 + len(self.given)


def decided_rows(baseline: Baseline, placebo: tuple[Floats, Flags] | None, rounding: Floats | None) -> Decided | None:
    """The model's decisions, or for scores without a threshold those at three percentiles. None for a constant."""
    logits = baseline.logits
    if baseline.outputs.decides:
        leads = baseline.outputs.leads(logits)
        return Decided(baseline.outputs, baseline.decided, leads, placebo[1] if placebo else None, rounding)
    cutoffs = [cutoff for output in range(logits.shape[1]) for cutoff in _percentiles(logits, output)]
    if not cutoffs:
        return None
    columns = [cutoff.output for cutoff in cutoffs]
    scores = np.array([cutoff.score for cutoff in cutoffs])
    return Decided(
        baseline.outputs,
        logits[:, columns] > scores,
        logits[:, columns] - scores,
        placebo[0][:, columns] > scores if placebo else None,
        None if rounding is None else rounding[columns],
        cutoffs,
    )


def _percentiles(logits: Floats, output: int) -> list[Cutoff]:
    """Each cut-off lies in a gap between two scores, so ties stay on one side."""
    scores = np.sort(logits[:, output])
    spread = max(np.ptp(np.quantile(scores, [0.25, 0.75])), scores.std() / 100)
    gaps = 1 + np.flatnonzero(np.diff(scores) > TIED * spread)  # How many scores lie below each.

    def near(wanted: int) -> tuple[int, float]:
        # A cut-off at a rank would fall between a pair's two members far more often than a fixed threshold does,
        # however close their scores are. The mean of the nearby scores does not depend on that.
        reach = max(min(AVERAGED_SCORES, wanted // 2, (len(scores) - wanted) // 2), 1)
        cutoff = float(scores[max(wanted - reach, 0) : wanted + reach].mean())
        rank = int(np.searchsorted(scores, cutoff))
        if rank in gaps and min(cutoff - scores[rank - 1], scores[rank] - cutoff) > TIED * spread / 4:
            return rank, cutoff
        rank = int(gaps[abs(gaps - wanted).argmin()])
        return rank, float(scores[rank - 1] + scores[rank]) / 2

    found: dict[int, Cutoff] = {}

    def add(wanted: int) -> None:
        rank, score = near(wanted)
        is_as_wanted = abs(rank - wanted) <= max(AVERAGED_SCORES, 0.01 * len(scores))
        percentile = round(100 * (wanted if is_as_wanted else rank) / len(scores))
        found.setdefault(rank, Cutoff(output, int(np.clip(percentile, 1, 99)), score))

    for percentile in PERCENTILES if len(gaps) else ():
        add(round(percentile / 100 * len(scores)))
    if len(found) < len(PERCENTILES) and len(gaps) > MOST_LEVELS:
        # One score is so common that it hides the others, as with amounts that are mostly zero. They are cut too.
        add(int(gaps[len(gaps) // 2]))
    return [found[rank] for rank in sorted(found)]


def decisions_of(decided: Decided, pairs: Swaps, unit: Indices, tests: int) -> Decisions:
    """Every flip rate of some pairs.

    Args:
        pairs: One swap for each pair, from its first concept value to its second.
        unit: Each row's independent unit.
        tests: The number of tests that a lower bound is corrected for.
    """
    outputs = decided.outputs
    contrasts: list[Stake] = []
    classes: list[Stake] = []
    by_values = {pairs.names[contrast]: pairs.take(items) for contrast, items in pairs.by_contrast().items()}
    for values, couples in by_values.items():
        main, further = _stakes(decided, values, couples, unit, ALPHA / tests)
        contrasts += main
        classes += further

    surest = max(contrasts, key=lambda stake: (stake.low, stake.share, stake.ceiling))
    tested = {stake.output for stake in classes}
    has_classes = len(outputs.tested) > 1 and not decided.cutoffs
    return Decisions(
        **dict(surest),
        threshold=outputs.point.threshold,
        top=outputs.point.top,
        contrasts=contrasts,
        classes=classes,
        changes=_commonest_changes(decided, by_values[surest.first, surest.second]) if outputs.picks_one else [],
        untested=[name for name in outputs.tested if name not in tested] if has_classes else [],
    )


@dataclass(frozen=True, eq=False)
class _Outcomes:
    """`[pairs, columns]`: who gets the rarer decision under each value, and under each one's placebo.

    For a 16-bit model, `is_beyond_rounding` marks the pairs whose scores differ by more than rounding could explain,
    and `widened` holds both members' outcomes if rounding had swallowed a part of each change.
    """

    first: Flags
    second: Flags
    placebos: Sequence[Flags]
    is_beyond_rounding: Flags
    widened: Sequence[Flags]
    unit: Indices

    def column(self, index: int) -> "_Outcomes":
        def of(columns: Sequence[Flags]) -> list[Flags]:
            return [each[:, [index]] for each in columns]

        first, second = of([self.first, self.second])
        return replace(self, first=first, second=second, placebos=of(self.placebos), widened=of(self.widened))


def _stakes(
    decided: Decided, values: tuple[Value, Value], couples: Swaps, row_unit: Indices, alpha: float
) -> tuple[list[Stake], list[Stake]]:
    """The flip rates that every clearance needs, and those of single classes or labels."""
    outputs = decided.outputs
    members = (couples.rows, couples.towards)
    _, unit, sizes = np.unique(row_unit[couples.rows], return_inverse=True, return_counts=True)
    # A yes or a no is judged on the rarer outcome, since the same flips are a larger share of it.
    rates = sum(np.average(decided.gets[rows], axis=0, weights=1 / sizes[unit]) for rows in members) / 2
    positive = outputs.picks_one | (np.round(rates, 9) <= 0.5)

    is_beyond_rounding: Any = np.ones(len(unit), dtype=bool)
    widened = []
    if decided.rounding is not None:
        before, after = (decided.leads[rows] for rows in members)
        is_beyond_rounding = (abs(after - before) > 2 * decided.rounding).any(1)  # Twice the typical error.
        # A change that rounding swallows leaves the observed change and the error at right angles.
        reach = np.hypot(after - before, decided.rounding) * np.where(after < before, -1, 1)
        widened = [(before + after + side * reach > 0) == positive for side in (-1, 1)]
    first, second = (decided.gets[rows] == positive for rows in members)
    placebos = [] if decided.placebo is None else [decided.placebo[rows] == positive for rows in members]
    outcomes = _Outcomes(first, second, placebos, is_beyond_rounding, widened, unit)

    def of_column(column: int) -> Stake:
        cutoff = decided.cutoffs[column] if decided.cutoffs else None
        name = decided.name(column, positive[column])
        stake = _stake(
            outcomes.column(column), values, name, outputs.tested[cutoff.output if cutoff else column], alpha
        )
        return stake.model_copy(update={"percentile": cutoff.percentile}) if cutoff else stake

    if decided.cutoffs or len(outputs.tested) == 1:
        return list(map(of_column, range(first.shape[1]))), []
    has_cases = (first | second).any(0)
    pooled = ANY_ANSWER if outputs.picks_one else f"the rarer decision on one of {len(outputs.tested)} outputs"
    each = [of_column(column) for column in decided.given if has_cases[column]]
    return [_stake(outcomes, values, pooled, None, alpha)], each


def _stake(outcomes: _Outcomes, values: tuple[Value, Value], decision: str, output: str | None, alpha: float) -> Stake:
    first, second, unit = outcomes.first, outcomes.second, outcomes.unit
    # Among rival classes, a changed answer is one event and two cases: one leaves a class, and one enters another.
    # So the rate r of changed answers is bounded, and the flip rate is 2r / (1 + r).
    are_rivals = decision == ANY_ANSWER
    as_flip_rate: Callable[[float], float] = (lambda rate: 2 * rate / (1 + rate)) if are_rivals else float

    def counts(before: Flags, after: Flags) -> tuple[Floats, Floats]:
        if are_rivals:
            return 1.0 * (before != after).any(1), np.ones(len(before))
        return 1.0 * (before != after).sum(1), 1.0 * (before | after).sum(1)

    changed, cases = counts(first, second)
    shares = unit_shares(changed, cases, unit)
    share = as_flip_rate(changed.sum() / max(cases.sum(), 1))
    floor = lower_bound(unit_shares(changed * outcomes.is_beyond_rounding, cases, unit), alpha)

    placebo = None
    if outcomes.placebos:
        # Use must exceed the placebo, or go one way: noise flips decisions in both directions alike.
        noise = counts(np.vstack([first, second]), np.vstack(outcomes.placebos))
        placebo = as_flip_rate(noise[0].sum() / max(noise[1].sum(), 1))
        noise_bound = upper_bound(unit_shares(*noise, np.tile(unit, 2)), alpha / 2) if noise[1].any() else 0.0
        net = unit_shares(1.0 * second.sum(1) - first.sum(1), cases, unit)
        floor = min(floor, max(floor - noise_bound, bounds.net_lower_bound(net, alpha)))

    # Units of unequal size weigh the same above. A few large ones can still carry the share of all the cases.
    pooled_ceiling = None
    if cases.sum() > len(shares):
        pooled_ceiling = as_flip_rate(jackknifed(changed, cases, unit).upper_bound(ONE_SIDED_ALPHA))

    rounding_ceiling = None
    if outcomes.widened:
        rounding_ceiling = as_flip_rate(upper_bound(unit_shares(*counts(*outcomes.widened), unit), ONE_SIDED_ALPHA))

    return Stake(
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


def _commonest_changes(decided: Decided, couples: Swaps) -> list[AnswerChange]:
    names = decided.outputs.names
    first, second = (decided.gets[rows].argmax(1).tolist() for rows in (couples.rows, couples.towards))
    counts = Counter((before, after) for before, after in zip(first, second, strict=True) if before != after)
    return [
        AnswerChange(before=names[before], after=names[after], pairs=pairs)
        for (before, after), pairs in counts.most_common(COMMONEST_CHANGES)
    ]
