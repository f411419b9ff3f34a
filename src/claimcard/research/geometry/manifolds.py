"""Class manifolds: their radius and dimension, and how many a linear readout could separate (Chung et al. 2018)."""

from bisect import bisect_left
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import means_by, ratio, stream
from claimcard.evidence.targets import as_matrix, classes_of, varying
from claimcard.research.geometry.results import Measures, measures_beside_chance

DICHOTOMIES = 30
MOST_SIMULATED = 2500
MANIFOLD_QUESTIONS = {
    "capacity": "How many such classes per dimension can a linear readout separate? Points give 2.",
    "radius": "How large is a class, as a readout meets it, beside the length of its centre?",
    "dimension": "In how many directions does a class extend, as a readout meets it?",
    "centre_correlation": "How far do the classes' centres line up? The mean absolute cosine.",
    "simulated_capacity": "The same capacity, from the dimensions that random two-way splits of the classes need.",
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
    """How compact the classes are, and so how many of them a linear readout could separate.

    Args:
        x: States, `[n, d]`.
        labels: Each row's class.
        margin: The margin that the readout must keep.
        points: The most examples to take from each class. Capacity falls as classes grow, so compare like with like.
        samples: Gaussian draws for each class.
        simulate: Whether to add `simulated_capacity`, at zero margin, which takes far longer.
        seed: Chooses the examples, the draws and the shuffle.

    Returns:
        Mean-field `capacity`, `radius`, `dimension` and `centre_correlation`, beside the same under shuffled labels.

    Raises:
        InputError: If the margin is negative, there is one class, or a class's centre is the mean of all the states.

    Examples:
        >>> capacity = cc.class_manifolds(inputs, inputs[:, 0] > 0)["capacity"]
        >>> capacity.value > capacity.chance
        True
    """
    at_least(1, points=points)
    at_least(2, samples=samples)
    if not 0 <= margin < np.inf:
        raise InputError(f"The margin is {margin}. Give 0 or more.")
    states = varying(x, "x")
    rng = stream(seed, "manifolds")
    classes = classes_of(labels, len(states))
    members = [rng.permutation(np.flatnonzero(classes == code))[:points] for code in range(classes.max() + 1)]
    rows = np.concatenate(members)
    if simulate and len(rows) > MOST_SIMULATED:
        raise InputError(
            f"The simulation takes at most {MOST_SIMULATED:,} points, and got {len(rows):,}. Lower points."
        )
    notes = []
    if len(rows) < len(classes):
        notes.append(f"At most {points} examples of each class were used.")

    states = states[rows] - states[rows].mean(0)
    if states.shape[1] > len(states):
        # n points span at most n dimensions, and a rotation into those changes no figure.
        states = np.transpose(np.linalg.qr(states.T, mode="r"))
    boundaries = np.cumsum([len(own) for own in members])[:-1]
    manifolds = np.split(states, boundaries)
    shuffled = np.split(rng.permutation(states), boundaries)
    if min(np.linalg.norm(manifold.mean(0)) for manifold in manifolds) < 1e-9:
        raise InputError("A class's centre is the mean of all the states, so it has no radius. Check the labels.")

    found = mean_field(manifolds, margin, samples, rng)
    chance = mean_field(shuffled, margin, samples, rng)
    if simulate:
        found |= _simulated(manifolds, rng)
        chance |= _simulated(shuffled, rng)
        if "simulated_capacity" not in found:
            notes.append("Some splits are not separable even in the full space, so the simulation gives no capacity.")
    title = f"{len(members)} class manifolds"
    return measures_beside_chance(
        title, "the same with the labels shuffled", MANIFOLD_QUESTIONS, found, [chance], notes
    )


def mean_field(manifolds: list[Floats], margin: float, samples: int, rng: np.random.Generator) -> dict[str, float]:
    """The figures of manifolds that are each `[points, d]`."""
    centres = np.array([manifold.mean(0) for manifold in manifolds])
    # The theory takes the centres to be uncorrelated, so what they share is projected out first.
    shared = _shared_structure(centres)
    each = []
    for manifold in manifolds:
        residual = manifold - manifold @ shared.T @ shared
        each.append(_one_manifold(coordinates(residual), margin, samples, rng))
    inverse_capacity, radius, dimension = np.mean(each, axis=0)
    return {
        "capacity": 1 / inverse_capacity,
        "radius": radius,
        "dimension": dimension,
        "centre_correlation": abs(_cosines(centres)).mean(),
    }


def _cosines(centres: Floats) -> Floats:
    """Of every two different centres."""
    unit = ratio(centres, np.linalg.norm(centres, axis=1, keepdims=True))
    return (unit @ unit.T)[np.triu_indices(len(unit), 1)]


def _shared_structure(centres: Floats) -> Floats:
    """`[k, d]`: the centres' leading directions, for as long as removing each leaves them less correlated."""
    _, _, axes = np.linalg.svd(centres, full_matrices=False)

    def correlation_without(count: int) -> float:
        rest = centres - centres @ axes[:count].T @ axes[:count]
        if (np.linalg.norm(rest, axis=1) <= 1e-6 * np.linalg.norm(centres, axis=1)).any():
            return np.inf  # A centre would vanish, and its manifold have no radius.
        return (_cosines(rest) ** 2).mean()

    count = 0
    while count < len(axes) - 2 and correlation_without(count + 1) < correlation_without(count) - 1e-9:
        count += 1
    return axes[:count]


def coordinates(points: Floats) -> Floats:
    """`[points, D + 1]`: offsets from the centre, in units of its length and in their own span, and then a 1."""
    centre = points.mean(0)
    offsets = (points - centre) / max(float(np.linalg.norm(centre)), 1e-9)
    u, s, _ = np.linalg.svd(offsets, full_matrices=False)
    in_span = (u * s)[:, s > 1e-7 * max(s[0], 1)]
    return np.hstack([in_span, np.ones((len(points), 1))])


def pushes(points: Floats, draws: Floats) -> Floats:
    """t − v, for each draw t and the nearest v with v·s ≤ 0 at every point s.

    That is t's projection on the cone of the points, which is a non-negative least-squares problem.
    """
    columns = np.ascontiguousarray(points.T)
    return np.array([nnls(columns, draw, maxiter=100 * len(points))[0] for draw in draws]) @ points


def _one_manifold(points: Floats, margin: float, samples: int, rng: np.random.Generator) -> tuple[float, float, float]:
    """1 / capacity, radius and dimension."""
    # The last coordinate takes evenly spaced quantiles, which makes the result for a point exact.
    last = ndtri((np.arange(samples) + 0.5) / samples)
    draws = np.column_stack([rng.normal(size=(samples, points.shape[1] - 1)), last / last.std() + margin])
    pushed = pushes(points, draws)

    # A draw's anchor is the point of the manifold that pushes it. If none does, it is the one furthest along the draw.
    strength = pushed[:, -1:]
    furthest = points[(draws @ points.T).argmax(1)]
    anchors = np.where(strength > 1e-12, ratio(pushed, strength), furthest)[:, :-1]  # [samples, D]
    lengths = np.linalg.norm(draws[:, :-1], axis=1) * np.linalg.norm(anchors, axis=1)
    mean_cosine = ratio((draws[:, :-1] * anchors).sum(1), lengths).mean()

    inverse_capacity = (pushed**2).sum(1).mean()
    radius = np.sqrt(anchors.var(0).sum())
    dimension = anchors.shape[1] * mean_cosine**2
    return inverse_capacity, radius, dimension


def separable(signed: Floats) -> bool:
    """Whether a plane through the origin has all the rows on one side: whether their convex hull misses the origin."""
    unit = ratio(signed, np.linalg.norm(signed, axis=1, keepdims=True))
    # Look for non-negative weights that sum to 1 and mix the rows to 0.
    system = np.vstack([unit.T, np.ones(len(unit))])
    _, residual = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(unit))
    return bool(residual > 1e-7)


def _simulated(manifolds: list[Floats], rng: np.random.Generator) -> dict[str, float]:
    """The number of classes, over the number of random dimensions at which a split is as often separable as not.

    There is no figure if some split is not separable even in the full space.
    """
    points = np.vstack(manifolds)
    sizes = [len(manifold) for manifold in manifolds]
    width = points.shape[1]
    needed = []
    for _ in range(DICHOTOMIES):
        signs: Indices = rng.permutation(np.resize([1, -1], len(manifolds)))
        signed = np.repeat(signs, sizes)[:, None] * points
        projected = signed @ rng.normal(size=(width, width))
        # More dimensions never hurt, so bisection finds the fewest that do.
        needed.append(1 + bisect_left(range(1, width + 1), True, key=partial(_separable_in, projected)))
    if max(needed) > width:
        return {}
    # Between the last dimension that fails and the first that works.
    return {"simulated_capacity": len(manifolds) / (float(np.mean(needed)) - 0.5)}


def _separable_in(signed: Floats, dimensions: int) -> bool:
    return separable(signed[:, :dimensions])


# MERGED: The four measures of neural collapse (Papyan, Han and Donoho 2020). Each tends to 0 as collapse sets in.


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
