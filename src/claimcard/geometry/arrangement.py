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

    Pass pair ids or templates as `group`, so that related rows are neither neighbours nor split between folds.
    """
    states, targets = prepared(x, labels, None, group, False)
    rows, notes = sampled(len(states), MOST_ROWS, seed)
    states, targets = states[rows], targets.take(rows)
    classes, rng = targets.categories, stream(seed, "relations")
    if len(set(classes)) in (1, len(classes)):
        raise InputError("The labels must have two values or more, and some must repeat. Merge rare ones.")
    neighbours, decoding = nearest(varying(states, "x"), group=targets.group), probe(states, targets, seed)
    distances = {"euclidean": pairwise_distances(states - states.mean(0))}
    if states.any(1).all():
        distances["cosine"] = pairwise_distances(states, metric="cosine")
    else:
        notes.append("Some states are zero and have no angle, so there are no cosine distances.")

    def measures(own: Indices, auc: float) -> dict[str, float]:
        same, found = own[:, None] == own, {"separability": auc, "purity": purity(neighbours, own)}
        for name, matrix in distances.items():
            found[f"{name}_within"] = matrix[same].sum() / (same.sum() - len(own))
            found[f"{name}_between"] = matrix[~same].mean()
        return found

    chances = [measures(rng.permutation(classes), decoding.shuffled_auc) for _ in range(SHUFFLES)]
    return measures_beside_chance(
        f"Relations of {len(rows):,} examples",
        "the same with the labels shuffled",
        QUESTIONS,
        measures(classes, decoding.auc),
        chances,
        notes,
    )


def principal_angles(a: Any, b: Any, *, seed: int = 0) -> Measures:
    """`angle_1`, `angle_2`, ...: the angles in degrees between two subspaces, from the smallest up.

    Each is a `Subspace`, a `[d, k]` basis or a direction. Chance is the angle between random subspaces of those ranks.
    """
    first, second, rng = _basis(a, "a"), _basis(b, "b"), stream(seed, "angles")
    if len(first) != len(second):
        raise InputError(
            f"The subspaces lie in {len(first)} and {len(second)} dimensions. Pass [d, k] bases of one space."
        )

    def angles(other: Floats) -> dict[str, float]:
        return {
            f"angle_{place}": angle for place, angle in enumerate(np.degrees(subspace_angles(first, other))[::-1], 1)
        }

    found, chances = angles(second), [angles(rng.normal(size=second.shape)) for _ in range(19)]
    questions = dict.fromkeys(found, "How far apart are the nearest directions that are left? 0° is shared.")
    return measures_beside_chance("Principal angles", "the mean for 19 random subspaces", questions, found, chances)


def _basis(value: Any, name: str) -> Floats:
    matrix = to_floats(getattr(value, "write", value))
    if not (basis := orth(as_matrix(matrix[:, None] if matrix.ndim == 1 else matrix, name), 1e-6)).size:
        raise InputError(f"{name} is zero, and spans nothing. Pass a direction or a basis.")
    return basis
