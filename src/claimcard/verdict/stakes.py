"""Where flip rates and error rates stand against their margin."""

from collections.abc import Iterable

from claimcard.card.evidence import ModelEvidence
from claimcard.core.margins import Margins
from claimcard.measure.exact_bounds import ONE_SIDED_ALPHA, binomial_upper_bound
from claimcard.measure.records import ANY_ANSWER, Decisions, ErrorChange, Stake

# Among many classes, some of moderate size would exceed half of the margin by chance, in any harmless model.
FEW_CLASSES, LARGE_CLASS = 5, 500
# Two-sided, and divided among the labels. With two labels, five changes in one direction are then significant.
SIGN_TEST_LEVEL = 0.125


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
    """The classes, labels or further percentiles that are not cleared on their own."""
    return list(dict.fromkeys(stake.decision for stake in decisions.classes if not is_cleared(stake, margins)))


def used_errors(evidence: ModelEvidence) -> ErrorChange | None:
    using = [change for change in evidence.error_changes or () if change.floor > evidence.margins.share]
    return max(using, key=lambda change: change.floor, default=None)


def significant_errors(evidence: ModelEvidence) -> list[ErrorChange]:
    """The net changes beyond the margin that the sign test finds. They prevent a clearance."""
    return [
        change
        for change in evidence.error_changes or ()
        if abs(change.net) > evidence.margins.share and change.p_value * evidence.error_tests <= SIGN_TEST_LEVEL + 1e-9
    ]
