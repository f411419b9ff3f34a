"""Measures of how alike two representations of the same examples are. Each prepares a layer once, for many
comparisons."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, at_least, listing
from claimcard.core.stats import stream
from claimcard.evidence.targets import as_matrix, sampled, varying
from claimcard.research.geometry.arrangement import NEIGHBOURS, nearest
from claimcard.research.geometry.results import Measures, measures_beside_chance

# MERGED: Centred kernel alignment (Kornblith et al. 2019): HSIC(x, y) / √(HSIC(x, x) HSIC(y, y)).
# MERGED: `cka` compares two sets of states, exactly and in bounded memory. `kernel_vector` serves a map of many layers: it
# MERGED: prepares each once, so that every cell is one inner product.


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


MOST_ROWS = 4000
BLOCK = 2**14
SVCCA_VARIANCE = 0.99
ALL_VARIANCE = 2.0  # Above 1, so that rounding cuts no component off.
RIGID = "rotations, reflections, shifts and overall scale"


class Method(NamedTuple):
    """`table` compares lists of prepared layers, and `shuffle` gives a prepared layer with its examples reordered."""

    question: str
    ignores: str
    prepare: Callable[[Floats], Any]
    table: Callable[[Sequence[Any], Sequence[Any]], Floats]
    shuffle: Callable[[Any, Indices], Any]


def _ranked_distances(states: Floats) -> Any:
    """The inner product of two of these is Spearman's correlation. Rounding keeps equal distances tied."""
    ranks = rankdata(squareform(squared_distances(states, states), checks=False).round(12))
    return unit_vector(ranks - ranks.mean(), 0)


def _inner_products(first: Sequence[Any], second: Sequence[Any]) -> Floats:
    """In blocks, so that float32 sums stay short."""
    parts = []
    for start in range(0, len(first[0]), BLOCK):
        ours = np.array([vector[start : start + BLOCK] for vector in first])
        theirs = np.array([vector[start : start + BLOCK] for vector in second])
        parts.append(ours @ theirs.T)
    return np.sum(parts, axis=0, dtype=np.float64)


def _shuffled_triangle(vector: Any, order: Indices) -> Any:
    return squareform(squareform(vector)[order][:, order], checks=False)


class Components(NamedTuple):
    """States as `basis @ loadings`: `[n, k]` with orthonormal columns, times `[k, d]`."""

    basis: Floats
    loadings: Floats

    def reordered(self, order: Indices) -> "Components":
        return Components(self.basis[order], self.loadings)


def _components(states: Floats, variance: float, halved: bool) -> Components:
    """The leading components, up to a share of the variance."""
    u, s, vt = np.linalg.svd(states, full_matrices=False)
    variance_before = np.cumsum(s**2) - s**2
    is_needed = variance_before < variance * (s**2).sum()
    count = int((is_needed & (s > 1e-6 * s[0])).sum())
    if halved:
        count = min(count, _most_components(len(states)))
    return Components(u[:, :count], s[:count, None] * vt[:count])


def _most_components(examples: int) -> int:
    """Two spaces that each fill over half of the examples' own must overlap, whatever the states are."""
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
    """Each is `[n, neighbours]`."""
    return (x[:, :, None] == y[:, None]).any(2).mean()


def _pairwise(compare: Callable[[Any, Any], float]) -> Callable[[Sequence[Any], Sequence[Any]], Floats]:
    def table(first: Sequence[Any], second: Sequence[Any]) -> Floats:
        values = [compare(x, y) for x, y in product(first, second)]
        return np.reshape(values, (len(first), len(second)))

    return table


def _spectral(
    question: str, ignores: str, compare: Callable[[Any, Any], float], variance: float, halved: bool
) -> Method:
    prepare = partial(_components, variance=variance, halved=halved)
    return Method(question, ignores, prepare, _pairwise(compare), Components.reordered)


