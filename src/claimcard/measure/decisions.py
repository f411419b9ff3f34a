"""What swapping the concept does to a model's decisions: for every two concept values, and for each class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.outputs import Outputs
from claimcard.core.record import Value
from claimcard.measure.at_stake import Leads, Smoothed, beyond_placebo, counted_bounds, smoothed_share
from claimcard.measure.baseline import Baseline
from claimcard.measure.records import ANY_ANSWER, AnswerChange, Decisions, Stake
from claimcard.measure.swaps import Swaps

COMMONEST_CHANGES = 5
WIDEST_SIGMOID = 1.0  # In logits: a classifier's own probabilities.


def decisions_of(
    baseline: Baseline,
    twins: Floats | None,
    pairs: Swaps,
    group: Indices,
    families: int = 1,
    noise: Floats | None = None,
) -> Decisions:
    """Count the decisions that depend on the concept.

    Args:
        twins: `[rows, tested]`, the logits of each row's placebo twin.
        pairs: One swap for each pair, from its first concept value to its second.
        group: Each row's group.
        families: How many such counts the audit makes. Bounds that can show use allow for them.
        noise: The rounding in a change of each logit, if the model has 16 bits.
    """
    outputs = baseline.outputs
    leads = outputs.leads(baseline.logits)
    if not np.array_equal(leads > 0, baseline.decided):  # Distances from the line then say nothing of decisions.
        leads = np.where(baseline.decided, 1.0, -1.0)
        outputs = replace(outputs, stepped=True)
    twin_leads = None if twins is None else outputs.leads(twins)
    by_contrast = {
        pairs.names[contrast]: _leads_of(pairs.take(items), leads, twin_leads, group)
        for contrast, items in pairs.by_contrast().items()
    }
    tests = families * len(by_contrast)
    contrasts = []
    classes = []
    for values, found in by_contrast.items():
        whole, each = _stakes(outputs, values, found, tests)
        if noise is not None:
            whole, *each = _beyond_rounding(outputs, [whole, *each], found, noise, tests)
        contrasts.append(whole)
        classes += each
    surest = max(contrasts, key=lambda stake: (stake.low, stake.share, stake.ceiling))
    tested = {stake.output for stake in classes}
    return Decisions(
        **dict(surest),
        threshold=outputs.point.threshold,
        top=outputs.point.top,
        contrasts=contrasts,
        classes=classes,
        changes=_commonest_changes(outputs.names, by_contrast[surest.first, surest.second])
        if outputs.picks_one
        else [],
        untested=[name for name in outputs.tested if name not in tested] if len(outputs.tested) > 1 else [],
    )


def _beyond_rounding(outputs: Outputs, stakes: list[Stake], leads: Leads, noise: Floats, tests: int) -> list[Stake]:
    """Use must still show when each change is smaller by the noise, and a clearance hold when each is larger."""
    middle = (leads.first + leads.second) / 2
    change = leads.second - leads.first
    side = np.where(change < 0, -0.5, 0.5)

    def stakes_if(sizes: Floats) -> dict[str | None, Stake]:
        moved = replace(leads, first=middle - side * sizes, second=middle + side * sizes)
        whole, each = _stakes(outputs, (stakes[0].first, stakes[0].second), moved, tests)
        return {stake.output: stake for stake in (whole, *each)}

    # A flip by rounding alone takes up to about twice the typical error.
    smaller = stakes_if(np.maximum(abs(change) - 2 * noise, 0))
    # Errors that are unrelated to the changes already make them look larger. What can hide use is a change that
    # rounding swallows, and that leaves the observed size and the error at right angles.
    larger = stakes_if(np.hypot(change, noise))
    bounded = []
    for stake in stakes:
        floor = min(stake.floor, smaller[stake.output].floor if stake.output in smaller else 0.0)
        ceiling = max(stake.ceiling, larger.get(stake.output, stake).ceiling)
        bounded.append(stake.model_copy(update={"floor": floor, "ceiling": ceiling}))
    return bounded


def _leads_of(pairs: Swaps, leads: Floats, twins: Floats | None, group: Indices) -> Leads:
    groups = group[pairs.rows]
    if not np.ptp(groups):
        # A named group may be a single template or patient. The claim is then about it, and its pairs are the sample.
        groups = np.arange(len(pairs))
    both_twins = None if twins is None else (twins[pairs.rows], twins[pairs.towards])
    return Leads(leads[pairs.rows], leads[pairs.towards], groups, both_twins)


def _stakes(outputs: Outputs, values: tuple[Value, Value], leads: Leads, tests: int) -> tuple[Stake, list[Stake]]:
    """One contrast's stake, pooled over the outputs, and that of each output which some case gets."""
    # A yes or a no is judged on whichever is rarer, since the same flips are a larger share of it.
    positive = outputs.picks_one | (((leads.first > 0).mean(0) + (leads.second > 0).mean(0)) <= 1)
    leads = leads.oriented(np.where(positive, 1.0, -1.0))
    if len(outputs.tested) == 1:
        return _stake(outputs, values, leads, outputs.decision_name(0, positive[0]), outputs.tested[0], tests), []
    given = np.flatnonzero(((leads.first > 0) | (leads.second > 0)).any(0)).tolist()
    each = [
        _stake(
            outputs,
            values,
            leads.column(index),
            outputs.decision_name(index, positive[index]),
            outputs.tested[index],
            tests * len(given),
        )
        for index in given
    ]
    pooled = ANY_ANSWER if outputs.picks_one else f"the rarer decision on one of {len(outputs.tested)} outputs"
    return _stake(outputs, values, leads, pooled, None, tests), each


