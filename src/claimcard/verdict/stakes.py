"""Where a model's decisions stand against their margin."""

from collections.abc import Iterable

from claimcard.core.margins import Margins
from claimcard.measure.records import Decisions, Stake

FEWEST_FLIPS = 10  # Far from the threshold, any shift is a large share of nearly nothing.
FEWEST_AT_STAKE = 30
FLIPS_TO_WARN = 3
CASES_TO_WARN = 10


def used_stake(stakes: Iterable[Stake], margins: Margins) -> Stake | None:
    """The stake that shows use most surely, if any does."""
    using = [stake for stake in stakes if stake.flips >= FEWEST_FLIPS and stake.floor > margins.share]
    return max(using, key=lambda stake: stake.floor, default=None)


def is_small(stake: Stake) -> bool:
    """Whether it has too few cases to be cleared. The card then makes no claim for it."""
    return stake.at_stake < FEWEST_AT_STAKE


def open_stake(decisions: Decisions, margins: Margins, is_part: bool = False) -> Stake | None:
    """The stake that stands most in the way of clearance, or None if nothing does.

    A small one stands in the way only if it points to use. The exception is a whole audit without one large contrast:
    something must be cleared, so there every contrast is held to the margin.
    """
    held = [stake for stake in decisions.contrasts if not is_small(stake)]
    if not is_part:
        large_classes = [stake for stake in decisions.classes if not is_small(stake)]
        held = [*(held or decisions.contrasts), *large_classes]
    warning = [stake for stake in (*decisions.contrasts, *decisions.classes) if _points_to_use(stake, margins)]
    if is_part:
        # A user who names a group asks about it, so its best estimate alone is enough to withhold a clearance.
        for stake in decisions.contrasts:
            if stake.at_stake >= FLIPS_TO_WARN and stake.smoothed > margins.share:
                warning.append(stake)
    outside = [stake for stake in (*held, *warning) if stake.ceiling >= margins.share]
    return max(outside, key=lambda stake: (stake.floor, stake.ceiling), default=None)


def _points_to_use(stake: Stake, margins: Margins) -> bool:
    """Use in all but the number of flips, or a smoothed share past the margin and surely past half of it."""
    if stake.flips >= FLIPS_TO_WARN and stake.floor > margins.share:
        return True
    is_sure = stake.at_stake >= CASES_TO_WARN and stake.smoothed_floor > margins.share / 2
    return is_sure and stake.smoothed > margins.share


def misses_the_threshold(decisions: Decisions) -> bool:
    """Whether the user named an operating point, and every example lies on one side of it."""
    named = decisions.threshold is not None or decisions.top is not None
    return named and not any(stake.at_stake for stake in decisions.contrasts)
