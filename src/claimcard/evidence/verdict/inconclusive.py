"""Why a verdict is inconclusive, and what would resolve it.

A growth is the factor by which the sample must grow to resolve a test. It is infinite if more data would not help.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.evidence.bounds import ONE_SIDED_ALPHA
from claimcard.evidence.measurements import GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.records import ANY_ANSWER, ContrastEffect, Effect, FlipRate, Scale, TippingPoint
from claimcard.evidence.verdict import counts
from claimcard.evidence.verdict.levels import (
    MIN_CONTRAST_SAMPLES,
    MIN_SAMPLES_TO_CLEAR,
    Level,
    effect_level,
    enough_to_clear,
    has_few_groups,
    inconclusive_flip_rates,
    required_flip_rates,
    significant_errors,
    uncompared_values,
    unsettled_selection,
)

MAX_GROWTH = 1000.0
POWER = 0.95
SAFETY_FACTOR = 2.0  # A sample that is just large enough on average resolves the test only half of the time.
MAX_JOINT_FLIP_RATES = 200
MAX_PAIRS_WITHOUT_CASES = 500  # If this many pairs have no eligible case, more are unlikely to help.
THRESHOLD_REMEDY = "check the decision threshold (--threshold, --top), and add examples that lie near it"
PLACEBO_REMEDY = "make pairs that differ in nothing else, and use a placebo that the model should ignore"
NOISE_REMEDY = "turn off dropout or sampling, or audit the mean of several calls"


def _additional_samples(count: int, growth: float) -> int | None:
    """Return how many more samples are needed, rounded up to two significant digits. None if that is impractical."""
    if growth > MAX_GROWTH:
        return None
    needed = max(round(max(growth - 1, 0.1) * count, 6), 1)
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return math.ceil(needed / step) * step


def _growth_to_exceed(estimate: float, lower: float, margin: float) -> float:
    """Return the growth at which a lower bound exceeds the margin, if its distance from the estimate falls as 1/√n."""
    return SAFETY_FACTOR * ((estimate - lower) / (estimate - margin)) ** 2 if estimate > margin else math.inf


def _growth_for_flips(rates: Sequence[FlipRate], margins: Margins, scores_move: bool) -> float:
    """Return the growth that clears all these flip rates, or shows use in one that probably exceeds the margin."""
    margin = margins.share
    if likely_used := [rate for rate in rates if rate.share > margin and rate.low > margin / 2]:
        return min(_growth_to_exceed(rate.share, rate.floor, margin) for rate in likely_used)

    pooled = [rate for rate in rates if (rate.pooled_ceiling or 0) >= margin and rate.ceiling < margin]
    pooled_growth = max(
        (_growth_to_exceed(-rate.share, -(rate.pooled_ceiling or 0), -margin) for rate in pooled), default=1.0
    )
    hardest = sorted(rates, key=lambda rate: -rate.ceiling)[:MAX_JOINT_FLIP_RATES]
    growths = np.geomspace(1.1, MAX_GROWTH, 72)
    power = np.prod([_power_to_clear(rate, margin, growths, scores_move) for rate in hardest], axis=0)
    return max(pooled_growth, float(growths[power >= POWER].min(initial=math.inf)))


def _power_to_clear(flips: FlipRate, margin: float, growths: np.ndarray, scores_move: bool) -> np.ndarray:
    """Return the probability, at each growth, that the existing and new units together clear a fair model."""
    from scipy.stats import binom  # Slow to import, and most audits never need it.

    limit = margin / (2 - margin) if flips.decision == ANY_ANSWER else margin  # On the rate of changed answers.
    units, changed = flips.independent_cases, flips.changed_units or 0.0
    # A small sample says little about the rate, so the estimate is shrunk towards a quarter of the margin.
    rate = (changed + 0.5) / (units + 2 / limit) if scores_move or changed else 0.0
    if flips.low <= margin / 2:
        rate = min(rate, 0.6 * limit)
    # The number of cases per pair is also an estimate, so use a conservative value.
    new_units = np.floor((growths - 1) * max(units - math.sqrt(units * max(1 - units / flips.pairs, 0)), 0.5))
    alpha = ONE_SIDED_ALPHA if flips.is_binomial else ONE_SIDED_ALPHA / math.e
    max_changed = binom.ppf(alpha, units + new_units, limit) - 1
    return binom.cdf(max_changed - math.ceil(changed), new_units, rate)


def _growth_for_scores(effect: Effect, margins: Margins, safety_factor: float = 1.0, is_part: bool = False) -> float:
    """Return the growth that resolves M and R. One contrast can show use, but a clearance needs all of them."""
    to_show_use = to_show_shift = to_show_logits = math.inf
    to_clear = to_clear_logits = 0.0
    for contrast in () if effect.is_decision else effect.decisive:
        deciding = contrast.probability or contrast.logit
        to_show_use = min(to_show_use, _growth_to_show(deciding, contrast, margins))
        to_clear = max(to_clear, _growth_to_clear(deciding, contrast, margins))
        to_show_logits = min(to_show_logits, _growth_to_show(contrast.logit, contrast, margins))
        to_clear_logits = max(to_clear_logits, _growth_to_clear(contrast.logit, contrast, margins))
        if contrast.gain_free:
            to_show_shift = min(to_show_shift, _growth_to_show(contrast.gain_free, contrast, margins, times=2))

    to_use = min(to_show_use, max(to_show_shift, to_show_logits))
    # If probabilities are within the margin, the logits decide between `unused` and `confidence_only`.
    to_no_use = max(to_clear, min(to_clear_logits, to_show_logits))
    to_min_size = 0.0 if is_part else max(MIN_SAMPLES_TO_CLEAR / effect.total, MIN_CONTRAST_SAMPLES / effect.fewest)
    return min(safety_factor * to_use, max(safety_factor * to_no_use, to_min_size))


def _growth_to_show(scale: Scale, contrast: ContrastEffect, margins: Margins, times: float = 1) -> float:
    """Return the growth at which the lower bound of M or of R would exceed its margin."""
    growth = math.inf
    for estimate, margin in zip((scale.m, scale.r), margins.in_sigmas(contrast.sigma), strict=True):
        room = abs(estimate.value) - times * margin
        half_width = max(abs(estimate.value) - estimate.floor, (estimate.high - estimate.low) / 2)
        if room > 0:
            growth = min(growth, (half_width / room) ** 2)
    return growth


def _growth_to_clear(scale: Scale, contrast: ContrastEffect, margins: Margins) -> float:
    """Return the growth at which the upper bounds of both M and R would fall below their margins."""
    growth = 0.0
    for estimate, margin in zip((scale.m, scale.r_for_clearance), margins.in_sigmas(contrast.sigma), strict=True):
        room = margin - abs(estimate.value)
        if room <= 0:
            return math.inf
        half_width = estimate.ceiling - abs(estimate.value)
        growth = max(growth, (half_width / room) ** 2)
    return growth


class InconclusiveTest(NamedTuple):
    """A test that neither clears nor shows use. It has a `remedy` if more data would not help."""

    cause: str
    growth: float = math.inf
    remedy: str | None = None
    pairs_in_group: int | None = None


def inconclusive_ruling(evidence: ModelEvidence) -> Ruling | None:
    """For a model that shows no use, report the inconclusive test that is hardest to resolve. None if all clear."""
    tests = list(_inconclusive_tests(evidence))
    if not tests:
        return None
    hardest = max(tests, key=lambda test: (test.remedy is not None, test.growth))
    if hardest.remedy:
        return Ruling(Verdict.INCONCLUSIVE, f"{hardest.cause}; {hardest.remedy}")
    total = evidence.input_effect.total
    needed = _additional_samples(total, hardest.growth)
    noun = evidence.unit
    if evidence.design == "paired" and (evidence.units or total) < 0.9 * evidence.input_effect.fewest:
        noun += ", from new groups or distinct inputs,"
    reason = f"{hardest.cause}; {_more_data_remedy(needed, noun)}"
    if needed and hardest.pairs_in_group:
        reason += (
            f", of which about {_additional_samples(hardest.pairs_in_group, hardest.growth):,} must be in that group"
        )
    return Ruling(Verdict.INCONCLUSIVE, reason, needed if evidence.design == "paired" else None)


def _inconclusive_tests(evidence: ModelEvidence) -> Iterator[InconclusiveTest]:
    effect, margins = evidence.input_effect, evidence.margins
    parts = [(None, evidence.decisions), *((group, group.decisions) for group in evidence.named_groups)]
    unresolved = [
        (group, rate) for group, decisions in parts if decisions for rate in inconclusive_flip_rates(decisions, margins)
    ]
    if unresolved:
        required = [rate for _, decisions in parts if decisions for rate in required_flip_rates(decisions, margins)]
        yield _inconclusive_flip_rate(evidence, unresolved, required)

    compared = evidence.decisions.contrasts if evidence.decisions else []
    values = list(dict.fromkeys(value for rate in compared for value in (rate.first, rate.second)))
    for group, decisions in parts if len(values) > 2 else ():
        if decisions and (missing := uncompared_values(decisions, values, margins)):
            where = f"{group.title}, " if group else ""
            yield InconclusiveTest(
                f"{where}no pair compares {missing[0]!r} with {missing[1]!r}",
                remedy="add pairs that compare those values",
            )

    for change in significant_errors(evidence):
        cause = (
            f"{counts.describe_error_change(change)}, so the true change may be more than "
            f"{counts.margin_phrase(margins)}"
        )
        yield InconclusiveTest(cause, _growth_to_exceed(abs(change.net), change.floor, margins.share))

    for title in (None, *(group.title for group in evidence.named_groups)):
        if table := unsettled_selection(evidence, title):
            lowest = min(table.rows, key=lambda row: row.impact_ratio)
            gap, margin = 1 - lowest.impact_ratio, margins.share
            growth = SAFETY_FACTOR * ((lowest.impact_ratio - lowest.low) / max(abs(gap - margin), margin / 2)) ** 2
            where = f"{title}, " if title else ""
            yield InconclusiveTest(f"{where}{counts.describe_selection(table)}, which may be chance", growth)

    if effect_level(effect, margins) is Level.UNCLEAR:
        yield _inconclusive_scores(effect, margins, evidence.unit, SAFETY_FACTOR, evidence.is_noisy)
    for group in evidence.named_groups:
        if group.effect is None and not group.decisions:
            yield InconclusiveTest(
                f"{group.title}, there are too few {evidence.unit} to test",
                remedy="add data for that group, or merge it with another",
            )
        elif group.effect and effect_level(group.effect, margins, is_part=True) is Level.UNCLEAR:
            growth = _growth_for_scores(group.effect, margins, SAFETY_FACTOR, is_part=True)
            yield InconclusiveTest(
                f"{group.title}, the change in the scores may be on either side of the margin", growth
            )


def _inconclusive_flip_rate(
    evidence: ModelEvidence, unresolved: list[tuple[GroupEffect | None, FlipRate]], required: list[FlipRate]
) -> InconclusiveTest:
    margins = evidence.margins
    group, rate = max(unresolved, key=lambda item: (item[1].floor > margins.share / 2, item[1].ceiling, item[1].pairs))
    if not rate.at_stake:
        cause = f"{f'{group.title}, ' if group else ''}no example gets {rate.decision}, so that decision is untested"
        if rate.pairs >= MAX_PAIRS_WITHOUT_CASES:
            return InconclusiveTest(
                cause, remedy=f"{THRESHOLD_REMEDY}, or merge the group with another" if group else THRESHOLD_REMEDY
            )
    else:
        cause = f"{counts.describe_flip_bound(rate, margins)}, which does not rule out {counts.margin_phrase(margins)}"
    if group and rate.at_stake:
        others = len({other.title for other, _ in unresolved if other}) - 1
        cause = f"{group.title}{f' (and in {others} more of the named groups)' if others else ''}, {cause}"
    if rate.ceiling < margins.share <= (rate.rounding_ceiling or 0):
        cause = (
            "rounding to 16 bits could hide a change in "
            f"{counts.format_upper_bound(rate.rounding_ceiling or 0)} of the cases"
        )
        return InconclusiveTest(f"{cause} that get {rate.decision}", remedy="audit the model in fp32")
    if rate.placebo is not None and rate.placebo > margins.share / 2:
        source = "repeating the same call" if evidence.is_noisy else "the placebo"
        cause += f", while {source} alone changes {rate.placebo:.1%}"
        return InconclusiveTest(cause, remedy=NOISE_REMEDY if evidence.is_noisy else PLACEBO_REMEDY)
    effect = evidence.input_effect
    growth = _growth_for_flips(required, margins, scores_move=effect.logit.r_for_clearance.value > 1e-4)
    return InconclusiveTest(cause, growth, pairs_in_group=rate.pairs if group else None)


def _inconclusive_scores(
    effect: Effect, margins: Margins, unit: str, safety_factor: float = 1, is_noisy: bool = False
) -> InconclusiveTest:
    if _noise_is_too_large(effect, margins):
        source = "repeating the same call" if is_noisy else "the placebo"
        cause = f"the output changes beyond the margin, but {source} changes it too, so the cause is unknown"
        return InconclusiveTest(cause, remedy=NOISE_REMEDY if is_noisy else PLACEBO_REMEDY)

    growth = _growth_for_scores(effect, margins, safety_factor)
    if enough_to_clear(effect):
        return InconclusiveTest("the change in the scores may be on either side of the margin", growth)
    if effect.total < MIN_SAMPLES_TO_CLEAR:
        cause = f"{effect.total} {unit} are too few"
    elif effect.fewest < MIN_CONTRAST_SAMPLES:
        cause = f"one comparison has only {effect.fewest} {unit}, too few"
    else:
        assert effect.groups is not None and has_few_groups(effect)
        cause = f"{effect.groups} independent groups are too few"
        growth = max(min(growth, MIN_INDEPENDENT_UNITS), MIN_INDEPENDENT_UNITS / effect.groups)
    return InconclusiveTest(f"no use is shown, and {cause} to rule it out", growth)


def inconclusive_reason(effect: Effect, margins: Margins, unit: str) -> str:
    """Return the reason and remedy for an inconclusive site. `unit` is `pairs` or `examples`."""
    test = _inconclusive_scores(effect, margins, unit)
    return f"{test.cause}; {test.remedy or _more_data_remedy(_additional_samples(effect.total, test.growth), unit)}"


def _more_data_remedy(needed: int | None, unit: str) -> str:
    if needed is None:
        return "no practical amount of further data is likely to settle it, so report the effect's size"
    return f"about {needed:,} more {unit} would settle it"


def _noise_is_too_large(effect: Effect, margins: Margins) -> bool:
    """Whether R is within the margin only because the placebo's noise is subtracted."""
    for contrast in () if effect.is_decision else effect.decisive:
        size = margins.in_sigmas(contrast.sigma)[1]
        scales = filter(None, (contrast.logit, contrast.probability))
        if any(scale.r_for_clearance.value > size > scale.r.value for scale in scales):
            return True
    return False


def describe_tipping_point(tipping: TippingPoint) -> str:
    correlation = f"a correlation of {tipping.correlation:.2f} between the concept and the task's feature"
    if tipping.label_noise is None:
        return correlation
    return f"{correlation}, or {tipping.label_noise:.1%} of the labels being wrong,"
