"""The four measures of neural collapse (Papyan, Han and Donoho 2020). Each tends to 0 as collapse sets in."""

from typing import Any

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import means_by, ratio, stream
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import as_matrix, classes_of

COLLAPSE_QUESTIONS = {
    "nc1": "How large is the spread within classes, beside that between them?",
    "nc2_norms": "How unequal are the lengths of the class means?",
    "nc2_angles": "How far are their angles from those of a regular simplex?",
    "nc3": "How far is the classifier from the class means?",
    "nc4": "How often does it disagree with the nearest class mean?",
}


def neural_collapse(x: Any, labels: Any, weights: Any = None, bias: Any = None, *, seed: int = 0) -> Measures:
    """How near the classes are to points at the corners of a regular simplex, beside shuffled labels.

    Args:
        x: States, `[n, d]`.
        labels: Each row's class.
        weights: `[classes, d]`, of the classifier that reads the states. Its rows follow the sorted labels.
        bias: That classifier's bias.
        seed: Chooses the shuffle.

    Returns:
        `nc1`, `nc2_norms` and `nc2_angles`, and with `weights` also `nc3` and `nc4`.

    Raises:
        InputError: If the classifier has another shape, or all classes have the same mean.

    Examples:
        >>> nc1 = cc.neural_collapse(inputs, scanner)["nc1"]
        >>> nc1.value < nc1.chance
        True
    """
    states = as_matrix(x, "x")
    classes = classes_of(labels, len(states))
    count = classes.max() + 1
    head = None if weights is None else as_matrix(weights, "weights")
    offset = to_floats(0 if bias is None else bias)
    if head is not None:
        fits = head.shape == (count, states.shape[1]) and offset.shape in ((), (count,))
        if not (fits and head.any()):
            raise InputError(
                f"The classifier must be [{count}, {states.shape[1]}] and not zero, with a bias for each class."
            )
    real = _measures(states, classes, head, offset)
    if not real:
        raise InputError(
            "The classes all have the same mean state, so there is no collapse to measure. Check the labels."
        )
    shuffled = _measures(states, stream(seed, "collapse").permutation(classes), head, offset)
    title = f"Collapse of {count} classes"
    return measures_beside_chance(title, "the same with the labels shuffled", COLLAPSE_QUESTIONS, real, [shuffled])


def _measures(states: Floats, classes: Indices, head: Floats | None, bias: Floats) -> dict[str, float]:
    """Nothing, if the class means coincide."""
    count = classes.max() + 1
    means = means_by(classes, states, count)  # [classes, d]
    centred = means - means.mean(0)
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    kept = sizes > max(1e-6 * sizes[0], 1e-12 * abs(states).max())
    if not kept.any():
        return {}

    # NC1 comes from tr(Σ_within Σ_between⁺): the spread within classes, whitened by that between them.
    within = (states - means[classes]) @ axes[kept].T / sizes[kept]
    lengths = np.linalg.norm(centred, axis=1)
    cosines = ratio(centred @ centred.T, np.outer(lengths, lengths))[np.triu_indices(count, 1)]
    simplex_cosine = -1 / (count - 1)
    found = {
        "nc1": count * (within**2).sum(1).mean(),
        "nc2_norms": lengths.std(ddof=1) / lengths.mean(),
        "nc2_angles": abs(cosines - simplex_cosine).mean(),
    }
    if head is not None:
        # The squared distance to each mean, less the state's own squared length, which is the same for all of them.
        nearest_mean = (lengths**2 - 2 * (states - means.mean(0)) @ centred.T).argmin(1)
        predicted = (states @ head.T + bias).argmax(1)
        found["nc3"] = ((head / np.linalg.norm(head) - centred / np.linalg.norm(centred)) ** 2).sum()
        found["nc4"] = (predicted != nearest_mean).mean()
    return found
