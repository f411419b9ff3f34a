"""The geometry of class manifolds: their capacity, radius and dimension, and neural collapse.

Capacity is the number of classes per dimension that a linear readout can separate (Chung et al. 2018). The four
measures of neural collapse follow Papyan, Han and Donoho (2020).
"""

from bisect import bisect_left
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.stats import means_by, ratio, stream
from claimcard.evidence.targets import as_matrix, label_codes, normalise_states
from claimcard.research.geometry.results import Measures, measures_with_baseline

DICHOTOMIES = 30
MAX_SIMULATED_POINTS = 2500
MANIFOLD_QUESTIONS = {
    "capacity": "How many such classes per dimension can a linear readout separate? For single points, 2.",
    "radius": "What is a class's effective radius, relative to the norm of its centre?",
    "dimension": "What is a class's effective dimension, for a linear readout?",
    "centre_correlation": "How correlated are the class centres? The mean absolute cosine.",
    "simulated_capacity": "The capacity estimated from the dimensions needed to separate random dichotomies.",
}
COLLAPSE_QUESTIONS = {
    "nc1": "How large is the spread within classes, relative to the spread between them?",
    "nc2_norms": "How unequal are the norms of the class means?",
    "nc2_angles": "How far are the angles between class means from those of a regular simplex?",
    "nc3": "How far is the classifier from the class means?",
    "nc4": "How often does the classifier disagree with the nearest class mean?",
}


def class_manifolds(
    x: Any,
    labels: Any,
    *,
    margin: float = 0.0,
    points: int = 50,
    samples: int = 200,
    simulate: bool = False,
    seed: int = 0,
) -> Measures:
    """Measure how compact the classes are, and hence how many of them a linear readout could separate.

    Args:
        x: Activations, `[n, d]`.
        labels: Each row's class.
        margin: The margin that the readout must achieve.
        points: The maximum number of examples per class. Capacity falls as classes grow, so compare at equal sizes.
        samples: The number of Gaussian samples per class.
        simulate: Whether to add `simulated_capacity`, at zero margin, which is much slower.
        seed: Random seed for the examples, the Gaussian samples and the shuffle.

    Returns:
        Mean-field `capacity`, `radius`, `dimension` and `centre_correlation`, each with a shuffled-label baseline.

    Raises:
        InputError: If the margin is negative, there is only one class, or a class centre equals the global mean.

    Examples:
        >>> capacity = cc.class_manifolds(inputs, inputs[:, 0] > 0)["capacity"]
        >>> capacity.value > capacity.chance
        True
    """
    check_at_least(1, points=points)
    check_at_least(2, samples=samples)
    if not 0 <= margin < np.inf:
        raise InputError(f"The margin is {margin}. Pass a finite, non-negative number.")
    states = normalise_states(x, "x")
    rng = stream(seed, "manifolds")
    classes = label_codes(labels, len(states))
    members = [rng.permutation(np.flatnonzero(classes == code))[:points] for code in range(classes.max() + 1)]
    rows = np.concatenate(members)
    if simulate and len(rows) > MAX_SIMULATED_POINTS:
        raise InputError(
            f"The simulation accepts at most {MAX_SIMULATED_POINTS:,} points, but got {len(rows):,}. Reduce `points`."
        )
    notes = []
    if len(rows) < len(classes):
        notes.append(f"At most {points} examples of each class were used.")

    states = states[rows] - states[rows].mean(0)
    if states.shape[1] > len(states):
        # n points span at most n dimensions, and rotating into that span leaves every statistic unchanged.
        states = np.transpose(np.linalg.qr(states.T, mode="r"))
    boundaries = np.cumsum([len(class_rows) for class_rows in members])[:-1]
    manifolds = np.split(states, boundaries)
    shuffled = np.split(rng.permutation(states), boundaries)
    if min(np.linalg.norm(manifold.mean(0)) for manifold in manifolds) < 1e-9:
        raise InputError("A class centre equals the global mean, so its radius is undefined. Check the labels.")

    values = _mean_field(manifolds, margin, samples, rng)
    chance = _mean_field(shuffled, margin, samples, rng)
    if simulate:
        values |= _simulate_capacity(manifolds, rng)
        chance |= _simulate_capacity(shuffled, rng)
        if "simulated_capacity" not in values:
            notes.append("Some dichotomies are not separable in the full space, so there is no simulated capacity.")
    title = f"{len(members)} class manifolds"
    return measures_with_baseline(
        title, "the value with the labels shuffled", MANIFOLD_QUESTIONS, values, [chance], notes
    )


