"""Measures of how alike two representations of the same examples are. Each prepares a layer once, for many
comparisons."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, at_least, listing
from claimcard.core.stats import stream
from claimcard.geometry.cka import kernel_vector, same_examples, squared_distances, unit_vector
from claimcard.geometry.neighbours import NEIGHBOURS, nearest
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import as_matrix, sampled, varying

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
