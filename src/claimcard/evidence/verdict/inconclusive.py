"""Why a model is neither cleared nor shown to use the concept, and what would settle that."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from claimcard.core.constants import FEWEST_GROUPS
from claimcard.evidence.bounds import ONE_SIDED_ALPHA
from claimcard.evidence.measurements import GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.records import ANY_ANSWER, ContrastEffect, Effect, Scale, Stake, TippingPoint
from claimcard.evidence.verdict import counts
from claimcard.evidence.verdict.levels import (
    FEWEST_IN_CONTRAST,
    FEWEST_TO_CLEAR,
    Level,
    enough_to_clear,
    has_few_groups,
    level,
    open_stakes,
    required_stakes,
    significant_errors,
    uncompared_values,
)

# MERGED: By what factor a sample must grow to settle a test. The factor is infinite where more data would not help.


MOST_GROWTH = 1000.0
POWER = 0.95
CUSHION = 2.0  # An interval that shrinks just to the margin reaches it in only half of all samples.
MOST_STAKES = 200


def further_samples(count: int, growth: float) -> int | None:
    """How many more a sample of this size needs, rounded up to two digits. None if that is out of reach."""
    if growth > MOST_GROWTH:
        return None
    needed = max(round(max(growth - 1, 0.1) * count, 6), 1)
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return math.ceil(needed / step) * step


def growth_to_show(estimate: float, floor: float, margin: float) -> float:
    """For a lower bound to pass the margin, if its distance from the estimate shrinks with the root of the sample."""
    return CUSHION * ((estimate - floor) / (estimate - margin)) ** 2 if estimate > margin else math.inf


def growth_for_flips(stakes: Sequence[Stake], margins: Margins, scores_move: bool) -> float:
    """To clear all of these flip rates together, or to show use in one that is likely to be beyond the margin."""
    margin = margins.share
    if suspects := [stake for stake in stakes if stake.share > margin and stake.low > margin / 2]:
        return min(growth_to_show(stake.share, stake.floor, margin) for stake in suspects)

    pooled = [stake for stake in stakes if (stake.pooled_ceiling or 0) >= margin and stake.ceiling < margin]
    least = max((growth_to_show(-each.share, -(each.pooled_ceiling or 0), -margin) for each in pooled), default=1.0)
    hardest = sorted(stakes, key=lambda stake: -stake.ceiling)[:MOST_STAKES]
    growths = np.geomspace(1.1, MOST_GROWTH, 72)
    chances = np.prod([_chance_to_clear(stake, margin, growths, scores_move) for stake in hardest], axis=0)
    return max(least, float(growths[chances >= POWER].min(initial=math.inf)))


def _chance_to_clear(stake: Stake, margin: float, growths: np.ndarray, scores_move: bool) -> np.ndarray:
    """At each growth, the probability that the units so far and the new ones together clear a harmless model."""
    from scipy.stats import binom  # Slow to import, and most audits never need it.

    limit = margin / (2 - margin) if stake.decision == ANY_ANSWER else margin  # On the rate of changed answers.
    units, changed = stake.independent_cases, stake.changed_units or 0.0
    # A small sample says little about the rate, so its estimate starts from a quarter of the margin.
    rate = (changed + 0.5) / (units + 2 / limit) if scores_move or changed else 0.0
    if stake.low <= margin / 2:
        rate = min(rate, 0.6 * limit)
    # The number of cases per pair is an estimate too, and is taken on the low side.
    new_units = np.floor((growths - 1) * max(units - math.sqrt(units * max(1 - units / stake.pairs, 0)), 0.5))
    alpha = ONE_SIDED_ALPHA if stake.is_binomial else ONE_SIDED_ALPHA / math.e
    most_changed = binom.ppf(alpha, units + new_units, limit) - 1
    return binom.cdf(most_changed - math.ceil(changed), new_units, rate)


def growth_for_scores(effect: Effect, margins: Margins, cushion: float = 1.0, is_part: bool = False) -> float:
    """To settle M and R. One contrast can show use, and all must clear. A named group `is_part` of the examples."""
    to_show_use = to_show_shift = to_show_logits = math.inf
    to_clear = to_clear_logits = 0.0
    for contrast in effect.decisive:
        deciding = contrast.probability or contrast.logit
        to_show_use = min(to_show_use, _to_show(deciding, contrast, margins))
        to_clear = max(to_clear, _to_clear(deciding, contrast, margins))
        to_show_logits = min(to_show_logits, _to_show(contrast.logit, contrast, margins))
        to_clear_logits = max(to_clear_logits, _to_clear(contrast.logit, contrast, margins))
        if contrast.gain_free:
            to_show_shift = min(to_show_shift, _to_show(contrast.gain_free, contrast, margins, times=2))

    to_use = min(to_show_use, max(to_show_shift, to_show_logits))
    # With probabilities inside the margin, logits settle it either way: as `unused`, or as `confidence_only`.
    to_no_use = max(to_clear, min(to_clear_logits, to_show_logits))
    fewest = 0.0 if is_part else max(FEWEST_TO_CLEAR / effect.total, FEWEST_IN_CONTRAST / effect.fewest)
    return min(cushion * to_use, max(cushion * to_no_use, fewest))


def _to_show(scale: Scale, contrast: ContrastEffect, margins: Margins, times: float = 1) -> float:
    """The growth of the sample at which either lower bound would pass its margin."""
    growth = math.inf
    for estimate, margin in zip((scale.m, scale.r), margins.in_sigmas(contrast.sigma), strict=True):
        room = abs(estimate.value) - times * margin
        half_width = max(abs(estimate.value) - estimate.floor, (estimate.high - estimate.low) / 2)
        if room > 0:
            growth = min(growth, (half_width / room) ** 2)
    return growth


def _to_clear(scale: Scale, contrast: ContrastEffect, margins: Margins) -> float:
    """The growth of the sample at which both upper bounds would fall inside their margins."""
    growth = 0.0
    for estimate, margin in zip((scale.m, scale.r_to_clear), margins.in_sigmas(contrast.sigma), strict=True):
        room = margin - abs(estimate.value)
        if room <= 0:
            return math.inf
        half_width = estimate.ceiling - abs(estimate.value)
        growth = max(growth, (half_width / room) ** 2)
    return growth


MANY_WITHOUT_A_CASE = 500  # Pairs. More of the same would then hardly bring any.
NEARER = "check the decision threshold (--threshold, --top), and add examples that lie near it"
MORE_EXACT = "make pairs that differ in nothing else, and use a placebo that the model should ignore"
LESS_NOISE = "turn off dropout or sampling, or audit the mean of several calls"


class OpenTest(NamedTuple):
    """`growth` is the factor by which the sample must grow. A `remedy` is given where more data would not help."""

    cause: str
    growth: float = math.inf
    remedy: str | None = None
    pairs_in_group: int | None = None


def open_ruling(evidence: ModelEvidence) -> Ruling | None:
    """For a model that shows no use: the test that needs most before a clearance. None if every test clears."""
    tests = list(_open_tests(evidence))
    if not tests:
        return None
    hardest = max(tests, key=lambda test: (test.remedy is not None, test.growth))
    if hardest.remedy:
        return Ruling(Verdict.INCONCLUSIVE, f"{hardest.cause}; {hardest.remedy}")
    total = evidence.input_effect.total
    needed = further_samples(total, hardest.growth)
    noun = evidence.unit
    if evidence.design == "paired" and (evidence.units or total) < 0.9 * evidence.input_effect.fewest:
        noun += ", from new groups or distinct inputs,"
    reason = f"{hardest.cause}; {_remedy(needed, noun)}"
    if needed and hardest.pairs_in_group:
        reason += f", of which about {further_samples(hardest.pairs_in_group, hardest.growth):,} must be in that group"
    return Ruling(Verdict.INCONCLUSIVE, reason, needed if evidence.design == "paired" else None)


def _open_tests(evidence: ModelEvidence) -> Iterator[OpenTest]:
    effect, margins = evidence.input_effect, evidence.margins
    parts = [(None, evidence.decisions), *((group, group.decisions) for group in evidence.named_groups)]
    still_open = [(group, stake) for group, found in parts if found for stake in open_stakes(found, margins)]
    if still_open:
        required = [stake for _, found in parts if found for stake in required_stakes(found, margins)]
        yield _open_flip_rate(evidence, still_open, required)

    compared = evidence.decisions.contrasts if evidence.decisions else []
    values = list(dict.fromkeys(value for stake in compared for value in (stake.first, stake.second)))
    for group, found in parts if len(values) > 2 else ():
        if found and (missing := uncompared_values(found, values, margins)):
            where = f"{group.title}, " if group else ""
            yield OpenTest(
                f"{where}no pair compares {missing[0]!r} with {missing[1]!r}",
                remedy="add pairs that compare those values",
            )

    for change in significant_errors(evidence):
        cause = f"{counts.error_change(change)}, so the true change may be more than {counts.margin(margins)}"
        yield OpenTest(cause, growth_to_show(abs(change.net), change.floor, margins.share))

    if level(effect, margins) is Level.UNCLEAR:
        yield _open_scores(effect, margins, evidence.unit, CUSHION, evidence.is_noisy)
    for group in evidence.named_groups:
        if group.effect is None and not group.decisions:
            yield OpenTest(
                f"{group.title}, there are too few {evidence.unit} to test",
                remedy="add data for that group, or merge it with another",
            )
        elif group.effect and level(group.effect, margins, is_part=True) is Level.UNCLEAR:
            growth = growth_for_scores(group.effect, margins, CUSHION, is_part=True)
            yield OpenTest(f"{group.title}, the change in the scores may be on either side of the margin", growth)


def _open_flip_rate(
    evidence: ModelEvidence, still_open: list[tuple[GroupEffect | None, Stake]], required: list[Stake]
) -> OpenTest:
    margins = evidence.margins
    group, stake = max(still_open, key=lambda each: (each[1].floor > margins.share / 2, each[1].ceiling, each[1].pairs))
    if not stake.at_stake:
        cause = f"{f'{group.title}, ' if group else ''}no example gets {stake.decision}, so that decision is untested"
        if stake.pairs >= MANY_WITHOUT_A_CASE:
            return OpenTest(cause, remedy=f"{NEARER}, or merge the group with another" if group else NEARER)
    else:
        cause = f"{counts.bounded_flips(stake, margins)}, which does not rule out {counts.margin(margins)}"
    if group and stake.at_stake:
        others = len({each.title for each, _ in still_open if each}) - 1
        cause = f"{group.title}{f' (and in {others} more of the named groups)' if others else ''}, {cause}"
    if stake.ceiling < margins.share <= (stake.rounding_ceiling or 0):
        cause = f"rounding to 16 bits could hide a change in {counts.at_most(stake.rounding_ceiling or 0)} of the cases"
        return OpenTest(f"{cause} that get {stake.decision}", remedy="audit the model in fp32")
    if stake.placebo is not None and stake.placebo > margins.share / 2:
        source = "repeating the same call" if evidence.is_noisy else "the placebo"
        cause += f", while {source} alone changes {stake.placebo:.1%}"
        return OpenTest(cause, remedy=LESS_NOISE if evidence.is_noisy else MORE_EXACT)
    effect = evidence.input_effect
    growth = growth_for_flips(required, margins, scores_move=effect.logit.r_to_clear.value > 1e-4)
    return OpenTest(cause, growth, pairs_in_group=stake.pairs if group else None)


def _open_scores(effect: Effect, margins: Margins, unit: str, cushion: float = 1, is_noisy: bool = False) -> OpenTest:
    if _noise_is_too_large(effect, margins):
        source = "repeating the same call" if is_noisy else "the placebo"
        cause = f"the output moves beyond the margin, and {source} moves it too, so the cause is unknown"
        return OpenTest(cause, remedy=LESS_NOISE if is_noisy else MORE_EXACT)

    growth = growth_for_scores(effect, margins, cushion)
    if enough_to_clear(effect):
        return OpenTest("the change in the scores may be on either side of the margin", growth)
    if effect.total < FEWEST_TO_CLEAR:
        cause = f"{effect.total} {unit} are too few"
    elif effect.fewest < FEWEST_IN_CONTRAST:
        cause = f"one comparison has only {effect.fewest} {unit}, too few"
    else:
        assert effect.groups is not None and has_few_groups(effect)
        cause = f"{effect.groups} independent groups are too few"
        growth = max(min(growth, FEWEST_GROUPS), FEWEST_GROUPS / effect.groups)
    return OpenTest(f"no use is shown, and {cause} to rule it out", growth)


def why_unclear(effect: Effect, margins: Margins, unit: str) -> str:
    """The reason and the remedy for a site's effect. `unit` is what is counted: pairs or examples."""
    test = _open_scores(effect, margins, unit)
    return f"{test.cause}; {test.remedy or _remedy(further_samples(effect.total, test.growth), unit)}"


def _remedy(needed: int | None, unit: str) -> str:
    if needed is None:
        return "no practical amount of further data is likely to settle it, so report the effect's size"
    return f"about {needed:,} more {unit} would settle it"


def _noise_is_too_large(effect: Effect, margins: Margins) -> bool:
    """Whether only the subtraction of the placebo keeps the effect's size from passing the margin."""
    for contrast in effect.decisive:
        size = margins.in_sigmas(contrast.sigma)[1]
        scales = filter(None, (contrast.logit, contrast.probability))
        if any(scale.r_to_clear.value > size > scale.r.value for scale in scales):
            return True
    return False


def tipping_words(tipping: TippingPoint) -> str:
    correlation = f"a correlation of {tipping.correlation:.2f} between the concept and the task's feature"
    if tipping.label_noise is None:
        return correlation
    return f"{correlation}, or {tipping.label_noise:.1%} of the labels being wrong,"
