"""How far edited states lie from real ones."""

from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Floats


class Reachability(NamedTuple):
    """Distances to the nearest reference state: of real states, and of the same states once edited."""

    natural: Floats
    edited: Floats
    limit: float
    reachable: bool


def reachability(reference: Floats, real: Floats, edited: Floats) -> Reachability:
    """The reference comes from other groups, so that no state finds itself or its own partner."""
    from sklearn.metrics import pairwise_distances_argmin_min  # Slow to import, and most audits skip this.

    centre = reference.mean(0)  # Distances are more exact near the origin.
    _, natural_distances = pairwise_distances_argmin_min(real - centre, reference - centre)
    _, edited_distances = pairwise_distances_argmin_min(edited - centre, reference - centre)
    limit = float(np.percentile(natural_distances, 95))
    rounding = 1e-4 * np.linalg.norm(reference.std(0))
    return Reachability(
        natural_distances, edited_distances, limit, bool(np.median(edited_distances) <= limit + rounding)
    )
