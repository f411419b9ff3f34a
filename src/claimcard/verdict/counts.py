"""The counts behind a verdict, in words. A reviewer can check each bound from the counts in its sentence."""

import math

from claimcard.core.margins import Margins
from claimcard.core.record import Value
from claimcard.measure.records import ANY_ANSWER, ErrorChange, Stake


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def at_most(bound: float, limit: float = math.inf) -> str:
    """An upper bound as a percentage, rounded up and never to 0. It gains digits rather than seem to reach `limit`."""
    for digits in range(1, 7):
        steps = 10 ** (digits + 2)
        rounded = max(math.ceil(round(bound * steps, 6)), 1) / steps
        if rounded < limit or bound >= limit:
            break
    return f"{rounded:.{digits}%}".replace(".0%", "%")


def margin(margins: Margins) -> str:
    return f"the limit of {100 * margins.share:g}%"


def as_value(value: Value) -> str:
    """A bare number would read as one more count."""
    return f"as {value!r}" if isinstance(value, str) else f"with the value {value}"


def bounded_flips(stake: Stake, margins: Margins) -> str:
    """The independent cases, those that change, and the one-sided 95% upper bound that follows from them."""
    between = f"between {'' if isinstance(stake.first, str) else 'the values '}{stake.first!r} and {stake.second!r}"
    units, changed = stake.independent_cases, stake.changed_units or 0.0
    if not units:
        return f"no case gets {stake.decision} {between}"
    bound = f"under {at_most(stake.ceiling, margins.share)}"
    if stake.decision == ANY_ANSWER:
        rate = at_most(stake.ceiling / (2 - stake.ceiling))
        cases = f"{units:,} independent cases"
        result = f"so under {rate} of answers change (95% confidence), and each class gains or loses {bound} on average"
    else:
        cases = f"{units:,} independent {'case that gets' if units == 1 else 'cases that get'} {stake.decision}"
        result = f"so {bound} of such cases change (95% confidence)"
    if stake.is_binomial:
        text = f"{changed:,.0f} of {cases} {'changes' if changed == 1 else 'change'} {between}, {result}"
    else:
        groups = cases.replace("case", "group", 1)
        text = f"in {groups}, a mean of {changed / units:.1%} of the cases change {between}, {result}"
    if stake.ceiling < margins.share <= (stake.pooled_ceiling or 0):
        text += f", but large groups raise it to as much as {at_most(stake.pooled_ceiling or 0)} of all cases"
    return text


def error_change(change: ErrorChange) -> str:
    first, second = change.cases - change.only_second, change.cases - change.only_first
    return (
        f"there are {first:,} {change.errors} {as_value(change.first)} and {second:,} {as_value(change.second)}, "
        f"a net change of {abs(change.net):.1%} of the cases that are wrong under either value"
    )
