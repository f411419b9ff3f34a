"""Comparing score effects, flip rates and error rates with the margins."""

from collections.abc import Iterable
from enum import Enum

import numpy as np
from scipy.sparse.csgraph import shortest_path

from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.core.record import Value
from claimcard.evidence.bounds import ONE_SIDED_ALPHA, binomial_upper_bound
from claimcard.evidence.measurements import ModelEvidence, SelectionTable, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.records import (
    ANY_ANSWER,
    ContrastEffect,
    Decisions,
    Effect,
    ErrorChange,
    FlipRate,
    Movement,
    Scale,
)

MIN_SAMPLES_TO_CLEAR = 100
MIN_CONTRAST_SAMPLES = 20
# With many classes, some of moderate size would exceed half the margin by chance, even in a fair model.
FEW_CLASSES, LARGE_CLASS = 5, 500
# Two-sided significance levels, divided among the tests. An accurate model has few errors, so changes that all go in
# one direction get the looser level: with two labels, three such changes prevent a clearance.
SIGN_TEST_LEVEL, ONE_WAY_LEVEL = 0.125, 0.5


class Level(Enum):
    USE = "use"
    CONFIDENCE = "confidence"
    INSIDE = "inside"
    UNCLEAR = "unclear"


def exceeds_margin(scale: Scale, contrast: ContrastEffect, margins: Margins, times: float = 1) -> bool:
    mean, size = margins.in_sigmas(contrast.sigma)
    return bool(scale.m.floor > times * mean or scale.r.floor > times * size)


def within_margin(scale: Scale, contrast: ContrastEffect, margins: Margins) -> bool:
    mean, size = margins.in_sigmas(contrast.sigma)
    return bool(scale.m.ceiling < mean and scale.r_for_clearance.ceiling < size)


def movement_exceeds_margin(movement: Movement | None, margins: Margins) -> bool:
    return movement is not None and bool(movement.floor > margins.in_sigmas(movement.sigma)[1])


def enough_to_clear(effect: Effect) -> bool:
    enough_pairs = effect.total >= MIN_SAMPLES_TO_CLEAR and effect.fewest >= MIN_CONTRAST_SAMPLES
    return enough_pairs and not has_few_groups(effect)


def has_few_groups(effect: Effect) -> bool:
    return effect.groups is not None and effect.groups < MIN_INDEPENDENT_UNITS


def changes_decisions(contrast: ContrastEffect, margins: Margins) -> bool:
    """Whether the probabilities, or a regressor's value, change by more than the margin."""
    return exceeds_margin(contrast.probability or contrast.logit, contrast, margins)


def shows_use(contrast: ContrastEffect, margins: Margins) -> bool:
    """Whether probabilities change beyond the margin, or logits shift enough to flip examples nearer the threshold."""
    shifted = contrast.gain_free is not None and exceeds_margin(contrast.gain_free, contrast, margins, times=2)
    return changes_decisions(contrast, margins) or (shifted and exceeds_margin(contrast.logit, contrast, margins))


