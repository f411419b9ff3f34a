"""How classes lie among one another, and how two subspaces do."""

from typing import Any

import numpy as np
from scipy.linalg import orth, subspace_angles
from sklearn.metrics import pairwise_distances, pairwise_distances_chunked

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import codes, means_by, stream
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import as_matrix, prepared, sampled, varying
from claimcard.research.geometry.results import Measures, measures_beside_chance

# MERGED: Nearest neighbours, and how far they share a class.


NEIGHBOURS = 10


def nearest(states: Floats, count: int = NEIGHBOURS, group: Indices | None = None) -> Indices:
    """`[n, count]`, in no order. Neither a row itself nor one of its group is its neighbour, so there may be fewer."""
    groups = np.arange(len(states)) if group is None else group
    largest_group = int(np.bincount(groups).max())
    count = min(count, len(states) - largest_group)
    if count < 1:
        raise InputError("All the examples are in one group, so none has a neighbour. Use finer groups, or none.")

    def closest(distances: Floats, start: int) -> Indices:
        distances[groups[start : start + len(distances), None] == groups] = np.inf
        return np.argpartition(distances, count - 1, axis=1)[:, :count].copy()

    return np.vstack(list(pairwise_distances_chunked(states, reduce_func=closest, working_memory=64)))


def purity(neighbours: Indices, classes: Indices) -> float:
    """The share of neighbours in a row's own class, with every class weighing the same."""
    shares = (classes[neighbours] == classes[:, None]).mean(1, keepdims=True)  # [n, 1]
    numbered = codes(classes)
    return float(means_by(numbered, shares, numbered.max() + 1).mean())


MOST_ROWS = 4000
SHUFFLES = 5
QUESTIONS = {
    "separability": "Can a linear readout tell the classes apart on held-out examples? An AUC.",
    "purity": f"What share of an example's {NEIGHBOURS} nearest neighbours is of its class?",
    "euclidean_within": "How far apart are examples of one class?",
    "euclidean_between": "How far apart are examples of different classes?",
    "cosine_within": "The same by angle about the origin, as 1 − cosine, within a class.",
    "cosine_between": "The same by angle, between classes.",
}


def relations(x: Any, labels: Any, group: Any = None, *, seed: int = 0) -> Measures:
    """Linear separability, neighbourhood purity, and Euclidean and cosine distances, beside shuffled labels.

    Args:
        x: States, `[n, d]`.
        labels: Each row's class.
        group: Pair ids or templates, so that related rows are neither neighbours nor split between folds.
        seed: Chooses the folds, the shuffles, and a sample of 4,000 rows if there are more.

    Returns:
        `separability`, `purity`, and `euclidean_` and `cosine_` distances `within` and `between` classes.

    Raises:
        InputError: If the states are all equal, or the labels have one value or never repeat.

    Examples:
        >>> cc.relations(inputs, scanner)["separability"].value
        1.0
    """
    states, targets = prepared(x, labels, None, group, False)
    rows, notes = sampled(len(states), MOST_ROWS, seed)
    states = states[rows]
    targets = targets.take(rows)
    classes = targets.categories
    if len(set(classes)) in (1, len(classes)):
        raise InputError("The labels must have two values or more, and some must repeat. Merge rare ones.")
    neighbours = nearest(varying(states, "x"), group=targets.group)
    decoding = probe(states, targets, seed)
    distances = {"euclidean": pairwise_distances(states - states.mean(0))}
    if states.any(1).all():
        distances["cosine"] = pairwise_distances(states, metric="cosine")
    else:
        notes.append("Some states are zero and have no angle, so there are no cosine distances.")

    def figures(assigned: Indices, auc: float) -> dict[str, float]:
        same_class = assigned[:, None] == assigned  # [n, n]
        pairs_within = same_class.sum() - len(assigned)  # A row and itself are no pair.
        found = {"separability": auc, "purity": purity(neighbours, assigned)}
        for name, matrix in distances.items():
            found[f"{name}_within"] = matrix[same_class].sum() / pairs_within
            found[f"{name}_between"] = matrix[~same_class].mean()
        return found

    rng = stream(seed, "relations")
    shuffled = [figures(rng.permutation(classes), decoding.shuffled_auc) for _ in range(SHUFFLES)]
    real = figures(classes, decoding.auc)
    title = f"Relations of {len(rows):,} examples"
    return measures_beside_chance(title, "the same with the labels shuffled", QUESTIONS, real, shuffled, notes)


