"""Similarity measures between two representations of the same examples.

Centred kernel alignment (CKA; Kornblith et al. 2019) is HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)). `cka` computes it
exactly, in bounded memory. The measures in `METHODS` are for comparing many layers, and preprocess each layer only
once. For CKA, each comparison is then a single inner product.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, check_at_least, listing
from claimcard.core.stats import stream
from claimcard.evidence.targets import as_matrix, normalise_states, subsample_with_note
from claimcard.research.geometry.arrangement import NEIGHBOURS, nearest_neighbours
from claimcard.research.geometry.results import Measures, measures_with_baseline

MAX_RBF_ROWS = 50_000
MEDIAN_ROWS = 4000
BATCH_CELLS = 2**22
NO_STRUCTURE = "The examples are all equal, or all equally far apart, so CKA is undefined. Check the activations."
MAX_ROWS = 4000
DOT_BLOCK_SIZE = 2**14
SVCCA_VARIANCE = 0.99
ALL_VARIANCE = 2.0  # Above 1, so that rounding cannot drop a component.
SIMILARITY_TRANSFORMS = "rotations, reflections, shifts and overall scale"


def cka(
    x: Any, y: Any, kernel: str = "linear", *, unbiased: bool = True, width: float = 1.0, batch_size: int | None = None
) -> float:
    """Compute the CKA of two sets of activations: at most 1, and invariant to rotation, shift and overall scale.

    Args:
        x: `[n, ...]`, with any further axes flattened. A memory-mapped array is read in batches.
        y: Activations of the same examples, of any width.
        kernel: `linear` or `rbf`.
        unbiased: Whether to use the unbiased estimator, which averages 0 for unrelated data and can be negative.
        width: The RBF kernel's width, as a multiple of the median distance.
        batch_size: The number of rows processed at once. It affects memory use but not the result.

    Returns:
        The alignment.

    Raises:
        InputError: If the numbers of rows differ or are below 4, or the activations do not vary.

    Examples:
        >>> round(cc.cka(inputs, 2 * inputs + 1), 6)
        1.0
    """
    x = _flatten_rows(x, "x")
    y = _flatten_rows(y, "y")
    _check_row_counts(len(x), len(y))
    if kernel not in ("linear", "rbf") or not 0 < width < np.inf:
        raise InputError(f"The kernel is {kernel!r}, of width {width}. Use 'linear' or 'rbf', and a positive width.")
    check_at_least(1, batch_size=1 if batch_size is None else batch_size)

    widest = max(x.shape[1], y.shape[1])
    if kernel == "linear" and len(x) > widest:
        hsic, uncorrected = _hsic_from_features(x, y, batch_size or max(BATCH_CELLS // widest, 1), unbiased)
    elif len(x) > MAX_RBF_ROWS:
        raise InputError(f"This CKA accepts at most {MAX_RBF_ROWS:,} examples, but got {len(x):,}. Pass a sample.")
    else:
        rbf_width = width if kernel == "rbf" else None
        size = batch_size or max(BATCH_CELLS // len(x), 1)
        hsic, uncorrected = _hsic_from_kernels(
            normalise_states(x, "x"), normalise_states(y, "y"), rbf_width, size, unbiased
        )
    # hsic is [[xx, xy], [xy, yy]]. If centring cancels xx or yy, only rounding error remains.
    if (hsic.diagonal() <= 1e-12 * uncorrected).any():
        raise InputError(NO_STRUCTURE)
    return float(hsic[0, 1] / np.sqrt(hsic.diagonal()).prod())


def kernel_vector(states: Floats, kernel: str) -> Any:
    """Return the kernel's upper triangle, centred and normalised so that inner products equal unbiased CKA."""
    if kernel == "rbf":
        matrix = _kernel(states, states, _rbf_scale(states, 1.0))
    else:
        single = states.astype(np.float32)
        matrix = _kernel(single, single, None)
    # U-centring: double centring that excludes the diagonal.
    n = len(matrix)
    np.fill_diagonal(matrix, 0)
    sums = matrix.sum(1, dtype=np.float64)
    offsets = (sums / (n - 2) - sums.sum() / (2 * (n - 1) * (n - 2))).astype(matrix.dtype)
    matrix -= offsets
    matrix -= offsets[:, None]
    return unit_vector(squareform(matrix, checks=False), 1e-6 * np.sqrt(n))