def effect_level(effect: Effect, margins: Margins, is_part: bool = False) -> Level:
    """Compare an effect with the margins. `is_part` marks a subgroup, which is exempt from the minimum sample size."""
    contrasts = effect.decisive
    if effect.is_decision:
        return Level.INSIDE if is_part or enough_to_clear(effect) else Level.UNCLEAR
    if any(shows_use(contrast, margins) for contrast in contrasts):
        return Level.USE
    if not (is_part or enough_to_clear(effect)):
        return Level.UNCLEAR
    # A regressor has no probabilities, so its value is used instead.
    if not all(within_margin(contrast.probability or contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.UNCLEAR
    if any(exceeds_margin(contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.CONFIDENCE
    if all(within_margin(contrast.logit, contrast, margins) for contrast in contrasts):
        return Level.INSIDE
    return Level.UNCLEAR


def kind_of_use(effect: Effect, margins: Margins, paired: bool) -> Verdict:
    """Classify the use from logits only, since a saturating sigmoid can imitate redundant or conditional use.

    Without pairs, the two directions are measured on different examples, so their difference cannot show redundancy.
    """
    using = [contrast for contrast in effect.decisive if shows_use(contrast, margins)]
    strongest = max(using, key=lambda contrast: contrast.r)
    if paired and strongest.asymmetry.floor > strongest.r:
        return Verdict.REDUNDANT
    large = [contrast for contrast in using if contrast.r >= strongest.r / 2]
    # A mean far below the typical size comes from changes that are rare, or that cancel.
    average_hides_it = all(abs(contrast.m) < contrast.r / 2 for contrast in large)
    return Verdict.CONDITIONAL if average_hides_it else Verdict.USED


def flip_rate_showing_use(rates: Iterable[FlipRate], margins: Margins) -> FlipRate | None:
    """Return the flip rate with the highest lower bound above the margin, if there is one."""
    return max((rate for rate in rates if rate.floor > margins.share), key=lambda rate: rate.floor, default=None)


def unequal_selection(evidence: ModelEvidence, group: str | None = None) -> SelectionTable | None:
    """Without pairs, return a ranker's selections in a group if they are shown to differ by more than the margin."""
    table = evidence.ranking.table_of(group) if evidence.ranking and evidence.design == "unpaired" else None
    return table if table and table.floor > evidence.margins.share else None


def unsettled_selection(evidence: ModelEvidence, group: str | None = None) -> SelectionTable | None:
    """Without pairs, return a ranker's selections in a group unless they are shown to be within the margin."""
    table = evidence.ranking.table_of(group) if evidence.ranking and evidence.design == "unpaired" else None
    return table if table and min(row.low for row in table.rows) <= 1 - evidence.margins.share else None


def is_cleared(rate: FlipRate, margins: Margins) -> bool:
    return max(rate.ceiling, rate.pooled_ceiling or 0, rate.rounding_ceiling or 0) < margins.share


def is_too_small(rate: FlipRate, margins: Margins) -> bool:
    """Whether there are too few units for a clearance, even if none of them flips."""
    return binomial_upper_bound(0, rate.independent_cases, ONE_SIDED_ALPHA) >= margins.share


def required_flip_rates(decisions: Decisions, margins: Margins) -> list[FlipRate]:
    """Return the flip rates that must be cleared: every contrast, and each class or label with a suspicious rate."""
    has_many_classes = (
        decisions.decision == ANY_ANSWER and len({rate.output for rate in decisions.classes}) > FEW_CLASSES
    )

    def is_required(rate: FlipRate) -> bool:
        if rate.share > margins.share and rate.low > margins.share / 2:
            return True
        is_testable = rate.independent_cases >= LARGE_CLASS if has_many_classes else not is_too_small(rate, margins)
        return is_testable and rate.share > margins.share / 2

    return [*decisions.contrasts, *filter(is_required, decisions.classes)]


def inconclusive_flip_rates(decisions: Decisions, margins: Margins) -> list[FlipRate]:
    return [rate for rate in required_flip_rates(decisions, margins) if not is_cleared(rate, margins)]


def unclaimed_classes(decisions: Decisions, margins: Margins) -> list[str]:
    """Return the classes or labels that are not individually cleared."""
    return list(dict.fromkeys(rate.decision for rate in decisions.classes if not is_cleared(rate, margins)))


def uncompared_values(decisions: Decisions, values: list[Value], margins: Margins) -> tuple[Value, Value] | None:
    """Return two values that share no pair, unless the upper bounds along a path between them sum to under the margin.

    The flip rate is the Jaccard distance between two sets of cases, so it obeys the triangle inequality.
    """
    bounds = np.zeros((len(values), len(values)))
    for rate in decisions.contrasts:
        ends = values.index(rate.first), values.index(rate.second)
        bounds[ends] = max(bounds[ends], rate.ceiling)
    is_unbounded = (bounds + bounds.T == 0) & (shortest_path(bounds, directed=False) >= margins.share)
    return next(((values[first], values[second]) for first, second in np.argwhere(is_unbounded)), None)


def error_change_showing_use(evidence: ModelEvidence) -> ErrorChange | None:
    using = [change for change in evidence.error_changes or () if change.floor > evidence.margins.share]
    return max(using, key=lambda change: change.floor, default=None)


def significant_errors(evidence: ModelEvidence) -> list[ErrorChange]:
    """Return the net error changes that exceed the margin and pass the sign test. They prevent a clearance."""

    def is_significant(change: ErrorChange) -> bool:
        level = SIGN_TEST_LEVEL if change.only_first and change.only_second else ONE_WAY_LEVEL
        return abs(change.net) > evidence.margins.share and change.p_value * change.tests <= level + 1e-9

    return list(filter(is_significant, evidence.error_changes or ()))
