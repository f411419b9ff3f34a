"""Where flip rates and error rates stand against their margin."""

from collections.abc import Iterable

import numpy as np
from scipy.sparse.csgraph import shortest_path

from claimcard.card.evidence import ModelEvidence
from claimcard.core.margins import Margins
from claimcard.core.record import Value
from claimcard.measure.exact_bounds import ONE_SIDED_ALPHA, binomial_upper_bound
from claimcard.measure.records import ANY_ANSWER, Decisions, ErrorChange, Stake

# Among many classes, some of moderate size would exceed half of the margin by chance, in any harmless model.
FEW_CLASSES, LARGE_CLASS = 5, 500
# Two-sided, and divided among the tests. An accurate model has few errors to count, so changes that all go one way
# get the looser level: with two labels, three of them prevent a clearance.
SIGN_TEST_LEVEL, ONE_WAY_LEVEL = 0.125, 0.5


def used_stake(stakes: Iterable[Stake], margins: Margins) -> Stake | None:
    """The flip rate that shows use most surely, if any does."""
    return max((stake for stake in stakes if stake.floor > margins.share), key=lambda stake: stake.floor, default=None)


def is_cleared(stake: Stake, margins: Margins) -> bool:
    return max(stake.ceiling, stake.pooled_ceiling or 0, stake.rounding_ceiling or 0) < margins.share


def is_too_small(stake: Stake, margins: Margins) -> bool:
    """Whether its units are too few for a clearance even if none of them changes."""
    return binomial_upper_bound(0, stake.independent_cases, ONE_SIDED_ALPHA) >= margins.share


def required_stakes(decisions: Decisions, margins: Margins) -> list[Stake]:
    """The flip rates that a clearance needs: every contrast, and each class or label whose count raises a doubt."""
    has_many_classes = (
        decisions.decision == ANY_ANSWER and len({each.output for each in decisions.classes}) > FEW_CLASSES
    )

    def is_required(stake: Stake) -> bool:
        if stake.share > margins.share and stake.low > margins.share / 2:
            return True
        is_testable = stake.independent_cases >= LARGE_CLASS if has_many_classes else not is_too_small(stake, margins)
        return is_testable and stake.share > margins.share / 2

    return [*decisions.contrasts, *filter(is_required, decisions.classes)]


def open_stakes(decisions: Decisions, margins: Margins) -> list[Stake]:
    return [stake for stake in required_stakes(decisions, margins) if not is_cleared(stake, margins)]


def unclaimed_classes(decisions: Decisions, margins: Margins) -> list[str]:
    """The classes or labels that are not cleared on their own."""
    return list(dict.fromkeys(stake.decision for stake in decisions.classes if not is_cleared(stake, margins)))


def uncompared_values(decisions: Decisions, values: list[Value], margins: Margins) -> tuple[Value, Value] | None:
    """Two values that share no pair, unless the bounds along a path between them add up to less than the margin.

    The flip rate is the Jaccard distance between two sets of cases, and so obeys the triangle inequality.
    """
    bounds = np.zeros((len(values), len(values)))
    for stake in decisions.contrasts:
        ends = values.index(stake.first), values.index(stake.second)
        bounds[ends] = max(bounds[ends], stake.ceiling)
    is_open = (bounds + bounds.T == 0) & (shortest_path(bounds, directed=False) >= margins.share)
    return next(((values[first], values[second]) for first, second in np.argwhere(is_open)), None)


def used_errors(evidence: ModelEvidence) -> ErrorChange | None:
    using = [change for change in evidence.error_changes or () if change.floor > evidence.margins.share]
    return max(using, key=lambda change: change.floor, default=None)


def significant_errors(evidence: ModelEvidence) -> list[ErrorChange]:
    """The net changes beyond the margin that the sign test finds. They prevent a clearance."""

    def is_significant(change: ErrorChange) -> bool:
        level = SIGN_TEST_LEVEL if change.only_first and change.only_second else ONE_WAY_LEVEL
        return abs(change.net) > evidence.margins.share and change.p_value * change.tests <= level + 1e-9

    return list(filter(is_significant, evidence.error_changes or ()))