def unit_vector(vector: Any, min_norm: float) -> Any:
    """Normalise a vector, in float32 to halve the memory. A norm of `min_norm` or less is treated as zero."""
    length = float(np.sqrt(np.square(vector).sum(dtype=np.float64)))
    if length <= min_norm:
        raise InputError(NO_STRUCTURE)
    return (vector / length).astype(np.float32, copy=False)


def _kernel(batch_rows: Any, states: Any, rbf_scale: float | None) -> Any:
    """Return the RBF kernel between `batch_rows` and `states`, or the linear kernel if `rbf_scale` is None."""
    if rbf_scale is None:
        return batch_rows @ states.T
    return np.exp(-squared_distances(batch_rows, states) / rbf_scale)


def _check_row_counts(first: int, second: int) -> None:
    if first != second or first < 4:
        raise InputError(
            f"The activations have {first} and {second} rows. Both must cover the same examples, at least 4."
        )


def _rbf_scale(states: Floats, width: float) -> float:
    """Return 2 width² times the median squared distance, including the zeros on the diagonal."""
    sample = states[subsample_with_note(len(states), MEDIAN_ROWS, 0)[0]]
    if (median := np.median(squared_distances(sample, sample))) < 1e-12:
        raise InputError(
            "Most of the examples are duplicates, so an RBF kernel has no width. Remove them, or use linear CKA."
        )
    return float(2 * width**2 * median)


def squared_distances(batch_rows: Floats, states: Floats) -> Floats:
    return np.maximum((batch_rows**2).sum(1)[:, None] + (states**2).sum(1) - 2 * (batch_rows @ states.T), 0)


def _flatten_rows(states: Any, name: str) -> Any:
    """Reshape to `[n, d]`, without copying an array or a tensor."""
    states = states if hasattr(states, "reshape") else as_matrix(states, name)
    if states.ndim < 2 or 0 in states.shape:
        raise InputError(f"{name} has shape {list(states.shape)}. It must be [n, d], with a row for each example.")
    return states.reshape(len(states), -1)


def _batches(states: Any, name: str, size: int) -> Iterator[Floats]:
    # Subtracting the first row keeps a large offset out of the sums, and makes a constant column exactly 0.
    first = as_matrix(states[:1], name)
    for start in range(0, len(states), size):
        where = f"{name} from row {start} on" if start else name
        yield as_matrix(states[start : start + size], where) - first


def _hsic_from_features(x: Any, y: Any, size: int, unbiased: bool) -> tuple[Floats, Floats]:
    """Compute the linear HSICs from d × d products, which avoids the n × n kernel matrices."""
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
    # For centred activations, HSIC(x, y) = |xᵀy|², up to a factor that cancels.
    cross = (xy**2).sum()
    hsic = np.array([[(xx**2).sum(), cross], [cross, (yy**2).sum()]])

    # The unbiased estimate excludes the kernels' diagonals, which are the rows' squared norms.
    diagonals = np.hstack(squared_lengths)  # [2, n]
    traces = diagonals.sum(1)
    correction = np.outer(traces, traces) / ((n - 1) * (n - 2)) - n / (n - 2) * (diagonals @ diagonals.T)
    return hsic + unbiased * correction, hsic.diagonal()


def _hsic_from_kernels(
    x: Floats, y: Floats, rbf_width: float | None, size: int, unbiased: bool
) -> tuple[Floats, Floats]:
    """Compute the HSICs from the kernel matrices K and L, a band of rows at a time."""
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


class Method(NamedTuple):
    """A similarity measure. `table` compares lists of prepared layers, and `shuffle` permutes a layer's examples."""

    question: str
    ignores: str
    prepare: Callable[[Floats], Any]
    table: Callable[[Sequence[Any], Sequence[Any]], Floats]
    shuffle: Callable[[Any, Indices], Any]


def _ranked_distances(states: Floats) -> Any:
    """Return normalised distance ranks, whose inner product is Spearman's correlation. Rounding preserves ties."""
    ranks = rankdata(squareform(squared_distances(states, states), checks=False).round(12))
    return unit_vector(ranks - ranks.mean(), 0)


