"""How many dimensions do states really vary in?"""

from typing import Any

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError
from claimcard.geometry.neighbours import nearest
from claimcard.geometry.targets import varying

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
