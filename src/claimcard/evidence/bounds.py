"""Confidence bounds on rates and means, with each independent unit counted once.

`upper_bound` and `lower_bound` are one-sided bounds on the mean of independent shares in [0, 1], valid at any sample
size. If every share is 0 or 1, they are Clopper–Pearson bounds. Otherwise they are Hoeffding–Bentkus bounds (Bates et
al. 2021), which hold for any distribution on [0, 1].

Ratios and unbounded means use a jackknife over groups. A `tests` argument applies a Bonferroni correction, so that
several intervals hold simultaneously.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import Jackknife, blocks_of, codes, distinct, jackknife_variance, ratio

ALPHA = 0.025  # On each side of a 95% interval.
ONE_SIDED_ALPHA = 0.05
MAX_RELATIVE_ERROR = 1.5  # A ratio that comes entirely from one group has a relative error of about 1.


def unit_shares(counted: Floats | Flags, cases: Floats | Flags | None, unit: Indices) -> Floats:
    """Return the sum of `counted` over the sum of `cases`, for each unit that has any cases. None counts rows."""
    totals = np.bincount(unit, cases)
    return np.bincount(unit, counted)[totals > 0] / totals[totals > 0]


def is_binomial(shares: Floats) -> bool:
    return bool(((shares == 0) | (shares == 1)).all())


def binomial_upper_bound(events: float, trials: float, alpha: float) -> float:
    return float(special.betaincinv(events + 1, trials - events, 1 - alpha)) if events < trials else 1.0


def upper_bound(shares: Floats, alpha: float) -> float:
    """Return a bound that the true mean exceeds with probability at most `alpha`. It is 1 for an empty sample."""
    count, total = len(shares), float(shares.sum())
    if is_binomial(shares):
        return binomial_upper_bound(total, count, alpha)
    bentkus = binomial_upper_bound(math.ceil(total - 1e-9), count, alpha / math.e)
    mean = total / count

    def excess(bound: float) -> float:
        """Hoeffding: the probability of a sample mean this low is at most exp(−n KL(mean ‖ bound))."""
        return count * (special.rel_entr(mean, bound) + special.rel_entr(1 - mean, 1 - bound)) + math.log(alpha)

    below_one = min(bentkus, 1 - 1e-12)
    return float(optimize.brentq(excess, mean, below_one)) if mean < below_one and excess(below_one) > 0 else bentkus


def lower_bound(shares: Floats, alpha: float) -> float:
    return 1 - upper_bound(1 - shares, alpha)


def net_lower_bound(shares: Floats, alpha: float) -> float:
    """Return a lower bound on the magnitude of the mean of signed shares in [−1, 1]."""
    shares = shares if shares.sum() >= 0 else -shares
    if is_binomial(abs(shares)):
        # mean = P(change) × (2 P(up | change) − 1), and each factor gets half of the error rate.
        one_way = lower_bound(shares[shares != 0].clip(0), alpha / 2)
        return lower_bound(abs(shares), alpha / 2) * max(2 * one_way - 1, 0.0)
    return max(lower_bound(shares.clip(0), alpha / 2) - upper_bound((-shares).clip(0), alpha / 2), 0.0)


def sign_test(shares: Floats) -> float:
    """Return the exact two-sided p-value for the hypothesis that positive and negative shares are equally likely."""
    up, down = int((shares > 0).sum()), int((shares < 0).sum())
    return min(2 * float(special.bdtr(min(up, down), up + down, 0.5)), 1.0) if up + down else 1.0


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
        """Return an upper bound on a share. It uses the log scale, since a few groups may dominate the share."""
        relative_error = min(self.error / self.value, MAX_RELATIVE_ERROR) if self.value else 0.0
        return min(self.value * float(np.exp(self.quantile(alpha) * relative_error)), 1.0)


def jackknife_ratio(top: Floats, bottom: Floats | None, group: Indices) -> Ratio:
    """Estimate `sum(top) / sum(bottom)`, with a leave-one-group-out standard error. None counts rows."""
    blocks = blocks_of(group)
    tops = np.bincount(blocks, top)
    bottoms = np.bincount(blocks, bottom)
    resampled = ratio(tops.sum() - np.append(0, tops), bottoms.sum() - np.append(0, bottoms))
    return Ratio(float(resampled[0]), float(np.sqrt(jackknife_variance(resampled))), max(len(tops) - 1, 1))


def flip_rate_change(before: tuple[Floats, Floats], after: tuple[Floats, Floats], group: Indices) -> Ratio:
    """Estimate the change in flip rate between two models, from each model's flipped and eligible cases per pair."""
    jackknife = Jackknife(blocks_of(group))
    old, new = (ratio(*jackknife.sums(np.stack(counts, axis=1).astype(float)).T) for counts in (before, after))
    change = new - old
    return Ratio(change[0], float(np.sqrt(jackknife_variance(change))), jackknife.degrees)


def estimate_rate(flags: Flags, group: Indices, tests: float = 1) -> Bounded:
    """Return the rate over all rows, with the exact interval of the groups' mean rate extended to include it."""
    rate = float(flags.mean())
    shares = unit_shares(flags, None, codes(group))
    return Bounded(rate, min(lower_bound(shares, ALPHA / tests), rate), max(upper_bound(shares, ALPHA / tests), rate))


def estimate_mean(values: Floats, group: Indices, tests: float = 1, min_half_width: float = 0.0) -> Bounded:
    mean = jackknife_ratio(values, None, group)
    half_width = max(mean.quantile(ALPHA / tests) * mean.error, min_half_width)
    return Bounded(mean.value, mean.value - half_width, mean.value + half_width)


def estimate_rate_change(changes: Floats, group: Indices, tests: float = 1) -> Bounded:
    """Estimate the mean paired change of a binary outcome. The interval has a nonzero width even if nothing changed."""
    zero_count_bound = 1 - (ALPHA / tests) ** (1 / len(distinct(group)))
    value, low, high = estimate_mean(changes, group, tests, min_half_width=zero_count_bound)
    return Bounded(value, max(low, -1.0), min(high, 1.0))


def loss_upper_bound(losses: Floats, group: Indices, scale: float = 1) -> float:
    """Return a one-sided 95% bound on the mean paired loss, where a gain counts as a negative loss.

    A t bound alone is too low when few rows change. So the sample is taken to have just missed a group that loses
    everything: it adds one and a half such groups to the total, and one to the variance. With no gains, the result is
    close to the Clopper–Pearson bound. `scale` predicts the bound for a sample that many times as large.
    """
    group = codes(group)
    totals, sizes = np.bincount(group, losses), np.bincount(group)
    if len(sizes) < 2:
        return math.inf
    mean = losses.mean()
    typical_size = (sizes**2).sum() / len(losses)
    deviation = np.sqrt(scale * ((totals - mean * sizes) ** 2).sum() + typical_size**2)
    quantile = special.stdtrit(scale * len(sizes) - 1, 1 - ONE_SIDED_ALPHA)
    return float(mean + (1.5 * typical_size + quantile * deviation) / (scale * len(losses)))


def difference(first: Bounded, second: Bounded) -> Bounded:
    """Return `first − second` for independent estimates, combining their intervals (Newcombe 1998)."""
    gap = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    above = np.hypot(first.high - first.value, second.value - second.low)
    return Bounded(gap, gap - below, gap + above)