def _inner_products(first: Sequence[Any], second: Sequence[Any]) -> Floats:
    """Compute all pairwise inner products, in blocks to limit float32 rounding error."""
    parts = []
    for start in range(0, len(first[0]), DOT_BLOCK_SIZE):
        first_block = np.array([vector[start : start + DOT_BLOCK_SIZE] for vector in first])
        second_block = np.array([vector[start : start + DOT_BLOCK_SIZE] for vector in second])
        parts.append(first_block @ second_block.T)
    return np.sum(parts, axis=0, dtype=np.float64)


def _shuffled_triangle(vector: Any, order: Indices) -> Any:
    return squareform(squareform(vector)[order][:, order], checks=False)


class Components(NamedTuple):
    """Activations factorised as `basis @ loadings`: `[n, k]` with orthonormal columns, times `[k, d]`."""

    basis: Floats
    loadings: Floats

    def reordered(self, order: Indices) -> "Components":
        return Components(self.basis[order], self.loadings)


def _components(states: Floats, variance: float, limit_rank: bool) -> Components:
    """Return the leading components that explain the given fraction of the variance."""
    u, s, vt = np.linalg.svd(states, full_matrices=False)
    variance_before = np.cumsum(s**2) - s**2
    is_needed = variance_before < variance * (s**2).sum()
    count = int((is_needed & (s > 1e-6 * s[0])).sum())
    if limit_rank:
        count = min(count, _max_components(len(states)))
    return Components(u[:, :count], s[:count, None] * vt[:count])


def _max_components(examples: int) -> int:
    """Return the rank limit for CCA: subspaces of more than half of the sample space's dimension always intersect."""
    return (examples - 1) // 2


def _svcca(x: Components, y: Components) -> float:
    # The canonical correlations are the singular values of the product of two orthonormal bases.
    return np.linalg.svd(x.basis.T @ y.basis, compute_uv=False).mean()


def _pwcca(x: Components, y: Components) -> float:
    variates, correlations, _ = np.linalg.svd(x.basis.T @ y.basis, full_matrices=False)
    weights = abs(variates.T @ x.loadings).sum(1)  # How much of x's own columns each variate accounts for.
    return weights @ correlations / weights.sum()


def _procrustes(x: Components, y: Components) -> float:
    first = x.basis * np.linalg.norm(x.loadings, axis=1)
    second = y.basis * np.linalg.norm(y.loadings, axis=1)
    return np.linalg.norm(first.T @ second, "nuc") / len(first)


def _overlap(x: Indices, y: Indices) -> float:
    """Return the fraction of shared neighbours, given two `[n, neighbours]` index arrays."""
    return (x[:, :, None] == y[:, None]).any(2).mean()


def _pairwise(compare: Callable[[Any, Any], float]) -> Callable[[Sequence[Any], Sequence[Any]], Floats]:
    def table(first: Sequence[Any], second: Sequence[Any]) -> Floats:
        values = [compare(x, y) for x, y in product(first, second)]
        return np.reshape(values, (len(first), len(second)))

    return table


def _spectral(
    question: str, ignores: str, compare: Callable[[Any, Any], float], variance: float, limit_rank: bool
) -> Method:
    prepare = partial(_components, variance=variance, limit_rank=limit_rank)
    return Method(question, ignores, prepare, _pairwise(compare), Components.reordered)


