"""How far edited states lie from real ones."""

from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Floats


class Reach(NamedTuple):
    """Distances to the nearest reference state: of real states, and of the same states once edited."""

    natural: Floats
    edited: Floats
    limit: float
    reachable: bool


def reach(reference: Floats, real: Floats, edited: Floats) -> Reach:
    """The reference comes from other groups, so that no state finds itself or its own partner."""
    from sklearn.metrics import pairwise_distances_argmin_min  # Slow to import, and most audits skip this.

    centre = reference.mean(0)
    natural, moved = (pairwise_distances_argmin_min(part - centre, reference - centre)[1] for part in (real, edited))
    limit = float(np.percentile(natural, 95))
    return Reach(natural, moved, limit, bool(np.median(moved) <= limit + 1e-4 * np.linalg.norm(reference.std(0))))
