"""Intervals from resampling whole groups, for many statistics at once.

The resampling is the jackknife: leave out each group in turn. Every statistic here is a smooth function of means, so
all the resamples come from one subtraction. With Student's t it also keeps its coverage when groups are few.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from claimcard.core.arrays import Floats, Indices
from claimcard.core.record import Estimate

MOST_BLOCKS = 1000


def stream(seed: int, purpose: str) -> np.random.Generator:
    """The random numbers for one purpose, so that adding a draw elsewhere changes none of them."""
    return np.random.default_rng([seed, *purpose.encode()])


def codes(values: Indices) -> Indices:
    """Renumber values as 0, 1, 2, ... in their order."""
    return np.unique(values, return_inverse=True)[1]


def distinct_within(sets: Indices, values: Indices) -> Indices:
    """How many different values each set holds."""
    base = values.max() + 1
    combinations = np.unique(sets * base + values)  # One number for each (set, value) that occurs.
    return np.bincount(combinations // base)


def membership(index: Indices, size: int) -> sparse.csr_array:
    """`[size, rows]`: multiplying by it adds up the rows that share an index."""
    return sparse.csr_array((np.ones(len(index)), (index, np.arange(len(index)))), shape=(size, len(index)))


def means_by(index: Indices, values: Floats, size: int) -> Floats:
    """The mean of the rows of `values` at each index, or of all rows where an index has none."""
    counts = np.bincount(index, minlength=size)[:, None]
    return np.where(counts > 0, ratio(membership(index, size) @ values, counts), values.mean(0))


def within(strata: Indices, values: Floats) -> Floats:
    """Each row less the mean of its stratum."""
    means = means_by(strata, values, strata.max() + 1)[strata]
    return np.subtract(values, means, out=means)  # In place, since these may be all of a site's states.


def ratio(top: Floats, bottom: Floats | Indices) -> Floats:
    """`top / bottom`, and 0 where `bottom` is not positive."""
    return np.where(bottom > 0, top, 0.0) / np.where(bottom > 0, bottom, 1.0)


def split_groups(groups: Indices, parts: int, rng: np.random.Generator, strata: Indices | None = None) -> Indices:
    """Each row's part, with whole groups dealt at random so that every part gets its share of each stratum.

    A group belongs to the stratum that most of its rows have. With fewer groups than parts, the last parts are empty.
    """
    from sklearn.model_selection import StratifiedKFold  # Slow to import, and the command starts without it.

    group = codes(groups)
    count = int(group.max()) + 1
    parts = min(parts, count)
    part_of_group = np.zeros(count, dtype=np.intp)
    if parts > 1:
        stratum = _stratum_of_each_group(group, 0 * group if strata is None else codes(strata), parts)
        splitter = StratifiedKFold(parts, shuffle=True, random_state=int(rng.integers(2**32)))
        for part, (_, members) in enumerate(splitter.split(stratum, stratum)):
            part_of_group[members] = part
    return part_of_group[group]


def _stratum_of_each_group(group: Indices, strata: Indices, parts: int) -> Indices:
    rows_in_stratum = membership(group, group.max() + 1) @ membership(strata, strata.max() + 1).T
    stratum = np.ravel(rows_in_stratum.argmax(axis=1))
    # A stratum needs a group for each part. Smaller ones are pooled, and a pool that is too small joins the largest.
    sizes = np.bincount(stratum)
    is_rare = sizes[stratum] < parts
    stratum[is_rare] = len(sizes) if is_rare.sum() >= parts else sizes.argmax()
    return stratum


def shuffle_within(strata: Indices, rng: np.random.Generator) -> Indices:
    """A permutation that moves each row only within its stratum."""
    order = np.empty(len(strata), dtype=np.intp)
    order[np.argsort(strata, kind="stable")] = np.lexsort((rng.random(len(strata)), strata))
    return order


class Jackknife:
    """Means over some rows: first with every group, then with each group left out.

    Args:
        blocks: Every row's group, from `blocks_of`. Statistics of different rows then line up, resample by resample.
        rows: The rows to average over. They may repeat.
    """

    def __init__(self, blocks: Indices, rows: Indices | slice = slice(None)) -> None:
        self._member = membership(blocks[rows], int(blocks.max()) + 1)
        self.counts = self.sums(np.ones((self._member.shape[1], 1)))
        self.degrees = max(len(np.unique(blocks[rows])) - 1, 1)

    def sums(self, values: Floats) -> Floats:
        """`[1 + groups, k]` from `[rows, k]`."""
        each = self._member @ values
        total = each.sum(0, keepdims=True)
        return np.concatenate([total, total - each])

    def means(self, values: Floats) -> Floats:
        """Where leaving a group out leaves no row, the mean is 0, which widens the interval."""
        return ratio(self.sums(values), self.counts)


def blocks_of(groups: Indices) -> Indices:
    """What the jackknife leaves out: each group, or blocks of groups where there are very many."""
    return codes(groups) % MOST_BLOCKS


def jackknife_variance(resampled: Floats) -> Floats:
    """The variance of a statistic, from its values as `Jackknife` orders them."""
    return (len(resampled) - 2) * resampled[1:].var(0)


@dataclass(frozen=True)
class Estimates:
    """Arrays with the fields of `Estimate`."""

    value: Floats
    low: Floats
    high: Floats
    floor: Floats

    @property
    def ceiling(self) -> Floats:
        return np.maximum(abs(self.low), abs(self.high))

    def widened(self, by: Floats, is_signed: bool) -> "Estimates":
        """With an error that no sample would average away."""
        low = self.low - by if is_signed else np.maximum(self.low - by, 0)
        return Estimates(self.value, low, self.high + by, np.maximum(self.floor - by, 0))

    def at(self, index: int) -> Estimate:
        return Estimate(value=self.value[index], low=self.low[index], high=self.high[index], floor=self.floor[index])


@dataclass(frozen=True)
class Confidence:
    """Turns standard errors into bounds. Lower bounds that could show use are corrected for the number of tests.

    Where a sample may stop at any of several `looks`, every bound allows for that too, and so holds at all of them.
    """

    degrees: int
    tests: int = 1
    looks: int = 1

    def _quantiles(self) -> tuple[float, float]:
        alpha = 0.025 / self.looks
        return special.stdtrit(self.degrees, 1 - alpha), special.stdtrit(self.degrees, 1 - alpha / self.tests)

    def signed(self, value: Floats, error: Floats) -> Estimates:
        """Bounds on a mean."""
        plain, strict = self._quantiles()
        return Estimates(
            value, value - plain * error, value + plain * error, np.maximum(abs(value) - strict * error, 0)
        )

    def root(self, square: Floats, error: Floats, gross: Floats, root_error: Floats | float = 0.0) -> Estimates:
        """Bounds on the root of a mean square, which is `gross` before any noise is subtracted.

        A few rows can carry most of a mean square, and a sample that misses them understates both it and its error.
        So the bounds lean upward: the lower is symmetric in the root, and the upper in the logarithm.
        `root_error` is a further, independent error of the root itself.
        """
        plain, strict = self._quantiles()
        relative = ratio(error, gross)

        def lower(quantile: float) -> Floats:
            return square - gross * (1 - np.maximum(1 - quantile * relative / 2, 0) ** 2)

        upper = np.maximum(square, 0) + gross * np.expm1(np.minimum(plain * relative, 20))
        value, low, high, floor = (np.sqrt(np.maximum(x, 0)) for x in (square, lower(plain), upper, lower(strict)))
        low = np.maximum(value - np.hypot(value - low, plain * root_error), 0)
        floor = np.maximum(value - np.hypot(value - floor, strict * root_error), 0)
        return Estimates(value, low, value + np.hypot(high - value, plain * root_error), floor)
