"""Why an effect is neither beyond the margin nor inside it, and about how much data would settle that."""

import math

from claimcard.auditing.levels import FEWEST_IN_CONTRAST, FEWEST_TO_CLEAR, enough_to_clear
from claimcard.causal.records import ContrastEffect, Effect, Margins, Scale

MOST_GROWTH = 200.0


def samples_needed(effect: Effect, margins: Margins) -> int | None:
    """About how many pairs (or examples) would settle it, if intervals shrink with the root of their number.

    None if the effect lies so near the margin that no practical number would.
    """
    contrasts = effect.decisive
    to_use = min(_to_show(c.probability or c.logit, c, margins) for c in contrasts)
    to_shift = min(_to_show(c.gain_free, c, margins, times=2) if c.gain_free else math.inf for c in contrasts)
    to_clear_logits = max(_to_clear(c.logit, c, margins) for c in contrasts)
    to_show_logits = min(_to_show(c.logit, c, margins) for c in contrasts)
    to_clear = max(
        *(_to_clear(c.probability or c.logit, c, margins) for c in contrasts),
        min(to_clear_logits, to_show_logits),
        FEWEST_TO_CLEAR / effect.total,
        FEWEST_IN_CONTRAST / effect.fewest,
    )
    growth = max(min(to_use, max(to_shift, to_show_logits), to_clear), 1.1)
    if growth > MOST_GROWTH:
        return None
    needed = round(growth * effect.total, 6)
    step = 10 ** max(int(math.log10(needed)) - 1, 0)
    return math.ceil(needed / step) * step


def why_unclear(effect: Effect, margins: Margins, unit: str) -> str:
    """The reason, and the remedy. `unit` is what is counted: pairs or examples."""
    if enough_to_clear(effect):
        cause = "the effect's interval spans the margin"
    elif effect.total < FEWEST_TO_CLEAR:
        cause = f"no use is shown, and {effect.total} {unit} are too few to rule it out"
    else:
        cause = f"no use is shown, and one contrast has only {effect.fewest} {unit}, too few to rule it out"
    needed = samples_needed(effect, margins)
    if needed is None:
        return f"{cause}; it lies so near the margin that more {unit} are unlikely to settle it, so report its size"
    return f"{cause}; about {needed:,} {unit} would settle it"


def _to_show(scale: Scale, contrast: ContrastEffect, margins: Margins, times: float = 1) -> float:
    """The growth of the sample at which either lower bound would pass its margin."""
    growths = [
        (max(abs(estimate.value) - estimate.floor, (estimate.high - estimate.low) / 2) / gap) ** 2
        for estimate, margin in zip((scale.m, scale.r), margins.in_sigmas(contrast.sigma), strict=True)
        if (gap := abs(estimate.value) - times * margin) > 0
    ]
    return min(growths, default=math.inf)


def _to_clear(scale: Scale, contrast: ContrastEffect, margins: Margins) -> float:
    """The growth of the sample at which both upper bounds would fall inside their margins."""
    return max(
        ((estimate.ceiling - abs(estimate.value)) / gap) ** 2 if (gap := margin - abs(estimate.value)) > 0 else math.inf
        for estimate, margin in zip((scale.m, scale.r), margins.in_sigmas(contrast.sigma), strict=True)
    )