def principal_angles(a: Any, b: Any, *, seed: int = 0) -> Measures:
    """The angles between two subspaces, beside those between random subspaces of the same ranks.

    Args:
        a: A `Subspace`, a `[d, k]` basis or a direction.
        b: Another, in the same space.
        seed: Chooses the random subspaces.

    Returns:
        `angle_1`, `angle_2`, ...: in degrees, from the smallest up.

    Raises:
        InputError: If one is zero, or they lie in spaces of different widths.

    Examples:
        >>> round(cc.principal_angles([1, 0, 0], [1, 1, 0]).value)
        45
    """
    first = _basis(a, "a")
    second = _basis(b, "b")
    if len(first) != len(second):
        raise InputError(
            f"The subspaces lie in {len(first)} and {len(second)} dimensions. Pass [d, k] bases of one space."
        )

    def angles(other: Floats) -> dict[str, float]:
        ascending = np.degrees(subspace_angles(first, other))[::-1]
        return {f"angle_{place}": angle for place, angle in enumerate(ascending, start=1)}

    rng = stream(seed, "angles")
    found = angles(second)
    chances = [angles(rng.normal(size=second.shape)) for _ in range(19)]
    questions = dict.fromkeys(found, "How far apart are the nearest directions that are left? 0° is shared.")
    return measures_beside_chance("Principal angles", "the mean for 19 random subspaces", questions, found, chances)


def _basis(value: Any, name: str) -> Floats:
    matrix = to_floats(getattr(value, "write", value))
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    basis = orth(as_matrix(matrix, name), 1e-6)
    if not basis.size:
        raise InputError(f"{name} is zero, and spans nothing. Pass a direction or a basis.")
    return basis


# MERGED: How many dimensions do states really vary in?


FITTED_SHARE = 0.9
MLE_NEIGHBOURS = 20
FEWEST_POINTS = 10
MOST_POINTS = 100_000


def intrinsic_dimension(x: Any, method: str = "twonn") -> float:
    """The dimension of states `[n, d]`. Noise that fills the space would give about d, or less where n is small.

    Args:
        x: The states.
        method: `twonn` (Facco et al. 2017) and `mle` (Levina and Bickel 2004, on 20 neighbours) follow a curved
            surface, and count duplicate rows once. `participation` is the number of flat directions that share the
            variance.

    Returns:
        The estimate, which need not be a whole number.

    Raises:
        InputError: If there are under 10 different rows or over 100,000, or they lie on a grid. `participation` has
            none of these limits.

    Examples:
        >>> plane = np.random.default_rng(0).uniform(size=(1000, 2)) @ np.eye(2, 10)
        >>> round(cc.intrinsic_dimension(plane))
        2
    """
    states = varying(x, "x")
    if method == "participation":
        # (Σλ)² / Σλ², from the smaller of the two Gram matrices: they have the same eigenvalues λ.
        gram = states.T @ states if len(states) > states.shape[1] else states @ states.T
        return float(np.trace(gram) ** 2 / (gram**2).sum())
    if method not in ("twonn", "mle"):
        raise InputError(f"Unknown method {method!r}. Use 'twonn', 'mle' or 'participation'.")
    if len(states) > MOST_POINTS:
        raise InputError(f"{method} takes at most {MOST_POINTS:,} rows, and got {len(states):,}. Pass a sample.")
    neighbours = 2 if method == "twonn" else MLE_NEIGHBOURS
    log_distances = np.log(_distances(_distinct(states), neighbours))  # [n, neighbours]
    log_ratios = log_distances[:, -1:] - log_distances[:, :-1]  # Of the furthest neighbour to each nearer one.
    if np.median(log_ratios.mean(1)) < 1e-6:
        raise InputError("Most points have neighbours at equal distances, as on a grid. Use method='participation'.")
    if method == "mle":
        return float(1 / log_ratios.mean())
    return _two_nearest_neighbours(log_ratios[:, 0])


def _two_nearest_neighbours(log_ratios: Floats) -> float:
    """In d dimensions, −log(1 − F(μ)) = d log μ, where F is the distribution of μ = r₂ / r₁. So d is a slope."""
    fitted = np.sort(log_ratios)[: int(FITTED_SHARE * len(log_ratios))]  # The largest ratios are the noisiest.
    cumulative = np.arange(1, len(fitted) + 1) / len(log_ratios)
    return float(-np.log1p(-cumulative) @ fitted / (fitted @ fitted))


def _distinct(states: Floats) -> Floats:
    """Copies of one input differ by float32 rounding if they ran in different batches, so those count once too."""
    states = np.unique(states, axis=0)
    while len(states) >= FEWEST_POINTS:
        other = nearest(states, 1)[:, 0]
        is_close = np.linalg.norm(states - states[other], axis=1) < 1e-5
        copies = is_close & (other < np.arange(len(states)))  # Of two close rows, the earlier stays.
        if not copies.any():
            return states
        states = states[~copies]
    raise InputError(f"A dimension needs {FEWEST_POINTS} different rows, and there are {len(states)}. Add examples.")


def _distances(states: Floats, count: int) -> Floats:
    """To each row's nearest neighbours, from the nearest up."""
    return np.sort([np.linalg.norm(states - states[other], axis=1) for other in nearest(states, count).T], axis=0).T
