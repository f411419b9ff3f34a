"""The plane in which to look along a candidate."""

import numpy as np

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.subspace import Subspace


def along(candidate: Subspace, states: Floats) -> Floats:
    """`[n, 2]`: the candidate's largest direction, and the largest direction of what it leaves."""
    centred = states - states.mean(0)
    inside = centred @ to_floats(candidate.read) @ to_floats(candidate.write).T
    return np.column_stack([_first_component(inside), _first_component(centred - inside)])


def _first_component(centred: Floats) -> Floats:
    _, _, axes = np.linalg.svd(centred, full_matrices=False)
    return centred @ axes[0]
