"""Centred kernel alignment (Kornblith et al. 2019): HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)).

`cka` compares two sets of states, exactly and in bounded memory. `kernel_vector` serves a map of many layers: it
prepares each once, so that every cell is one inner product.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.distance import squareform

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, at_least
from claimcard.geometry.targets import as_matrix, sampled, varying

MOST_RBF_ROWS = 50_000
MEDIAN_ROWS = 4000
BATCH_CELLS = 2**22
NO_STRUCTURE = "The examples are all equal, or all equally far apart, so CKA has nothing to compare. Check the states."


def cka(
    x: Any, y: Any, kernel: str = "linear", *, unbiased: bool = True, width: float = 1.0, batch_size: int | None = None
) -> float:
    """How alike two sets of states of the same examples are, up to rotation, shift and overall scale: 1 at most.

    Args:
        x: `[n, ...]`, with any further axes flattened. A memory-mapped array is read in batches.
        y: The same, of any width.
        kernel: `linear` or `rbf`.
        unbiased: The unbiased estimate is 0 on average for unrelated states, and may be a little below.
        width: The RBF kernel's width, as a multiple of the median distance.
        batch_size: How many rows to hold at once. It changes the memory needed, and not the result.

    Returns:
        The alignment.

    Raises:
        InputError: If the numbers of rows differ or are below 4, or the states do not vary.

    Examples:
        >>> round(cc.cka(inputs, 2 * inputs + 1), 6)
        1.0
    """
    x = _rows(x, "x")
    y = _rows(y, "y")
    same_examples(len(x), len(y))
    if kernel not in ("linear", "rbf") or not 0 < width < np.inf:
        raise InputError(f"The kernel is {kernel!r}, of width {width}. Use 'linear' or 'rbf', and a positive width.")
    at_least(1, batch_size=1 if batch_size is None else batch_size)

    widest = max(x.shape[1], y.shape[1])
    if kernel == "linear" and len(x) > widest:
        hsic, uncorrected = _in_feature_space(x, y, batch_size or max(BATCH_CELLS // widest, 1), unbiased)
    elif len(x) > MOST_RBF_ROWS:
        raise InputError(f"This CKA takes at most {MOST_RBF_ROWS:,} examples, and got {len(x):,}. Pass a sample.")
    else:
        rbf_width = width if kernel == "rbf" else None
        size = batch_size or max(BATCH_CELLS // len(x), 1)
        hsic, uncorrected = _from_kernels(varying(x, "x"), varying(y, "y"), rbf_width, size, unbiased)
    # hsic is [[xx, xy], [xy, yy]]. If centring leaves nothing of xx or yy, what remains is rounding.
    if (hsic.diagonal() <= 1e-12 * uncorrected).any():
        raise InputError(NO_STRUCTURE)
    return float(hsic[0, 1] / np.sqrt(hsic.diagonal()).prod())


def kernel_vector(states: Floats, kernel: str) -> Any:
    """A kernel matrix's upper triangle, centred and scaled so that the inner product of two is their unbiased CKA."""
    if kernel == "rbf":
        matrix = _kernel(states, states, _rbf_scale(states, 1.0))
    else:
        single = states.astype(np.float32)
        matrix = _kernel(single, single, None)
    # U-centring: as double centring, but without the diagonal.
    n = len(matrix)
    np.fill_diagonal(matrix, 0)
    sums = matrix.sum(1, dtype=np.float64)
    offsets = (sums / (n - 2) - sums.sum() / (2 * (n - 1) * (n - 2))).astype(matrix.dtype)
    matrix -= offsets
    matrix -= offsets[:, None]
    return unit_vector(squareform(matrix, checks=False), 1e-6 * np.sqrt(n))


def unit_vector(vector: Any, least: float) -> Any:
    """In float32, which halves the memory of a map. A length of `least` or less is only rounding."""
    length = float(np.sqrt(np.square(vector).sum(dtype=np.float64)))
    if length <= least:
        raise InputError(NO_STRUCTURE)
    return (vector / length).astype(np.float32, copy=False)


def _kernel(some: Any, states: Any, rbf_scale: float | None) -> Any:
    """`[some, states]`: the RBF kernel, or the linear one if there is no scale."""
    if rbf_scale is None:
        return some @ states.T
    return np.exp(-squared_distances(some, states) / rbf_scale)


