"""How classes lie among one another, and how two subspaces do."""

from typing import Any

import numpy as np
from scipy.linalg import orth, subspace_angles
from sklearn.metrics import pairwise_distances

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import stream
from claimcard.geometry.neighbours import NEIGHBOURS, nearest, purity
from claimcard.geometry.probes import probe
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import as_matrix, prepared, sampled, varying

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