METHODS = {
    "cka": Method(
        "Do the highest-variance directions arrange the examples similarly?",
        SIMILARITY_TRANSFORMS,
        partial(kernel_vector, kernel="linear"),
        _inner_products,
        _shuffled_triangle,
    ),
    "rbf_cka": Method(
        "Are the same examples near one another?",
        SIMILARITY_TRANSFORMS,
        partial(kernel_vector, kernel="rbf"),
        _inner_products,
        _shuffled_triangle,
    ),
    "svcca": _spectral(
        "Do the directions that explain 99% of the variance span the same space?",
        SIMILARITY_TRANSFORMS,
        _svcca,
        SVCCA_VARIANCE,
        True,
    ),
    "pwcca": _spectral(
        "How much of the first can be recovered by a linear map of the second?",
        "shifts and overall scale, the order of the first's columns, and any invertible linear map of the second",
        _pwcca,
        ALL_VARIANCE,
        True,
    ),
    "procrustes": _spectral(
        "How well can a rotation align them? The squared distance is 2 − 2 × this value.",
        SIMILARITY_TRANSFORMS,
        _procrustes,
        ALL_VARIANCE,
        False,
    ),
    "rsa": Method(
        "Do pairwise distances have the same rank order?",
        SIMILARITY_TRANSFORMS,
        _ranked_distances,
        _inner_products,
        _shuffled_triangle,
    ),
    "overlap": Method(
        f"How many of an example's {NEIGHBOURS} nearest neighbours are the same?",
        SIMILARITY_TRANSFORMS,
        nearest_neighbours,
        _pairwise(_overlap),
        lambda neighbours, order: np.argsort(order)[neighbours[order]],
    ),
}


class LayerComparison(NamedTuple):
    """A `[first, second]` matrix of similarities, and one such matrix for each permutation of the examples."""

    method: Method
    values: Floats
    chances: list[Floats]
    rows: int
    notes: list[str]


def compare_layers(
    first: Mapping[str, Any], second: Mapping[str, Any], measure: str, permutations: int, rows: int, seed: int
) -> LayerComparison:
    if measure not in METHODS:
        raise InputError(f"Unknown measure {measure!r}. Use one of {listing(METHODS)}.")
    check_at_least(0, permutations=permutations, seed=seed)
    check_at_least(4, rows=rows)
    method = METHODS[measure]
    counts = [len(states) for states in (*first.values(), *second.values())]
    _check_row_counts(min(counts), max(counts))
    sample, notes = subsample_with_note(counts[0], rows, seed)

    def prepare(name: str, states: Any) -> Any:
        if len(sample) < len(states):
            states = states[sample]
        return method.prepare(normalise_states(states, name))

    first_layers = [prepare(name, states) for name, states in first.items()]
    second_layers = [prepare(name, states) for name, states in second.items()]
    max_components = _max_components(len(sample))
    if measure.endswith("cca") and any(
        layer.basis.shape[1] == max_components for layer in first_layers + second_layers
    ):
        notes.append(
            f"Only the leading {max_components} components were used: with {len(sample)} examples, more would "
            "match trivially."
        )

    rng = stream(seed, "permutations")
    chances = []
    for _ in range(permutations):
        order = rng.permutation(len(sample))
        chances.append(method.table(first_layers, [method.shuffle(layer, order) for layer in second_layers]))
    return LayerComparison(method, method.table(first_layers, second_layers), chances, len(sample), notes)


def similarity(
    x: Any, y: Any, measure: str = "cka", *, permutations: int = 19, rows: int = MAX_ROWS, seed: int = 0
) -> Measures:
    """Compute one similarity measure between two sets of activations, with a permutation baseline.

    Args:
        x: Activations, `[n, d]`.
        y: Activations of the same examples, of any width.
        measure: `cka`, `rbf_cka`, `svcca`, `pwcca`, `procrustes`, `rsa` or `overlap`.
        permutations: The number of shuffles used to estimate the chance level.
        rows: The maximum number of examples. Larger inputs are sampled at random, and the result notes this.
        seed: Random seed for the sample and the shuffles.

    Returns:
        One value, named after the measure.

    Raises:
        InputError: If the measure is unknown, the numbers of rows differ, or the activations do not vary.

    Examples:
        >>> round(cc.similarity(inputs, -inputs, "procrustes").value, 6)
        1.0
    """
    comparison = compare_layers({"x": as_matrix(x, "x")}, {"y": as_matrix(y, "y")}, measure, permutations, rows, seed)
    value = comparison.values.item()
    chances = [chance.item() for chance in comparison.chances]
    at_least_as_high = sum(chance >= value for chance in chances)
    return measures_with_baseline(
        f"Similarity of {comparison.rows:,} examples",
        f"the mean of {permutations} permutations of the examples, of which {at_least_as_high} score at least as high",
        {measure: comparison.method.question},
        {measure: value},
        [{measure: chance} for chance in chances],
        [f"The measure is invariant to {comparison.method.ignores}.", *comparison.notes],
    )
