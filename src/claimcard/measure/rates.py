"""Rates and means with intervals that count each group of examples once, and that hold together."""

from typing import NamedTuple

import numpy as np
from scipy import special

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.measure.at_stake import ALPHA, jackknifed


class Bounded(NamedTuple):
    value: float
    low: float
    high: float


def rate_of(flags: Flags, group: Indices, tests: float = 1) -> Bounded:
    """The exact binomial interval, at the number of independent cases that the groups amount to."""
    counted = jackknifed(flags.astype(float), np.ones(len(flags)), group)
    rate = counted.value
    groups = len(np.unique(group))
    cases = float(groups)
    if groups < len(flags) and 0 < rate < 1 and counted.error:
        cases = float(np.clip(rate * (1 - rate) / counted.error**2, 1, len(flags)))
        cases *= (special.stdtrit(len(flags) - 1, 1 - ALPHA) / counted.quantile(ALPHA)) ** 2
    hits = rate * cases
    low = special.betaincinv(hits, cases - hits + 1, ALPHA / tests) if rate > 0 else 0.0
    high = special.betaincinv(hits + 1, cases - hits, 1 - ALPHA / tests) if rate < 1 else 1.0
    return Bounded(rate, float(low), float(high))


def mean_of(values: Floats, group: Indices, tests: float = 1, least_reach: float = 0.0) -> Bounded:
    mean = jackknifed(values, np.ones(len(values)), group)
    reach = max(mean.quantile(ALPHA / tests) * mean.error, least_reach)
    return Bounded(mean.value, mean.value - reach, mean.value + reach)


def change_of_rate(changes: Floats, group: Indices, tests: float = 1) -> Bounded:
    """The mean of paired changes between 0 and 1. Where few or none change, a sample still leaves room for some."""
    unseen = 1 - (ALPHA / tests) ** (1 / len(np.unique(group)))
    value, low, high = mean_of(changes, group, tests, least_reach=unseen)
    return Bounded(value, max(low, -1.0), min(high, 1.0))


def difference(first: Bounded, second: Bounded) -> Bounded:
    """`first − second` for independent figures, from their own intervals (Newcombe 1998)."""
    gap = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Bounded(gap, gap - below, gap + above)