def _mean_field(manifolds: list[Floats], margin: float, samples: int, rng: np.random.Generator) -> dict[str, float]:
    """Return the mean-field statistics of a list of manifolds, each `[points, d]`."""
    centres = np.array([manifold.mean(0) for manifold in manifolds])
    # The theory assumes uncorrelated centres, so their common components are projected out first.
    shared = _shared_structure(centres)
    per_manifold = []
    for manifold in manifolds:
        residual = manifold - manifold @ shared.T @ shared
        per_manifold.append(_analyse_manifold(manifold_coordinates(residual), margin, samples, rng))
    inverse_capacity, radius, dimension = np.mean(per_manifold, axis=0)
    return {
        "capacity": 1 / inverse_capacity,
        "radius": radius,
        "dimension": dimension,
        "centre_correlation": abs(_pairwise_cosines(centres)).mean(),
    }


def _pairwise_cosines(centres: Floats) -> Floats:
    """Return the cosine between every pair of distinct centres."""
    unit = ratio(centres, np.linalg.norm(centres, axis=1, keepdims=True))
    return (unit @ unit.T)[np.triu_indices(len(unit), 1)]


def _shared_structure(centres: Floats) -> Floats:
    """Return the centres' leading directions, `[k, d]`, adding each while its removal reduces their correlation."""
    _, _, axes = np.linalg.svd(centres, full_matrices=False)

    def correlation_without(count: int) -> float:
        rest = centres - centres @ axes[:count].T @ axes[:count]
        if (np.linalg.norm(rest, axis=1) <= 1e-6 * np.linalg.norm(centres, axis=1)).any():
            return np.inf  # A centre would vanish, leaving its manifold's radius undefined.
        return (_pairwise_cosines(rest) ** 2).mean()

    count = 0
    while count < len(axes) - 2 and correlation_without(count + 1) < correlation_without(count) - 1e-9:
        count += 1
    return axes[:count]


def manifold_coordinates(points: Floats) -> Floats:
    """Return `[points, D + 1]`: offsets from the centre in their own span, divided by its norm, with a 1 appended."""
    centre = points.mean(0)
    offsets = (points - centre) / max(float(np.linalg.norm(centre)), 1e-9)
    u, s, _ = np.linalg.svd(offsets, full_matrices=False)
    in_span = (u * s)[:, s > 1e-7 * max(s[0], 1)]
    return np.hstack([in_span, np.ones((len(points), 1))])


def project_onto_cone(points: Floats, draws: Floats) -> Floats:
    """Project each draw t onto the cone spanned by the points, by non-negative least squares.

    The projection equals t − v, where v is the nearest vector to t with v·s ≤ 0 for every point s.
    """
    columns = np.ascontiguousarray(points.T)
    return np.array([nnls(columns, draw, maxiter=100 * len(points))[0] for draw in draws]) @ points


def _analyse_manifold(
    points: Floats, margin: float, samples: int, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Return one manifold's inverse capacity, radius and dimension."""
    # The last coordinate uses evenly spaced quantiles, which makes the result exact for a single point.
    last = ndtri((np.arange(samples) + 0.5) / samples)
    draws = np.column_stack([rng.normal(size=(samples, points.shape[1] - 1)), last / last.std() + margin])
    projected = project_onto_cone(points, draws)

    # A draw's anchor point is its projection, rescaled onto the manifold.
    # If the projection is zero, the anchor is the point furthest along the draw.
    total_weight = projected[:, -1:]
    furthest = points[(draws @ points.T).argmax(1)]
    anchors = np.where(total_weight > 1e-12, ratio(projected, total_weight), furthest)[:, :-1]  # [samples, D]
    lengths = np.linalg.norm(draws[:, :-1], axis=1) * np.linalg.norm(anchors, axis=1)
    mean_cosine = ratio((draws[:, :-1] * anchors).sum(1), lengths).mean()

    inverse_capacity = (projected**2).sum(1).mean()
    radius = np.sqrt(anchors.var(0).sum())
    dimension = anchors.shape[1] * mean_cosine**2
    return inverse_capacity, radius, dimension


def _is_separable(signed: Floats) -> bool:
    """Whether the rows lie on one side of a hyperplane through the origin, so their convex hull excludes it."""
    unit = ratio(signed, np.linalg.norm(signed, axis=1, keepdims=True))
    # Look for non-negative weights that sum to 1 and combine the rows to 0.
    system = np.vstack([unit.T, np.ones(len(unit))])
    _, residual = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(unit))
    return bool(residual > 1e-7)


