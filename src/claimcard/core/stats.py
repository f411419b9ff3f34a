"""Group-wise array operations, and jackknife confidence intervals for many statistics at once.

The jackknife leaves out each group in turn. Every statistic here is a smooth function of means, so all the resamples
come from one subtraction. Student's t keeps the coverage correct when there are few groups.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from claimcard.core.arrays import Flags, Floats, Indices, narrowed
from claimcard.core.record import Estimate

MAX_BLOCKS = 1000


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Return a separate random generator for each purpose, so that adding a draw elsewhere does not affect it."""
    return np.random.default_rng([seed, *purpose.encode()])


def _are_dense(values: Indices) -> bool:
    """Whether the values are integers in a range small enough to tabulate, which is faster than sorting them."""
    is_integer = values.dtype.kind == "i" and values.size > 0
    return bool(is_integer and values.min() >= 0 and values.max() < 16 * values.size + MAX_BLOCKS)


def _occurs(values: Indices) -> Flags:
    occurs = np.zeros(int(values.max()) + 1, dtype=bool)
    occurs[values] = True
    return occurs


def distinct(values: Indices) -> Indices:
    """Return the distinct integers in sorted order. `np.unique` hashes them, which is many times slower."""
    if _are_dense(values):
        return np.flatnonzero(_occurs(values))
    ordered = np.sort(values, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])] if len(ordered) else ordered


def codes(values: Indices) -> Indices:
    """Encode values as 0, 1, 2, ... in sorted order."""
    values = np.asarray(values)
    if _are_dense(values):
        return (_occurs(values).cumsum() - 1)[values]
    return np.unique(values, return_inverse=True)[1]


def first_rows(index: Indices) -> Indices:
    """Return the first row with each index. Every index up to the largest must occur."""
    first = np.full(int(index.max()) + 1, len(index))
    np.minimum.at(first, index, np.arange(len(index)))
    return first


def rows_by(index: Indices) -> dict[int, Indices]:
    """Return the rows with each index that occurs."""
    sizes = np.bincount(index)
    present = np.flatnonzero(sizes)
    order = np.argsort(narrowed(index), kind="stable")  # Small types are sorted in linear time.
    return dict(zip(present.tolist(), np.split(order, sizes[present].cumsum()), strict=False))


def largest(sizes: Floats, is_preferred: Flags, count: int, last: bool = False) -> Indices:
    """Return `count` rows: the preferred ones before the rest, each by descending size, with ties in row order.

    With `last`, later rows win ties, and the result is in ascending order.
    """
    if last:
        return len(sizes) - 1 - largest(sizes[::-1], is_preferred[::-1], count)[::-1]
    chosen = np.zeros(0, dtype=np.intp)
    for among in (is_preferred, ~is_preferred):
        rows = np.flatnonzero(among)
        if wanted := min(count - len(chosen), len(rows)):
            rows = rows[sizes[rows] >= np.partition(sizes[rows], -wanted)[-wanted]]
            chosen = np.append(chosen, rows[np.argsort(-sizes[rows], kind="stable")[:wanted]])
    return chosen


