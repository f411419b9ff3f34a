"""The four measures of neural collapse (Papyan, Han and Donoho 2020). Each tends to 0 as collapse sets in."""

from typing import Any

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import means_by, ratio, stream
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import as_matrix, classes_of

QUESTIONS = {
    "nc1": "How large is the spread within classes, beside that between them?",
    "nc2_norms": "How unequal are the lengths of the class means?",
    "nc2_angles": "How far are their angles from those of a regular simplex?",
    "nc3": "How far is the classifier from the class means?",
    "nc4": "How often does it disagree with the nearest class mean?",
}


def neural_collapse(x: Any, labels: Any, weights: Any = None, bias: Any = None, *, seed: int = 0) -> Measures:
    """`nc1`, `nc2_norms` and `nc2_angles` of states `[n, d]`, beside the same under shuffled labels.

    With the `weights`, `[classes, d]`, and `bias` of the classifier that reads them, also `nc3` and `nc4`. Its rows
    follow the sorted labels.
    """
    states = as_matrix(x, "x")
    classes, head = classes_of(labels, len(states)), None if weights is None else as_matrix(weights, "weights")
    count, offset = classes.max() + 1, to_floats(0 if bias is None else bias)
    if head is not None and (
        head.shape != (count, states.shape[1]) or offset.shape not in ((), (count,)) or not head.any()
    ):
        raise InputError(
            f"The classifier must be [{count}, {states.shape[1]}] and not zero, with a bias for each class."
        )
    real, shuffled = (
        _measures(states, own, head, offset) for own in (classes, stream(seed, "collapse").permutation(classes))
    )
    if not real:
        raise InputError(
            "The classes all have the same mean state, so there is no collapse to measure. Check the labels."
        )
    return measures_beside_chance(
        f"Collapse of {count} classes", "the same with the labels shuffled", QUESTIONS, real, [shuffled]
    )


def _measures(states: Floats, classes: Indices, head: Floats | None, bias: Floats) -> dict[str, float]:
    count = classes.max() + 1
    means = means_by(classes, states, count)
    centred = means - means.mean(0)
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    if not (kept := sizes > max(1e-6 * sizes[0], 1e-12 * abs(states).max())).any():
        return {}
    lengths = np.linalg.norm(centred, axis=1)
    cosines = ratio(centred @ centred.T, np.outer(lengths, lengths))[np.triu_indices(count, 1)]
    found = {
        "nc1": count * (((states - means[classes]) @ axes[kept].T / sizes[kept]) ** 2).sum(1).mean(),
        "nc2_norms": lengths.std(ddof=1) / lengths.mean(),
        "nc2_angles": abs(cosines + 1 / (count - 1)).mean(),
    }
    if head is not None:
        nearest = (lengths**2 - 2 * (states - means.mean(0)) @ centred.T).argmin(1)
        found["nc3"] = ((head / np.linalg.norm(head) - centred / np.linalg.norm(centred)) ** 2).sum()
        found["nc4"] = ((states @ head.T + bias).argmax(1) != nearest).mean()
    return found
