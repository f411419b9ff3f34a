"""The plane in which to look along a candidate."""

import numpy as np

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.subspace import Subspace


def along(candidate: Subspace, states: Floats) -> Floats:
    """`[n, 2]`: the candidate's largest direction, and the largest direction of what it leaves."""
    centred = states - states.mean(0)
    inside = centred @ to_floats(candidate.read) @ to_floats(candidate.write).T
    return np.column_stack(
        [part @ np.linalg.svd(part, full_matrices=False)[2][0] for part in (inside, centred - inside)]
    )
