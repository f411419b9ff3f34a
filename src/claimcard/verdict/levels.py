"""Where an effect stands against the margins, on logits and on probabilities."""

from enum import Enum

from claimcard.card.evidence import Verdict
from claimcard.core.margins import Margins
from claimcard.data.limits import FEWEST_GROUPS
from claimcard.measure.records import ContrastEffect, Effect, Movement, Scale

FEWEST_TO_CLEAR = 100
FEWEST_IN_CONTRAST = 20


class Level(Enum):
    USE = "use"
    CONFIDENCE = "confidence"
    INSIDE = "inside"
    UNCLEAR = "unclear"


def beyond(scale: Scale, contrast: ContrastEffect, margins: Margins, times: float = 1) -> bool:
    mean, size = margins.in_sigmas(contrast.sigma)
    return bool(scale.m.floor > times * mean or scale.r.floor > times * size)


def inside(scale: Scale, contrast: ContrastEffect, margins: Margins) -> bool:
    mean, size = margins.in_sigmas(contrast.sigma)
    return bool(scale.m.ceiling < mean and scale.r_to_clear.ceiling < size)


def moved(movement: Movement | None, margins: Margins) -> bool:
    return movement is not None and bool(movement.floor > margins.in_sigmas(movement.sigma)[1])


def enough_to_clear(effect: Effect) -> bool:
    enough_pairs = effect.total >= FEWEST_TO_CLEAR and effect.fewest >= FEWEST_IN_CONTRAST
    return enough_pairs and not has_few_groups(effect)


def has_few_groups(effect: Effect) -> bool:
    return effect.groups is not None and effect.groups < FEWEST_GROUPS


def changes_decisions(contrast: ContrastEffect, margins: Margins) -> bool:
    """Whether probabilities move beyond the margin, or a regressor's value does."""
    return beyond(contrast.probability or contrast.logit, contrast, margins)


def shows_use(contrast: ContrastEffect, margins: Margins) -> bool:
    """Use that these examples show, or a shift of logits, more than a gain, that would flip less clear ones."""
    shifted = contrast.gain_free is not None and beyond(contrast.gain_free, contrast, margins, times=2)
    return changes_decisions(contrast, margins) or (shifted and beyond(contrast.logit, contrast, margins))


def level(effect: Effect, margins: Margins, is_part: bool = False) -> Level:
    """A named group `is_part` of the examples, and may be smaller than the least that clears a whole model."""
    contrasts = effect.decisive
    if any(shows_use(contrast, margins) for contrast in contrasts):
        return Level.USE
    if not (is_part or enough_to_clear(effect)):
        return Level.UNCLEAR
    # A regressor has no probabilities, and its value stands in for them.
    if not all(inside(contrast.probability or contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.UNCLEAR
    if any(beyond(contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.CONFIDENCE
    if all(inside(contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.INSIDE
    return Level.UNCLEAR


def kind_of_use(effect: Effect, margins: Margins, paired: bool) -> Verdict:
    """Name the use on logits only, since a saturating sigmoid imitates both special kinds.

    Without pairs the two directions are measured on different examples, so their difference shows no redundancy.
    """
    using = [contrast for contrast in effect.decisive if shows_use(contrast, margins)]
    strongest = max(using, key=lambda contrast: contrast.r)
    if paired and strongest.asymmetry.floor > strongest.r:
        return Verdict.REDUNDANT
    large = [contrast for contrast in using if contrast.r >= strongest.r / 2]
    # A mean far below the typical size comes from changes that are rare, or that cancel.
    average_hides_it = all(abs(contrast.m) < contrast.r / 2 for contrast in large)
    return Verdict.CONDITIONAL if average_hides_it else Verdict.USED