def _simulate_capacity(manifolds: list[Floats], rng: np.random.Generator) -> dict[str, float]:
    """Estimate capacity as the number of classes over the random dimensions at which half of dichotomies are separable.

    The result is empty if some dichotomy is not separable even in the full space.
    """
    points = np.vstack(manifolds)
    sizes = [len(manifold) for manifold in manifolds]
    width = points.shape[1]
    needed = []
    for _ in range(DICHOTOMIES):
        signs: Indices = rng.permutation(np.resize([1, -1], len(manifolds)))
        signed = np.repeat(signs, sizes)[:, None] * points
        projected = signed @ rng.normal(size=(width, width))
        # Separability is monotonic in the number of dimensions, so bisection finds the minimum.
        needed.append(1 + bisect_left(range(1, width + 1), True, key=partial(_separable_in, projected)))
    if max(needed) > width:
        return {}
    # Subtract 0.5 for the midpoint between the last dimension that fails and the first that succeeds.
    return {"simulated_capacity": len(manifolds) / (float(np.mean(needed)) - 0.5)}


def _separable_in(signed: Floats, dimensions: int) -> bool:
    return _is_separable(signed[:, :dimensions])


def neural_collapse(x: Any, labels: Any, weights: Any = None, bias: Any = None, *, seed: int = 0) -> Measures:
    """Measure how close the classes are to single points at the vertices of a regular simplex.

    Each measure tends to 0 under collapse, and is reported with a shuffled-label baseline.

    Args:
        x: Activations, `[n, d]`.
        labels: Each row's class.
        weights: The weights of the classifier on these activations, `[classes, d]`, in sorted label order.
        bias: That classifier's bias.
        seed: Random seed for the shuffle.

    Returns:
        `nc1`, `nc2_norms` and `nc2_angles`, and with `weights` also `nc3` and `nc4`.

    Raises:
        InputError: If the classifier has the wrong shape, or all classes have the same mean.

    Examples:
        >>> nc1 = cc.neural_collapse(inputs, scanner)["nc1"]
        >>> nc1.value < nc1.chance
        True
    """
    states = as_matrix(x, "x")
    classes = label_codes(labels, len(states))
    count = classes.max() + 1
    head = None if weights is None else as_matrix(weights, "weights")
    offset = to_floats(0 if bias is None else bias)
    if head is not None:
        shapes_match = head.shape == (count, states.shape[1]) and offset.shape in ((), (count,))
        if not (shapes_match and head.any()):
            raise InputError(
                f"The classifier must be [{count}, {states.shape[1]}] and not zero, with a bias for each class."
            )
    real = _collapse_measures(states, classes, head, offset)
    if not real:
        raise InputError(
            "The classes all have the same mean activation, so there is no collapse to measure. Check the labels."
        )
    shuffled = _collapse_measures(states, stream(seed, "collapse").permutation(classes), head, offset)
    title = f"Collapse of {count} classes"
    return measures_with_baseline(title, "the value with the labels shuffled", COLLAPSE_QUESTIONS, real, [shuffled])


def _collapse_measures(states: Floats, classes: Indices, head: Floats | None, bias: Floats) -> dict[str, float]:
    """Return the collapse measures, or an empty dict if the class means coincide."""
    count = classes.max() + 1
    means = means_by(classes, states, count)  # [classes, d]
    centred = means - means.mean(0)
    _, singular_values, axes = np.linalg.svd(centred, full_matrices=False)
    nonzero = singular_values > max(1e-6 * singular_values[0], 1e-12 * abs(states).max())
    if not nonzero.any():
        return {}

    # NC1 comes from tr(Σ_within Σ_between⁺): the within-class scatter, whitened by the between-class scatter.
    within = (states - means[classes]) @ axes[nonzero].T / singular_values[nonzero]
    lengths = np.linalg.norm(centred, axis=1)
    cosines = ratio(centred @ centred.T, np.outer(lengths, lengths))[np.triu_indices(count, 1)]
    simplex_cosine = -1 / (count - 1)
    values = {
        "nc1": count * (within**2).sum(1).mean(),
        "nc2_norms": lengths.std(ddof=1) / lengths.mean(),
        "nc2_angles": abs(cosines - simplex_cosine).mean(),
    }
    if head is not None:
        # The squared distance to each mean, minus the activation's squared norm, which does not affect the argmin.
        nearest_mean = (lengths**2 - 2 * (states - means.mean(0)) @ centred.T).argmin(1)
        predicted = (states @ head.T + bias).argmax(1)
        values["nc3"] = ((head / np.linalg.norm(head) - centred / np.linalg.norm(centred)) ** 2).sum()
        values["nc4"] = (predicted != nearest_mean).mean()
    return values
