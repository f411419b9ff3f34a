"""The arrangement of activations: nearest neighbours, class separation, principal angles and intrinsic dimension."""

from typing import Any

import numpy as np
from scipy.linalg import orth, subspace_angles
from sklearn.metrics import pairwise_distances, pairwise_distances_chunked

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import codes, means_by, stream
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import as_matrix, normalise_states, prepare_probe_inputs, subsample_with_note
from claimcard.research.geometry.results import Measures, measures_with_baseline

NEIGHBOURS = 10
MAX_RELATION_ROWS = 4000
SHUFFLES = 5
RELATION_QUESTIONS = {
    "separability": "Can a linear readout separate the classes on held-out examples? (AUC)",
    "purity": f"What fraction of an example's {NEIGHBOURS} nearest neighbours have the same class?",
    "euclidean_within": "How far apart are examples of the same class?",
    "euclidean_between": "How far apart are examples of different classes?",
    "cosine_within": "What is the mean cosine distance (1 − cosine, uncentred) within a class?",
    "cosine_between": "What is the mean cosine distance between classes?",
}
TWONN_FRACTION = 0.9
MLE_NEIGHBOURS = 20
MIN_DIMENSION_ROWS = 10
MAX_DIMENSION_ROWS = 100_000


def nearest_neighbours(states: Floats, count: int = NEIGHBOURS, group: Indices | None = None) -> Indices:
    """Return the indices of each row's nearest neighbours, `[n, count]`, unordered.

    The row itself and the other rows of its group are excluded, so there may be fewer than `count` columns.
    """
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
    """Return the fraction of neighbours that have a row's own class, with classes weighted equally."""
    fractions = (classes[neighbours] == classes[:, None]).mean(1, keepdims=True)  # [n, 1]
    class_codes = codes(classes)
    return float(means_by(class_codes, fractions, class_codes.max() + 1).mean())


def relations(x: Any, labels: Any, group: Any = None, *, seed: int = 0) -> Measures:
    """Measure linear separability, neighbourhood purity and class distances, with shuffled-label baselines.

    Args:
        x: Activations, `[n, d]`.
        labels: Each row's class.
        group: Pair ids or templates, so that related rows are neither neighbours nor split between folds.
        seed: Random seed for the folds, the shuffles, and a sample of 4,000 rows if there are more.

    Returns:
        `separability`, `purity`, and `euclidean_` and `cosine_` distances `within` and `between` classes.

    Raises:
        InputError: If the activations are all equal, or the labels have one value or never repeat.

    Examples:
        >>> cc.relations(inputs, scanner)["separability"].value
        1.0
    """
    states, targets = prepare_probe_inputs(x, labels, None, group, False)
    rows, notes = subsample_with_note(len(states), MAX_RELATION_ROWS, seed)
    states = states[rows]
    targets = targets.take(rows)
    classes = targets.categories
    if len(set(classes)) in (1, len(classes)):
        raise InputError("The labels must have at least two values, and some must repeat. Merge rare labels.")
    neighbours = nearest_neighbours(normalise_states(states, "x"), group=targets.group)
    decoding = probe(states, targets, seed)
    distances = {"euclidean": pairwise_distances(states - states.mean(0))}
    if states.any(1).all():
        distances["cosine"] = pairwise_distances(states, metric="cosine")
    else:
        notes.append("Some activations are zero vectors, so cosine distances are undefined.")

    def statistics(assigned: Indices, auc: float) -> dict[str, float]:
        same_class = assigned[:, None] == assigned  # [n, n]
        pairs_within = same_class.sum() - len(assigned)  # Exclude the diagonal.
        values = {"separability": auc, "purity": purity(neighbours, assigned)}
        for name, matrix in distances.items():
            values[f"{name}_within"] = matrix[same_class].sum() / pairs_within
            values[f"{name}_between"] = matrix[~same_class].mean()
        return values

    rng = stream(seed, "relations")
    shuffled = [statistics(rng.permutation(classes), decoding.shuffled_auc) for _ in range(SHUFFLES)]
    real = statistics(classes, decoding.auc)
    title = f"Relations of {len(rows):,} examples"
    return measures_with_baseline(
        title, "the value with the labels shuffled", RELATION_QUESTIONS, real, shuffled, notes
    )


