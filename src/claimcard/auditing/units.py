"""Single neurons as candidates."""

import numpy as np

from claimcard.auditing.trial import MOST_IN_A_SWEEP, Trial, share
from claimcard.core.arrays import Floats
from claimcard.core.subspace import Subspace

SHORTLIST = 8


def unit(width: int, index: int, centre: Floats | None = None) -> Subspace:
    axis = np.eye(1, width, index).T
    return Subspace(axis, axis, centre)


def best_unit(trial: Trial) -> int:
    """The unit whose patch carries most, on the fitting half, among those that the concept moves most."""
    moves = trial.fitting_moves(MOST_IN_A_SWEEP // 2)
    moved = (trial.study.steps(trial.site, moves) ** 2).mean(0)
    shortlist = np.argsort(-moved, kind="stable")[:SHORTLIST].tolist()
    whole, *changes = trial.changes(
        [trial.patch(s, moves) for s in (None, *(unit(len(moved), i) for i in shortlist))], moves
    )
    return shortlist[int(np.argmax([share(change, whole) for change in changes]))]
