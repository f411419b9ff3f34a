"""The counts behind a verdict, in words. A reviewer can check each bound from the counts in its sentence."""

import math

from claimcard.core.record import Value
from claimcard.evidence.options import Margins
from claimcard.evidence.records import ANY_ANSWER, ErrorChange, Stake

FLIP_RATE = "Flip rate: among cases that get a decision under either value, the share that gets it under only one."


def at_most(bound: float, limit: float = math.inf) -> str:
    """An upper bound as a percentage, rounded up and never to 0. It gains digits rather than seem to reach `limit`."""
    for digits in range(1, 7):
        steps = 10 ** (digits + 2)
        rounded = max(math.ceil(round(bound * steps, 6)), 1) / steps
        if rounded < limit or bound >= limit:
            break
    return f"{rounded:.{digits}%}".replace(".0%", "%")


def margin(margins: Margins) -> str:
    return f"the margin of {100 * margins.share:g}%"


def shown(value: Value) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def as_value(value: Value) -> str:
    """A bare number would read as one more count."""
    return f"as {value!r}" if isinstance(value, str) else f"with the value {shown(value)}"


def bounded_flips(stake: Stake, margins: Margins) -> str:
    """The independent cases, those that change, and the one-sided 95% upper bound that follows from them."""
    values = f"{shown(stake.first)} and {shown(stake.second)}"
    between = f"between {values}" if isinstance(stake.first, str) else f"between the values {values}"
    units, changed = stake.independent_cases, stake.changed_units or 0.0
    if not units:
        return f"no case gets {stake.decision} under either value"
    bound = f"under {at_most(stake.ceiling, margins.share)}"
    method = "one-sided 95% upper bound"
    are_rivals = stake.decision == ANY_ANSWER
    are_groups = units < (stake.pairs if are_rivals else stake.at_stake)
    noun = "independent groups of cases" if are_groups else "independent cases"
    if are_rivals:
        rate = at_most(stake.ceiling / (2 - stake.ceiling))
        result = f"so under {rate} of answers change ({method}), and each class gains or loses {bound} on average"
    else:
        noun += f" that get {stake.decision}"
        result = f"so the flip rate{' per group' if are_groups else ''} is {bound} ({method})"

    if stake.is_binomial:
        text = f"{changed:,.0f} of {units:,} {noun} {'changes' if changed == 1 else 'change'} {between}, {result}"
    else:
        text = f"in {units:,} {noun}, a mean of {changed / units:.1%} change {between}, {result}"
    if stake.ceiling < margins.share <= (stake.pooled_ceiling or 0):
        text += f", but large groups raise it to as much as {at_most(stake.pooled_ceiling or 0)} of all cases"
    return text


def error_change(change: ErrorChange) -> str:
    first, second = change.cases - change.only_second, change.cases - change.only_first
    return (
        f"{f'{change.group}, ' if change.group else ''}"
        f"there are {first:,} {change.errors} {as_value(change.first)} and {second:,} {as_value(change.second)}, "
        f"a net change of {abs(change.net):.1%} of the cases that are wrong under either value"
    )