METHODS = {
    "cka": Method(
        "Do the largest directions arrange the examples alike?",
        RIGID,
        partial(kernel_vector, kernel="linear"),
        _inner_products,
        _shuffled_triangle,
    ),
    "rbf_cka": Method(
        "Are the same examples near one another?",
        RIGID,
        partial(kernel_vector, kernel="rbf"),
        _inner_products,
        _shuffled_triangle,
    ),
    "svcca": _spectral(
        "Do the directions that hold 99% of the variance span the same space?", RIGID, _svcca, SVCCA_VARIANCE, True
    ),
    "pwcca": _spectral(
        "How much of the first can a linear map of the second give?",
        "shifts and overall scale, the order of the first's columns, and any invertible linear map of the second",
        _pwcca,
        ALL_VARIANCE,
        True,
    ),
    "procrustes": _spectral(
        "How near can a rotation bring them? The squared distance is 2 − 2 × this.",
        RIGID,
        _procrustes,
        ALL_VARIANCE,
        False,
    ),
    "rsa": Method(
        "Do the distances between examples rank alike?", RIGID, _ranked_distances, _inner_products, _shuffled_triangle
    ),
    "overlap": Method(
        f"How many of an example's {NEIGHBOURS} nearest neighbours are the same?",
        RIGID,
        nearest,
        _pairwise(_overlap),
        lambda found, order: np.argsort(order)[found[order]],
    ),
}


class Compared(NamedTuple):
    """`[first, second]` values, and the same for each permutation of the examples."""

    method: Method
    values: Floats
    chances: list[Floats]
    rows: int
    notes: list[str]


def compared(
    first: Mapping[str, Any], second: Mapping[str, Any], measure: str, permutations: int, rows: int, seed: int
) -> Compared:
    if measure not in METHODS:
        raise InputError(f"Unknown measure {measure!r}. Use one of {listing(METHODS)}.")
    at_least(0, permutations=permutations, seed=seed)
    at_least(4, rows=rows)
    method = METHODS[measure]
    counts = [len(states) for states in (*first.values(), *second.values())]
    same_examples(min(counts), max(counts))
    kept, notes = sampled(counts[0], rows, seed)

    def prepare(name: str, states: Any) -> Any:
        if len(kept) < len(states):
            states = states[kept]
        return method.prepare(varying(states, name))

    ours = [prepare(name, states) for name, states in first.items()]
    theirs = [prepare(name, states) for name, states in second.items()]
    most = _most_components(len(kept))
    if measure.endswith("cca") and any(layer.basis.shape[1] == most for layer in ours + theirs):
        notes.append(
            f"Only the leading {most} components were kept: with more, {len(kept)} examples would force a match."
        )

    rng = stream(seed, "permutations")
    chances = []
    for _ in range(permutations):
        order = rng.permutation(len(kept))
        chances.append(method.table(ours, [method.shuffle(layer, order) for layer in theirs]))
    return Compared(method, method.table(ours, theirs), chances, len(kept), notes)


def similarity(
    x: Any, y: Any, measure: str = "cka", *, permutations: int = 19, rows: int = MOST_ROWS, seed: int = 0
) -> Measures:
    """One measure of two sets of states, beside the same with the examples of one shuffled.

    Args:
        x: States, `[n, d]`.
        y: States of the same examples, of any width.
        measure: `cka`, `rbf_cka`, `svcca`, `pwcca`, `procrustes`, `rsa` or `overlap`.
        permutations: How many shuffles measure chance.
        rows: With more examples than this, a random sample is used, and the result says so.
        seed: Chooses the sample and the shuffles.

    Returns:
        One figure, named after the measure.

    Raises:
        InputError: If the measure is unknown, the numbers of rows differ, or the states do not vary.

    Examples:
        >>> round(cc.similarity(inputs, -inputs, "procrustes").value, 6)
        1.0
    """
    found = compared({"x": as_matrix(x, "x")}, {"y": as_matrix(y, "y")}, measure, permutations, rows, seed)
    value = found.values.item()
    chances = [chance.item() for chance in found.chances]
    reaching = sum(chance >= value for chance in chances)
    return measures_beside_chance(
        f"Similarity of {found.rows:,} examples",
        f"the mean of {permutations} permutations of the examples, of which {reaching} reach the value",
        {measure: found.method.question},
        {measure: value},
        [{measure: chance} for chance in chances],
        [f"It ignores {found.method.ignores}.", *found.notes],
    )
