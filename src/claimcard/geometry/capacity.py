"""Class manifolds: their radius and dimension, and how many a linear readout could separate (Chung et al. 2018)."""

from bisect import bisect_left
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.special import ndtri

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import ratio, stream
from claimcard.geometry.records import Measures, measures_beside_chance
from claimcard.geometry.targets import classes_of, varying

DICHOTOMIES = 30
MOST_SIMULATED = 2500
QUESTIONS = {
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
    """Mean-field `capacity`, `radius`, `dimension` and `centre_correlation`, beside the same under shuffled labels.

    Args:
        points: The most examples to take from each class. Capacity falls as classes grow, so compare like with like.
        samples: Gaussian draws for each class.
        simulate: Whether to add `simulated_capacity`, at zero margin, which takes far longer.
    """
    at_least(1, points=points)
    at_least(2, samples=samples)
    if not 0 <= margin < np.inf:
        raise InputError(f"The margin is {margin}. Give 0 or more.")
    states, rng = varying(x, "x"), stream(seed, "manifolds")
    classes = classes_of(labels, len(states))
    members = [rng.permutation(np.flatnonzero(classes == code))[:points] for code in range(classes.max() + 1)]
    rows, ends = np.concatenate(members), np.cumsum([len(own) for own in members])[:-1]
    if simulate and len(rows) > MOST_SIMULATED:
        raise InputError(
            f"The simulation takes at most {MOST_SIMULATED:,} points, and got {len(rows):,}. Lower points."
        )
    states = states[rows] - states[rows].mean(0)
    if states.shape[1] > len(states):
        states = np.transpose(np.linalg.qr(states.T, mode="r"))
    real, shuffled = (np.split(part, ends) for part in (states, rng.permutation(states)))
    if min(np.linalg.norm(own.mean(0)) for own in real) < 1e-9:
        raise InputError("A class's centre is the mean of all the states, so it has no radius. Check the labels.")
    found = [mean_field(part, margin, samples, rng) for part in (real, shuffled)]
    notes = [f"At most {points} examples of each class were used."] if len(rows) < len(classes) else []
    for figures, part in zip(found, (real, shuffled), strict=True) if simulate else ():
        if (capacity := _simulated(part, rng)) is not None:
            figures["simulated_capacity"] = capacity
    if simulate and "simulated_capacity" not in found[0]:
        notes.append("Some splits are not separable even in the full space, so the simulation gives no capacity.")
    return measures_beside_chance(
        f"{len(members)} class manifolds", "the same with the labels shuffled", QUESTIONS, found[0], found[1:], notes
    )


def mean_field(manifolds: list[Floats], margin: float, samples: int, rng: np.random.Generator) -> dict[str, float]:
    centres = np.array([own.mean(0) for own in manifolds])
    shared = _shared_structure(centres)
    each = [_one_manifold(coordinates(own - own @ shared.T @ shared), margin, samples, rng) for own in manifolds]
    inverse, radius, dimension = np.mean(each, axis=0)
    return {
        "capacity": 1 / inverse,
        "radius": radius,
        "dimension": dimension,
        "centre_correlation": abs(_cosines(centres)).mean(),
    }


def _cosines(centres: Floats) -> Floats:
    unit = ratio(centres, np.linalg.norm(centres, axis=1, keepdims=True))
    return (unit @ unit.T)[np.triu_indices(len(unit), 1)]


def _shared_structure(centres: Floats) -> Floats:
    """The centres' leading directions, for as long as removing each leaves them less correlated."""
    axes, kept = np.linalg.svd(centres, full_matrices=False)[2], 0

    def correlation(count: int) -> float:
        rest = centres - centres @ axes[:count].T @ axes[:count]
        whole = (np.linalg.norm(rest, axis=1) > 1e-6 * np.linalg.norm(centres, axis=1)).all()
        return (_cosines(rest) ** 2).mean() if whole else np.inf

    while kept < len(axes) - 2 and correlation(kept + 1) < correlation(kept) - 1e-9:
        kept += 1
    return axes[:kept]


def coordinates(points: Floats) -> Floats:
    """`[points, D + 1]`: offsets from the centre, in units of its length and in their own span, and then a 1."""
    centre = points.mean(0)
    u, s, _ = np.linalg.svd((points - centre) / max(float(np.linalg.norm(centre)), 1e-9), full_matrices=False)
    return np.hstack([(u * s)[:, s > 1e-7 * max(s[0], 1)], np.ones((len(points), 1))])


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
    anchors = np.where(pushed[:, -1:] > 1e-12, ratio(pushed, pushed[:, -1:]), points[(draws @ points.T).argmax(1)])[
        :, :-1
    ]
    lengths = np.linalg.norm(draws[:, :-1], axis=1) * np.linalg.norm(anchors, axis=1)
    cosine = ratio((draws[:, :-1] * anchors).sum(1), lengths).mean()
    return (pushed**2).sum(1).mean(), np.sqrt(anchors.var(0).sum()), anchors.shape[1] * cosine**2


def separable(signed: Floats) -> bool:
    """Whether a plane through the origin has all the rows on one side: whether their convex hull misses the origin."""
    unit = ratio(signed, np.linalg.norm(signed, axis=1, keepdims=True))
    system = np.vstack([unit.T, np.ones(len(unit))])
    return bool(nnls(system, np.eye(len(system))[-1], maxiter=100 * len(unit))[1] > 1e-7)


def _simulated(manifolds: list[Floats], rng: np.random.Generator) -> float | None:
    """The number of classes, over the number of random dimensions at which a split is as often separable as not."""
    points, sizes, needed = np.vstack(manifolds), [len(own) for own in manifolds], []
    for _ in range(DICHOTOMIES):
        signs: Indices = rng.permutation(np.resize([1, -1], len(manifolds)))
        projected = np.repeat(signs, sizes)[:, None] * points @ rng.normal(size=(points.shape[1],) * 2)
        dimensions = range(1, points.shape[1] + 1)
        needed.append(1 + bisect_left(dimensions, True, key=partial(_separable_in, projected)))
    # Between the last dimension that fails and the first that works.
    return len(manifolds) / (float(np.mean(needed)) - 0.5) if max(needed) <= points.shape[1] else None


def _separable_in(signed: Floats, dimensions: int) -> bool:
    return separable(signed[:, :dimensions])
