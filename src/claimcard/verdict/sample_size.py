"""By what factor a sample must grow to settle a test. The factor is infinite where more data would not help."""

import math
from collections.abc import Sequence

import numpy as np

from claimcard.core.margins import Margins
from claimcard.measure.exact_bounds import ONE_SIDED_ALPHA
from claimcard.measure.records import ANY_ANSWER, ContrastEffect, Effect, Scale, Stake
from claimcard.verdict.levels import FEWEST_IN_CONTRAST, FEWEST_TO_CLEAR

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