def distinct_within(sets: Indices, values: Indices) -> Indices:
    """Count the distinct values in each set."""
    base = np.intp(values.max()) + 1
    combinations = distinct(sets * base + values)  # One number for each (set, value) that occurs.
    return np.bincount(combinations // base)


def membership(index: Indices, size: int) -> sparse.csc_array:
    """Return a `[size, rows]` indicator matrix. Multiplying by it sums the rows that share an index."""
    if len(index) and not 0 <= index.min() <= index.max() < size:  # SciPy does not check this form.
        raise ValueError(f"An index is outside the range 0 to {size - 1}.")
    starts = np.arange(len(index) + 1, dtype=np.int32)
    return sparse.csc_array((np.ones(len(index)), index.astype(np.int32, copy=False), starts), (size, len(index)))


def means_by(index: Indices, values: Floats, size: int) -> Floats:
    """Return the mean row of `values` for each index. An index with no rows gets the overall mean."""
    counts = np.bincount(index, minlength=size)[:, None]
    return np.where(counts > 0, ratio(membership(index, size) @ values, counts), values.mean(0))


def within(strata: Indices, values: Floats) -> Floats:
    """Subtract from each row the mean of its stratum."""
    means = means_by(strata, values, strata.max() + 1)[strata]
    return np.subtract(values, means, out=means)  # In place, since these may be all of a site's activations.


def ratio(numerator: Floats, denominator: Floats | Indices) -> Floats:
    """Return `numerator / denominator`, or 0 where the denominator is not positive."""
    return np.where(denominator > 0, numerator, 0.0) / np.where(denominator > 0, denominator, 1.0)


def split_groups(groups: Indices, parts: int, rng: np.random.Generator, strata: Indices | None = None) -> Indices:
    """Return each row's part in a random stratified split that keeps groups together.

    A group belongs to the stratum of most of its rows. With fewer groups than parts, the last parts are empty.
    """
    from sklearn.model_selection import StratifiedKFold  # Imported late, so that the command starts quickly.

    group = codes(groups)
    count = int(group.max()) + 1
    parts = min(parts, count)
    part_of_group = np.zeros(count, dtype=np.intp)
    if parts > 1:
        stratum = 0 * part_of_group if strata is None else _stratum_of_each_group(group, codes(strata), parts)
        splitter = StratifiedKFold(parts, shuffle=True, random_state=int(rng.integers(2**32)))
        for part, (_, members) in enumerate(splitter.split(stratum, stratum)):
            part_of_group[members] = part
    return part_of_group[group]


def _stratum_of_each_group(group: Indices, strata: Indices, parts: int) -> Indices:
    rows_in_stratum = membership(group, group.max() + 1) @ membership(strata, strata.max() + 1).T
    stratum = np.ravel(rows_in_stratum.tocsr().sorted_indices().argmax(axis=1))
    # A stratum needs a group for each part. Smaller ones are pooled, and a pool that is too small joins the largest.
    sizes = np.bincount(stratum)
    is_rare = sizes[stratum] < parts
    stratum[is_rare] = len(sizes) if is_rare.sum() >= parts else sizes.argmax()
    return stratum


def shuffle_within(strata: Indices, rng: np.random.Generator) -> Indices:
    """Return a permutation that shuffles rows only within their stratum."""
    order = np.empty(len(strata), dtype=np.intp)
    order[np.argsort(strata, kind="stable")] = np.lexsort((rng.random(len(strata)), strata))
    return order


class Jackknife:
    """Sums and means over a set of rows: first with all groups, then with each group left out.

    Args:
        blocks: Every row's block, from `blocks_of`. Statistics of different row sets then share the same resamples.
        rows: The rows to average over. They may repeat.
    """

    def __init__(self, blocks: Indices, rows: Indices | slice = slice(None)) -> None:
        self._member = membership(blocks[rows], int(blocks.max()) + 1)
        sizes = np.bincount(blocks[rows], minlength=self._member.shape[0])
        self.counts = left_out(sizes[:, None].astype(float))
        self.degrees = max(int(np.count_nonzero(sizes)) - 1, 1)

    def sums(self, values: Floats) -> Floats:
        """Reduce `[rows, k]` values to `[1 + groups, k]` sums."""
        return left_out(self._member @ values)

    def means(self, values: Floats) -> Floats:
        """Return `[1 + groups, k]` means. A resample with no rows has a mean of 0, which widens the interval."""
        return ratio(self.sums(values), self.counts)


def left_out(group_sums: Floats) -> Floats:
    """Convert `[..., groups, k]` sums to their total, followed by the total without each group."""
    total = group_sums.sum(-2, keepdims=True)
    return np.concatenate([total, total - group_sums], axis=-2)


def blocks_of(groups: Indices) -> Indices:
    """Return each row's jackknife block: its group, or a set of groups if there are more than `MAX_BLOCKS`."""
    blocks = codes(groups)
    blocks %= MAX_BLOCKS
    return blocks


def jackknife_variance(resampled: Floats) -> Floats:
    """Estimate a statistic's variance from its resampled values, in the order that `Jackknife` returns them."""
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
        """Widen the bounds by a systematic error, which does not shrink with the sample size."""
        low = self.low - by if is_signed else np.maximum(self.low - by, 0)
        return Estimates(self.value, low, self.high + by, np.maximum(self.floor - by, 0))

    def at(self, index: int) -> Estimate:
        return Estimate(value=self.value[index], low=self.low[index], high=self.high[index], floor=self.floor[index])


@dataclass(frozen=True)
class Confidence:
    """Converts standard errors to 95% confidence bounds.

    The lower bound that can establish use (`floor`) has a Bonferroni correction for `tests`. `looks` is the number of
    interim analyses at which sampling may stop. Every bound is corrected for those, and so holds at all of them.
    """

    degrees: int
    tests: int = 1
    looks: int = 1

    def _quantiles(self) -> tuple[float, float]:
        alpha = 0.025 / self.looks
        return special.stdtrit(self.degrees, 1 - alpha), special.stdtrit(self.degrees, 1 - alpha / self.tests)

    def signed(self, value: Floats, error: Floats) -> Estimates:
        """Return the bounds on a mean."""
        t, t_corrected = self._quantiles()
        return Estimates(
            value,
            value - t * error,
            value + t * error,
            np.maximum(abs(value) - t_corrected * error, 0),
        )

    def root(self, square: Floats, error: Floats, gross: Floats, root_error: Floats | float = 0.0) -> Estimates:
        """Return the bounds on the root of the mean square `square`. `gross` is that before noise is subtracted.

        A few rows can dominate a mean square, and a sample that misses them understates both it and its error. The
        interval is therefore skewed upward: the lower bound is computed on the root scale, and the upper bound on the
        log scale. `root_error` is an additional, independent standard error of the root itself.
        """
        t, t_corrected = self._quantiles()
        relative = ratio(error, gross)

        def lower(quantile: float) -> Floats:
            return square - gross * (1 - np.maximum(1 - quantile * relative / 2, 0) ** 2)

        upper = np.maximum(square, 0) + gross * np.expm1(np.minimum(t * relative, 20))
        value, low, high, floor = (np.sqrt(np.maximum(x, 0)) for x in (square, lower(t), upper, lower(t_corrected)))
        low = np.maximum(value - np.hypot(value - low, t * root_error), 0)
        floor = np.maximum(value - np.hypot(value - floor, t_corrected * root_error), 0)
        return Estimates(value, low, value + np.hypot(high - value, t * root_error), floor)