def principal_angles(a: Any, b: Any, *, seed: int = 0) -> Measures:
    """Compute the principal angles between two subspaces, with a baseline from random subspaces of the same rank.

    Args:
        a: A `Subspace`, a `[d, k]` basis or a direction.
        b: A second subspace of the same space.
        seed: Random seed for the random subspaces.

    Returns:
        `angle_1`, `angle_2`, ...: in degrees, in ascending order.

    Raises:
        InputError: If either subspace is zero, or they lie in spaces of different dimensions.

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
        return {f"angle_{position}": angle for position, angle in enumerate(ascending, start=1)}

    rng = stream(seed, "angles")
    values = angles(second)
    chances = [angles(rng.normal(size=second.shape)) for _ in range(19)]
    questions = dict.fromkeys(values, "What is the smallest remaining angle? 0° means a shared direction.")
    return measures_with_baseline("Principal angles", "the mean for 19 random subspaces", questions, values, chances)


def _basis(value: Any, name: str) -> Floats:
    matrix = to_floats(getattr(value, "write", value))
    if matrix.ndim == 1:
        matrix = matrix[:, None]
    basis = orth(as_matrix(matrix, name), 1e-6)
    if not basis.size:
        raise InputError(f"{name} is zero, so it spans no subspace. Pass a direction or a basis.")
    return basis


def intrinsic_dimension(x: Any, method: str = "twonn") -> float:
    """Estimate the intrinsic dimension of activations. Full-rank noise scores about d, or less if n is small.

    Args:
        x: Activations, `[n, d]`.
        method: `twonn` (Facco et al. 2017) and `mle` (Levina and Bickel 2004, with 20 neighbours) estimate the
            dimension of a curved manifold, and count duplicate rows once. `participation` is the participation ratio:
            the effective number of linear directions over which the variance is spread.

    Returns:
        The estimate, which need not be an integer.

    Raises:
        InputError: If there are fewer than 10 distinct rows or more than 100,000, or the rows lie on a grid. These
            limits do not apply to `participation`.

    Examples:
        >>> plane = np.random.default_rng(0).uniform(size=(1000, 2)) @ np.eye(2, 10)
        >>> round(cc.intrinsic_dimension(plane))
        2
    """
    states = normalise_states(x, "x")
    if method == "participation":
        # (Σλ)² / Σλ², from the smaller of the two Gram matrices: they have the same eigenvalues λ.
        gram = states.T @ states if len(states) > states.shape[1] else states @ states.T
        return float(np.trace(gram) ** 2 / (gram**2).sum())
    if method not in ("twonn", "mle"):
        raise InputError(f"Unknown method {method!r}. Use 'twonn', 'mle' or 'participation'.")
    if len(states) > MAX_DIMENSION_ROWS:
        raise InputError(
            f"{method} accepts at most {MAX_DIMENSION_ROWS:,} rows, but got {len(states):,}. Pass a sample."
        )
    neighbours = 2 if method == "twonn" else MLE_NEIGHBOURS
    log_distances = np.log(_neighbour_distances(_drop_duplicates(states), neighbours))  # [n, neighbours]
    log_ratios = log_distances[:, -1:] - log_distances[:, :-1]  # Furthest neighbour against each nearer one.
    if np.median(log_ratios.mean(1)) < 1e-6:
        raise InputError("Most points have neighbours at equal distances, as on a grid. Use method='participation'.")
    if method == "mle":
        return float(1 / log_ratios.mean())
    return _two_nearest_neighbours(log_ratios[:, 0])


def _two_nearest_neighbours(log_ratios: Floats) -> float:
    """Fit d as the slope in −log(1 − F(μ)) = d log μ, where F is the cumulative distribution of μ = r₂ / r₁."""
    fitted = np.sort(log_ratios)[: int(TWONN_FRACTION * len(log_ratios))]  # The largest ratios are the noisiest.
    cumulative = np.arange(1, len(fitted) + 1) / len(log_ratios)
    return float(-np.log1p(-cumulative) @ fitted / (fitted @ fitted))


def _drop_duplicates(states: Floats) -> Floats:
    """Drop duplicate rows, including those that differ by float32 rounding because they ran in different batches."""
    states = np.unique(states, axis=0)
    while len(states) >= MIN_DIMENSION_ROWS:
        other = nearest_neighbours(states, 1)[:, 0]
        is_close = np.linalg.norm(states - states[other], axis=1) < 1e-5
        copies = is_close & (other < np.arange(len(states)))  # Keep the earlier of two close rows.
        if not copies.any():
            return states
        states = states[~copies]
    raise InputError(
        f"Intrinsic dimension needs {MIN_DIMENSION_ROWS} distinct rows, but got {len(states)}. Add examples."
    )


def _neighbour_distances(states: Floats, count: int) -> Floats:
    """Return the distances to each row's nearest neighbours, in ascending order."""
    return np.sort(
        [np.linalg.norm(states - states[other], axis=1) for other in nearest_neighbours(states, count).T], axis=0
    ).T
