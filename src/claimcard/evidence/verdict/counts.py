"""Phrases that report the counts behind a verdict, so that a reader can recompute each bound from its sentence."""

import math

from claimcard.core.record import Value
from claimcard.evidence.measurements import SelectionTable
from claimcard.evidence.options import Margins
from claimcard.evidence.records import ANY_ANSWER, ErrorChange, FlipRate

FLIP_RATE = "Flip rate: among cases that get a decision under either value, the share that gets it under only one."


def format_upper_bound(bound: float, limit: float = math.inf) -> str:
    """Format an upper bound as a percentage, rounded up and never to 0.

    Digits are added if rounding would make a bound below `limit` appear to reach it.
    """
    for digits in range(1, 7):
        steps = 10 ** (digits + 2)
        rounded = max(math.ceil(round(bound * steps, 6)), 1) / steps
        if rounded < limit or bound >= limit:
            break
    return f"{rounded:.{digits}%}".replace(".0%", "%")


def margin_phrase(margins: Margins) -> str:
    return f"the margin of {100 * margins.share:g}%"


def format_value(value: Value) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def value_phrase(value: Value) -> str:
    """Format a concept value for a sentence with counts, where a bare number would look like another count."""
    return f"as {value!r}" if isinstance(value, str) else f"with the value {format_value(value)}"


def describe_flip_bound(flips: FlipRate, margins: Margins) -> str:
    """Describe the independent cases, how many of them flip, and the resulting one-sided 95% upper bound."""
    values = f"{format_value(flips.first)} and {format_value(flips.second)}"
    between = f"between {values}" if isinstance(flips.first, str) else f"between the values {values}"
    units, changed = flips.independent_cases, flips.changed_units or 0.0
    if not units:
        return f"no case gets {flips.decision} under either value"
    bound = f"under {format_upper_bound(flips.ceiling, margins.share)}"
    method = "one-sided 95% upper bound"
    is_exclusive = flips.decision == ANY_ANSWER
    are_groups = units < (flips.pairs if is_exclusive else flips.at_stake)
    noun = "independent groups of cases" if are_groups else "independent cases"
    if is_exclusive:
        rate = format_upper_bound(flips.ceiling / (2 - flips.ceiling))
        result = f"so under {rate} of answers change ({method}), and each class gains or loses {bound} on average"
    else:
        noun += f" that get {flips.decision}"
        result = f"so the flip rate{' per group' if are_groups else ''} is {bound} ({method})"

    if flips.is_binomial:
        text = f"{changed:,.0f} of {units:,} {noun} {'changes' if changed == 1 else 'change'} {between}, {result}"
    else:
        text = f"in {units:,} {noun}, a mean of {changed / units:.1%} change {between}, {result}"
    if flips.ceiling < margins.share <= (flips.pooled_ceiling or 0):
        text += (
            f", but large groups raise it to as much as {format_upper_bound(flips.pooled_ceiling or 0)} of all cases"
        )
    return text


def describe_error_change(change: ErrorChange) -> str:
    first, second = change.cases - change.only_second, change.cases - change.only_first
    return (
        f"{f'{change.group}, ' if change.group else ''}"
        f"there are {first:,} {change.errors} {value_phrase(change.first)} and {second:,} "
        f"{value_phrase(change.second)}, "
        f"a net change of {abs(change.net):.1%} of the cases that are wrong under either value"
    )


def describe_selection(table: SelectionTable) -> str:
    most, least = table.rows[0], table.rows[-1]
    return (
        f"{most.selected:,} of {most.candidates:,} candidates get a place {value_phrase(most.value)}, and "
        f"{least.selected:,} of {least.candidates:,} {value_phrase(least.value)}, an impact ratio of "
        f"{least.impact_ratio:.2f} (95% interval {least.low:.2f} to {least.high:.2f})"
    )
