"""Centred kernel alignment (Kornblith et al. 2019), exact for any batching."""

from collections.abc import Iterator
from typing import Any

import numpy as np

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
    """
    x, y = (_rows(states, name) for states, name in ((x, "x"), (y, "y")))
    same_examples(len(x), len(y))
    if kernel not in ("linear", "rbf") or not 0 < width < np.inf:
        raise InputError(f"The kernel is {kernel!r}, of width {width}. Use 'linear' or 'rbf', and a positive width.")
    at_least(1, batch_size=1 if batch_size is None else batch_size)
    if kernel == "linear" and len(x) > max(x.shape[1], y.shape[1]):
        terms = _in_feature_space(x, y, batch_size or max(BATCH_CELLS // max(x.shape[1], y.shape[1]), 1), unbiased)
    elif len(x) > MOST_RBF_ROWS:
        raise InputError(f"This CKA takes at most {MOST_RBF_ROWS:,} examples, and got {len(x):,}. Pass a sample.")
    else:
        both = varying(x, "x"), varying(y, "y")
        terms = _from_kernels(
            both, width if kernel == "rbf" else None, batch_size or max(BATCH_CELLS // len(x), 1), unbiased
        )
    hsic, sizes = terms
    if (hsic.diagonal() <= 1e-12 * sizes).any():
        raise InputError(NO_STRUCTURE)
    return float(hsic[0, 1] / np.sqrt(hsic.diagonal()).prod())


def same_examples(first: int, second: int) -> None:
    if first != second or first < 4:
        raise InputError(
            f"The states have {first} and {second} rows. Give both a row for each of the same examples, 4 or more."
        )


def rbf_scale(states: Floats, width: float) -> float:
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


def _in_feature_space(x: Any, y: Any, size: int, unbiased: bool) -> tuple[Floats, Floats]:
    """The three linear HSICs from d × d products, so that memory does not grow with the examples."""

    def batches(states: Any, name: str) -> Iterator[Floats]:
        # Measuring from the first row keeps a large offset out of the sums, and makes a constant column exactly 0.
        first = as_matrix(states[:1], name)
        return (
            as_matrix(states[at : at + size], f"{name} from row {at} on" if at else name) - first
            for at in range(0, n, size)
        )

    n, named = len(x), ((x, "x"), (y, "y"))
    means = [sum(part.sum(0) for part in batches(*each)) / n for each in named]
    products: list[Any] = [0.0, 0.0, 0.0]
    lengths = []
    for a, b in zip(*(batches(*each) for each in named), strict=True):
        a -= means[0]
        b -= means[1]
        products = [total + new for total, new in zip(products, (a.T @ a, a.T @ b, b.T @ b), strict=True)]
        lengths.append([np.einsum("ij,ij->i", part, part) for part in (a, b)])
    xx, xy, yy = ((product**2).sum() for product in products)
    hsic, squares = np.array([[xx, xy], [xy, yy]]), np.hstack(lengths)
    totals = np.outer(squares.sum(1), squares.sum(1))
    correction = totals / ((n - 1) * (n - 2)) - n / (n - 2) * (squares @ squares.T)
    return hsic + unbiased * correction, hsic.diagonal()


def _from_kernels(both: tuple[Floats, Floats], width: float | None, size: int, unbiased: bool) -> tuple[Floats, Floats]:
    """The three HSICs from the kernel matrices, a band of rows at a time."""
    n, scales = len(both[0]), [width and rbf_scale(states, width) for states in both]
    products, sums = np.zeros((2, 2)), np.zeros((2, n))
    for rows in np.array_split(np.arange(n), -(-n // size)):
        bands = np.array(
            [
                np.exp(-squared_distances(s[rows], s) / scale) if scale else s[rows] @ s.T
                for s, scale in zip(both, scales, strict=True)
            ]
        )
        bands[:, np.arange(len(rows)), rows] *= not unbiased
        products += bands.reshape(2, -1) @ bands.reshape(2, -1).T
        sums[:, rows] = bands.sum(2)
    first, second = (n - 1, n - 2) if unbiased else (n, n)
    totals = np.outer(sums.sum(1), sums.sum(1))
    return products + totals / (first * second) - 2 / second * (sums @ sums.T), products.diagonal()
