"""Measures of how alike two representations of the same examples are. Each prepares a layer once, for many
comparisons."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, at_least, listing
from claimcard.core.stats import stream
from claimcard.geometry.cka import NO_STRUCTURE, rbf_scale, same_examples, squared_distances
from claimcard.geometry.neighbours import NEIGHBOURS, nearest
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import as_matrix, sampled, varying

MOST_ROWS = 4000
SVCCA_VARIANCE = 0.99
RIGID = "rotations, reflections, shifts and overall scale"


class Method(NamedTuple):
    """`table` compares lists of prepared layers, and `shuffle` gives a prepared layer with its examples reordered."""

    question: str
    ignores: str
    prepare: Callable[[Floats], Any]
    table: Callable[[Sequence[Any], Sequence[Any]], Floats]
    shuffle: Callable[[Any, Indices], Any]


def _triangle(kernel: Any) -> Any:
    """A kernel matrix, centred so that the inner product of two is their unbiased HSIC, as a unit vector."""
    n = len(kernel)
    np.fill_diagonal(kernel, 0)
    sums = kernel.sum(1, dtype=np.float64)
    offsets = (sums / (n - 2) - sums.sum() / (2 * (n - 1) * (n - 2))).astype(kernel.dtype)
    kernel -= offsets
    kernel -= offsets[:, None]
    return _unit(squareform(kernel, checks=False), 1e-6 * np.sqrt(n))


def _unit(vector: Any, least: float) -> Any:
    if (length := float(np.sqrt(np.square(vector).sum(dtype=np.float64)))) <= least:
        raise InputError(NO_STRUCTURE)
    return (vector / length).astype(np.float32, copy=False)


def _linear(states: Floats) -> Any:
    single = states.astype(np.float32)
    return _triangle(single @ single.T)


def _rbf(states: Floats) -> Any:
    return _triangle(np.exp(-squared_distances(states, states) / rbf_scale(states, 1.0)))


def _ranked_distances(states: Floats) -> Any:
    ranks = rankdata(squareform(squared_distances(states, states), checks=False).round(12))
    return _unit(ranks - ranks.mean(), 0)


def _inner_products(first: Sequence[Any], second: Sequence[Any]) -> Floats:
    """In blocks, so that float32 sums stay short."""
    blocks = (slice(start, start + 2**14) for start in range(0, len(first[0]), 2**14))
    parts = [np.array([row[block] for row in first]) @ np.array([row[block] for row in second]).T for block in blocks]
    return np.sum(parts, axis=0, dtype=np.float64)


def _shuffled_triangle(vector: Any, order: Indices) -> Any:
    return squareform(squareform(vector)[order][:, order], checks=False)


def _components(states: Floats, variance: float, halved: bool) -> tuple[Floats, Floats]:
    """Orthonormal components, and their loadings. Two spaces that fill over half of the examples' own must overlap."""
    u, s, vt = np.linalg.svd(states, full_matrices=False)
    kept = int(((np.cumsum(s**2) - s**2 < variance * (s**2).sum()) & (s > 1e-6 * s[0])).sum())
    kept = min(kept, (len(states) - 1) // 2) if halved else kept
    return u[:, :kept], s[:kept, None] * vt[:kept]


def _svcca(x: Any, y: Any) -> float:
    return np.linalg.svd(x[0].T @ y[0], compute_uv=False).mean()


def _pwcca(x: Any, y: Any) -> float:
    variates, correlations, _ = np.linalg.svd(x[0].T @ y[0], full_matrices=False)
    weights = abs(variates.T @ x[1]).sum(1)
    return weights @ correlations / weights.sum()


def _procrustes(x: Any, y: Any) -> float:
    first, second = (basis * np.linalg.norm(loadings, axis=1) for basis, loadings in (x, y))
    return np.linalg.norm(first.T @ second, "nuc") / len(first)


def _overlap(x: Indices, y: Indices) -> float:
    return (x[:, :, None] == y[:, None]).any(2).mean()


def _pairwise(compare: Callable[[Any, Any], float]) -> Callable[[Sequence[Any], Sequence[Any]], Floats]:
    return lambda first, second: np.array([[compare(x, y) for y in second] for x in first])


def _spectral(
    question: str, ignores: str, compare: Callable[[Any, Any], float], variance: float, halved: bool
) -> Method:
    prepare = partial(_components, variance=variance, halved=halved)
    return Method(question, ignores, prepare, _pairwise(compare), lambda layer, order: (layer[0][order], layer[1]))


METHODS = {
    "cka": Method(
        "Do the largest directions arrange the examples alike?", RIGID, _linear, _inner_products, _shuffled_triangle
    ),
    "rbf_cka": Method("Are the same examples near one another?", RIGID, _rbf, _inner_products, _shuffled_triangle),
    "svcca": _spectral(
        "Do the directions that hold 99% of the variance span the same space?", RIGID, _svcca, SVCCA_VARIANCE, True
    ),
    "pwcca": _spectral(
        "How much of the first can a linear map of the second give?",
        "shifts and overall scale, the order of the first's columns, and any invertible linear map of the second",
        _pwcca,
        2.0,
        True,
    ),
    "procrustes": _spectral(
        "How near can a rotation bring them? The squared distance is 2 − 2 × this.", RIGID, _procrustes, 2.0, False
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
    method, counts = METHODS[measure], [len(states) for side in (first, second) for states in side.values()]
    same_examples(min(counts), max(counts))
    kept, notes = sampled(counts[0], rows, seed)
    ours, theirs = (
        [method.prepare(varying(states[kept] if notes else states, name)) for name, states in side.items()]
        for side in (first, second)
    )
    if measure.endswith("cca") and (most := (len(kept) - 1) // 2) in [layer[0].shape[1] for layer in ours + theirs]:
        notes.append(
            f"Only the leading {most} components were kept: with more, {len(kept)} examples would force a match."
        )
    rng = stream(seed, "permutations")
    orders = (rng.permutation(len(kept)) for _ in range(permutations))
    chances = [method.table(ours, [method.shuffle(layer, order) for layer in theirs]) for order in orders]
    return Compared(method, method.table(ours, theirs), chances, len(kept), notes)


def similarity(
    x: Any, y: Any, measure: str = "cka", *, permutations: int = 19, rows: int = MOST_ROWS, seed: int = 0
) -> Measures:
    """One measure of two `[n, d]` sets of states, beside the same with the examples of one shuffled.

    Args:
        measure: `cka`, `rbf_cka`, `svcca`, `pwcca`, `procrustes`, `rsa` or `overlap`.
        rows: With more examples than this, a random sample is used, and the result says so.
    """
    found = compared({"x": as_matrix(x, "x")}, {"y": as_matrix(y, "y")}, measure, permutations, rows, seed)
    value, chances = found.values.item(), [chance.item() for chance in found.chances]
    return measures_beside_chance(
        f"Similarity of {found.rows:,} examples",
        f"the mean of {permutations} permutations of the examples, of which {sum(c >= value for c in chances)} reach "
        f"the value",
        {measure: found.method.question},
        {measure: value},
        [{measure: chance} for chance in chances],
        [f"It ignores {found.method.ignores}.", *found.notes],
    )
