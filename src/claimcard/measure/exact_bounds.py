"""One-sided confidence bounds on the mean of independent shares between 0 and 1. They hold at any sample size.

If every share is 0 or 1, the bound is Clopper–Pearson's. Otherwise it is the Hoeffding–Bentkus bound (Bates et al.
2021), which holds for any distribution on [0, 1].
"""

import math

import numpy as np
from scipy import optimize, special

from claimcard.core.arrays import Flags, Floats, Indices

ALPHA = 0.025  # On each side of a 95% interval.
ONE_SIDED_ALPHA = 0.05


def unit_shares(counted: Floats | Flags, cases: Floats | Flags, unit: Indices) -> Floats:
    """For each unit that has any case, the share of its cases that are counted."""
    totals = np.bincount(unit, cases)
    return np.bincount(unit, counted)[totals > 0] / totals[totals > 0]


def is_binomial(shares: Floats) -> bool:
    return bool(((shares == 0) | (shares == 1)).all())


def binomial_upper_bound(events: float, trials: float, alpha: float) -> float:
    return float(special.betaincinv(events + 1, trials - events, 1 - alpha)) if events < trials else 1.0


def upper_bound(shares: Floats, alpha: float) -> float:
    """The true mean is above this bound with probability at most `alpha`. Without shares, the bound is 1."""
    count, total = len(shares), float(shares.sum())
    if is_binomial(shares):
        return binomial_upper_bound(total, count, alpha)
    bentkus = binomial_upper_bound(math.ceil(total - 1e-9), count, alpha / math.e)
    mean = total / count

    def excess(bound: float) -> float:
        """Hoeffding: the probability of so low a mean is at most exp(−n KL(mean ‖ bound))."""
        return count * (special.rel_entr(mean, bound) + special.rel_entr(1 - mean, 1 - bound)) + math.log(alpha)

    below_one = min(bentkus, 1 - 1e-12)
    return float(optimize.brentq(excess, mean, below_one)) if mean < below_one and excess(below_one) > 0 else bentkus


def lower_bound(shares: Floats, alpha: float) -> float:
    return 1 - upper_bound(1 - shares, alpha)


def net_lower_bound(shares: Floats, alpha: float) -> float:
    """A lower bound on the magnitude of the mean of signed shares, each between −1 and 1."""
    shares = shares if shares.sum() >= 0 else -shares
    if is_binomial(abs(shares)):
        # mean = P(change) × (2 P(up | change) − 1), and each factor gets half of the error rate.
        one_way = lower_bound(shares[shares != 0].clip(0), alpha / 2)
        return lower_bound(abs(shares), alpha / 2) * max(2 * one_way - 1, 0.0)
    return max(lower_bound(shares.clip(0), alpha / 2) - upper_bound((-shares).clip(0), alpha / 2), 0.0)


def sign_test(shares: Floats) -> float:
    """The exact two-sided p-value for signed shares being positive as often as negative."""
    up, down = int((shares > 0).sum()), int((shares < 0).sum())
    return min(2 * float(special.bdtr(min(up, down), up + down, 0.5)), 1.0) if up + down else 1.0
