"""Why an effect is neither beyond the margin nor inside it, and about how much data would settle that."""

import math
from collections.abc import Sequence

from claimcard.card.evidence import GroupEffect
from claimcard.core.margins import Margins
from claimcard.data.limits import FEWEST_GROUPS
from claimcard.measure.records import ContrastEffect, Effect, Scale, Stake, TippingPoint
from claimcard.verdict.levels import FEWEST_IN_CONTRAST, FEWEST_TO_CLEAR, enough_to_clear, has_few_groups
from claimcard.verdict.stakes import FEWEST_AT_STAKE, FEWEST_FLIPS, open_stake

MOST_GROWTH = 200.0
NEARER = "check the operating point (--threshold, --top), and add examples that lie near it"


def samples_needed(effect: Effect, margins: Margins) -> int | None:
    """About how many pairs (or examples) would settle it, if intervals shrink with the root of their number.

    None if the effect lies so near the margin that no practical number would.
    """
    # Each figure is the factor by which the sample must grow. One contrast can show use, and all must clear.
    to_show_use = to_show_shift = to_show_logits = math.inf
    to_clear_logits = 0.0
    to_clear = max(FEWEST_TO_CLEAR / effect.total, FEWEST_IN_CONTRAST / effect.fewest)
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
    return _grown(effect.total, min(to_use, to_no_use))


def _grown(count: int, growth: float) -> int | None:
    """The count at this growth, rounded up to two digits. None if that is out of reach."""
    if growth > MOST_GROWTH:
        return None
    needed = round(max(growth, 1.1) * count, 6)
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return math.ceil(needed / step) * step


def _remedy(needed: int | None, unit: str) -> str:
    if needed is None:
        return f"it lies so near the margin that more {unit} are unlikely to settle it, so report its size"
    return f"about {needed:,} {unit} would settle it"


def why_unclear(effect: Effect, margins: Margins, unit: str) -> str:
    """The reason, and the remedy. `unit` is what is counted: pairs or examples."""
    if effect.total >= FEWEST_TO_CLEAR and effect.fewest >= FEWEST_IN_CONTRAST and has_few_groups(effect):
        return (
            f"no use is shown, and {effect.groups} groups are too few to rule it out, however many {unit} they hold; "
            f"use {FEWEST_GROUPS} groups or more, or name the column with --by in place of --group, for a claim about "
            "these groups alone"
        )
    if _noise_is_too_large(effect, margins):
        return (
            "the output moves beyond the margin, and so does it for the placebo, so the concept cannot be told from "
            "the noise of making a pair; make more exact pairs, and a placebo that the model should ignore"
        )
    if enough_to_clear(effect):
        cause = "the effect's interval spans the margin"
    elif effect.total < FEWEST_TO_CLEAR:
        cause = f"no use is shown, and {effect.total} {unit} are too few to rule it out"
    else:
        cause = f"no use is shown, and one contrast has only {effect.fewest} {unit}, too few to rule it out"
    return f"{cause}; {_remedy(samples_needed(effect, margins), unit)}"


def _noise_is_too_large(effect: Effect, margins: Margins) -> bool:
    """Whether only the subtraction of the placebo keeps the effect's size from passing the margin."""
    for contrast in effect.decisive:
        size = margins.in_sigmas(contrast.sigma)[1]
        scales = filter(None, (contrast.logit, contrast.probability))
        if any(scale.r_to_clear.value > size > scale.r.value for scale in scales):
            return True
    return False


def why_stake_is_open(stake: Stake, effect: Effect, margins: Margins) -> str:
    """The reason that a decision is neither cleared nor shown to depend on the concept, and the remedy."""
    margin = margins.share
    if not stake.at_stake:
        return f"no example gets {stake.decision}, so that decision is untested, and the scores do move; {NEARER}"
    cause = (
        f"{stake.only_first + stake.only_second:,} of the {stake.at_stake:,} cases that get {stake.decision} get it "
        f"under only one of {stake.first!r} and {stake.second!r}, and the true share may be up to {stake.ceiling:.1%}, "
        f"against a margin of {100 * margin:g}%"
    )
    if stake.placebo is not None and stake.placebo > margin / 2:
        return f"{cause}, while the placebo alone changes {stake.placebo:.1%}; make more exact pairs"
    # The smoothed share is the steadier estimate, unless the counts rule it out.
    estimate = min(max(stake.smoothed, stake.low), stake.high)
    if estimate < margin:
        growth = ((stake.ceiling - estimate) / (margin - estimate)) ** 2
        growth = max(growth, FEWEST_TO_CLEAR / effect.total, FEWEST_AT_STAKE / stake.at_stake)
    else:
        expected_flips = estimate * stake.at_stake
        # A binomial share lies two standard errors past the margin at n = 4p(1 − p) / (p − margin)².
        to_show = 4 * estimate * (1 - estimate) / max(estimate - margin, 1e-9) ** 2 / stake.at_stake
        growth = max(to_show, 1.5 * FEWEST_FLIPS / expected_flips)
    return f"{cause}; {_remedy(_grown(effect.total, growth), 'pairs')}"


def why_group_is_open(groups: Sequence[GroupEffect], margins: Margins, unit: str) -> str:
    """The reason for the first of the named groups that are neither cleared nor shown to use the concept."""
    group = groups[0]
    others = f" (and in {len(groups) - 1} more groups)" if len(groups) > 1 else ""
    stake = group.decisions and open_stake(group.decisions, margins, is_part=True)
    if stake:
        cause = (
            f"up to {stake.ceiling:.1%} of the {stake.at_stake:,} cases that get {stake.decision} may depend on the "
            f"concept, against a margin of {100 * margins.share:g}%"
        )
    else:
        cause = "the effect's interval spans the margin"
    return f"{group.title}{others}, {cause}; add {unit} from that group"


def tipping_words(tipping: TippingPoint) -> str:
    correlation = f"a correlation of {tipping.correlation:.2f} between the concept and the task's feature"
    if tipping.label_noise is None:
        return correlation
    return f"{correlation}, or {tipping.label_noise:.1%} of the labels being wrong,"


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