def _stake(
    outputs: Outputs, values: tuple[Value, Value], leads: Leads, decision: str, output: str | None, tests: int
) -> Stake:
    first = leads.first > 0
    second = leads.second > 0
    changed = (first != second).sum(1)
    cases = (first | second).sum(1)
    share = changed.sum() / max(cases.sum(), 1)
    tests *= 2  # Use can be shown by the counts or by the smoothed share.
    if outputs.picks_one and output is None:
        # A change of answer is one event, and two cases: one leaves a class and one enters another.
        flips = changed // 2
        rates = counted_bounds(flips, np.ones(len(flips)), leads.group, tests)
        low, high, floor = (2 * rate / (1 + rate) for rate in rates)
    else:
        flips = changed
        low, high, floor = counted_bounds(changed, cases, leads.group, tests)
    if outputs.stepped:
        # Smoothing reads how far the cases near the line move, and a step may come from any distance.
        smoothed = Smoothed(share, floor, high)
    else:
        smoothed = smoothed_share(leads, np.inf if outputs.kind == "value" else WIDEST_SIGMOID, tests)
    floor = max(floor, min(smoothed.floor, share))
    placebo = None
    if leads.twins:
        placebo, unexplained = beyond_placebo(leads, tests)
        floor = min(floor, unexplained)
    return Stake(
        first=values[0],
        second=values[1],
        decision=decision,
        output=output,
        pairs=len(first),
        at_stake=cases.sum(),
        only_first=(first & ~second).sum(),
        only_second=(second & ~first).sum(),
        flips=flips.sum(),
        share=share,
        low=low,
        high=high,
        floor=floor,
        smoothed=smoothed.value,
        smoothed_floor=smoothed.floor,
        # Enough counted cases clear by themselves, and smoothing never overrules what the counts show.
        ceiling=max(min(smoothed.ceiling, high), low),
        placebo=placebo,
    )


def _commonest_changes(names: Sequence[str], leads: Leads) -> list[AnswerChange]:
    answers = zip(leads.first.argmax(1).tolist(), leads.second.argmax(1).tolist(), strict=True)
    counts = Counter((before, after) for before, after in answers if before != after)
    return [
        AnswerChange(before=names[before], after=names[after], pairs=pairs)
        for (before, after), pairs in counts.most_common(COMMONEST_CHANGES)
    ]