def same_examples(first: int, second: int) -> None:
    if first != second or first < 4:
        raise InputError(
            f"The states have {first} and {second} rows. Give both a row for each of the same examples, 4 or more."
        )


def _rbf_scale(states: Floats, width: float) -> float:
    """2 width² times the median squared distance, with the zeros of the diagonal counted."""
    sample = states[sampled(len(states), MEDIAN_ROWS, 0)[0]]
    if (median := np.median(squared_distances(sample, sample))) < 1e-12:
        raise InputError(
            "Most of the examples are duplicates, so an RBF kernel has no width. Remove them, or use linear CKA."
        )
    return float(2 * width**2 * median)


def squared_distances(some: Floats, states: Floats) -> Floats:
    return np.maximum((some**2).sum(1)[:, None] + (states**2).sum(1) - 2 * (some @ states.T), 0)


def _rows(states: Any, name: str) -> Any:
    """`[n, d]`, with no copy of an array or a tensor."""
    states = states if hasattr(states, "reshape") else as_matrix(states, name)
    if states.ndim < 2 or 0 in states.shape:
        raise InputError(f"{name} is {list(states.shape)}. It must be [n, d], with a row for each example.")
    return states.reshape(len(states), -1)


def _batches(states: Any, name: str, size: int) -> Iterator[Floats]:
    # Measuring from the first row keeps a large offset out of the sums, and makes a constant column exactly 0.
    first = as_matrix(states[:1], name)
    for start in range(0, len(states), size):
        where = f"{name} from row {start} on" if start else name
        yield as_matrix(states[start : start + size], where) - first


def _in_feature_space(x: Any, y: Any, size: int, unbiased: bool) -> tuple[Floats, Floats]:
    """The linear HSICs from d × d products, so that memory does not grow with the examples."""
    n = len(x)
    x_mean = sum(batch.sum(0) for batch in _batches(x, "x", size)) / n
    y_mean = sum(batch.sum(0) for batch in _batches(y, "y", size)) / n
    xx: Any = 0.0
    xy: Any = 0.0
    yy: Any = 0.0
    squared_lengths = []
    for a, b in zip(_batches(x, "x", size), _batches(y, "y", size), strict=True):
        a -= x_mean
        b -= y_mean
        xx += a.T @ a
        xy += a.T @ b
        yy += b.T @ b
        squared_lengths.append([np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b)])
    # For centred states, HSIC(x, y) = |xᵀy|², up to a factor that cancels.
    cross = (xy**2).sum()
    hsic = np.array([[(xx**2).sum(), cross], [cross, (yy**2).sum()]])

    # The unbiased estimate leaves out the kernels' diagonals, which are the rows' squared lengths.
    diagonals = np.hstack(squared_lengths)  # [2, n]
    traces = diagonals.sum(1)
    correction = np.outer(traces, traces) / ((n - 1) * (n - 2)) - n / (n - 2) * (diagonals @ diagonals.T)
    return hsic + unbiased * correction, hsic.diagonal()


def _from_kernels(x: Floats, y: Floats, rbf_width: float | None, size: int, unbiased: bool) -> tuple[Floats, Floats]:
    """The HSICs from the kernel matrices K and L, a band of rows at a time."""
    n = len(x)
    x_scale = rbf_width and _rbf_scale(x, rbf_width)
    y_scale = rbf_width and _rbf_scale(y, rbf_width)
    products = np.zeros((2, 2))
    row_sums = np.zeros((2, n))
    for rows in np.array_split(np.arange(n), math.ceil(n / size)):
        bands = np.array([_kernel(x[rows], x, x_scale or None), _kernel(y[rows], y, y_scale or None)])  # [2, rows, n]
        if unbiased:
            bands[:, np.arange(len(rows)), rows] = 0
        products += bands.reshape(2, -1) @ bands.reshape(2, -1).T
        row_sums[:, rows] = bands.sum(2)

    # HSIC = tr(KL) + (1ᵀK1)(1ᵀL1) / (a b) − 2 (1ᵀKL1) / b, up to a factor that cancels.
    a, b = (n - 1, n - 2) if unbiased else (n, n)
    totals = row_sums.sum(1)
    hsic = products + np.outer(totals, totals) / (a * b) - 2 / b * (row_sums @ row_sums.T)
    return hsic, products.diagonal()
