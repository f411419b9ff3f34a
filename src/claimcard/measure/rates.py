"""Rates and means with intervals that count each group of examples once, and that hold together."""

from typing import NamedTuple

import numpy as np
from scipy import special

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import Jackknife, blocks_of, codes, jackknife_variance, ratio
from claimcard.measure.exact_bounds import ALPHA, lower_bound, unit_shares, upper_bound

LARGEST_RELATIVE_ERROR = 1.5  # When a single group carries a whole ratio, its relative error is about 1.


class Bounded(NamedTuple):
    value: float
    low: float
    high: float


class Ratio(NamedTuple):
    """A ratio of two sums, with its standard error and degrees of freedom."""

    value: float
    error: float
    degrees: int

    def quantile(self, alpha: float) -> float:
        return float(special.stdtrit(self.degrees, 1 - alpha))

    def upper_bound(self, alpha: float) -> float:
        """On a share. It is symmetric in the logarithm, since a few groups may carry most of the share."""
        relative_error = min(self.error / self.value, LARGEST_RELATIVE_ERROR) if self.value else 0.0
        return min(self.value * float(np.exp(self.quantile(alpha) * relative_error)), 1.0)


def jackknifed(top: Floats, bottom: Floats, group: Indices) -> Ratio:
    """The sum of `top` over the sum of `bottom`, with each group left out in turn."""
    blocks = blocks_of(group)
    tops = np.bincount(blocks, top)
    bottoms = np.bincount(blocks, bottom)
    resampled = ratio(tops.sum() - np.append(0, tops), bottoms.sum() - np.append(0, bottoms))
    return Ratio(float(resampled[0]), float(np.sqrt(jackknife_variance(resampled))), max(len(tops) - 1, 1))


def change_of_share(before: tuple[Floats, Floats], after: tuple[Floats, Floats], group: Indices) -> Ratio:
    """The change of a flip rate between two models, from each one's changed cases and cases, pair by pair."""
    jackknife = Jackknife(blocks_of(group))
    old, new = (ratio(*jackknife.sums(np.stack(counts, axis=1).astype(float)).T) for counts in (before, after))
    change = new - old
    return Ratio(change[0], float(np.sqrt(jackknife_variance(change))), jackknife.degrees)


def rate_of(flags: Flags, group: Indices, tests: float = 1) -> Bounded:
    """The rate over all rows, with the exact interval of the groups' mean rate, extended to include it."""
    rate = float(flags.mean())
    shares = unit_shares(flags, np.ones(len(flags)), codes(group))
    return Bounded(rate, min(lower_bound(shares, ALPHA / tests), rate), max(upper_bound(shares, ALPHA / tests), rate))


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
