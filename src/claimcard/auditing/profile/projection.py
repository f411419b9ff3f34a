"""Does the concept separate in a picture of the first two principal components, more than shuffled labels do?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.core.arrays import Floats
from claimcard.geometry.planes import along
from claimcard.geometry.probes import probe

ORDER, DECISION = 10, None


def run(trial: Trial) -> Finding:
    plane = trial.fitter.factors[2][:, :2]
    if not plane.size:
        return not_run("The states do not vary.")
    found = probe(trial.states @ plane, trial.study.targets, trial.study.seed)
    moves = trial.moves.take(trial.few)
    forward = moves.take(np.flatnonzero(moves.forward)) if trial.study.design == "paired" else None
    rows = np.unique(moves.rows) if forward is None else np.column_stack([forward.rows, forward.towards]).ravel()
    states, concept = trial.states[rows], trial.study.examples.concept
    halves = np.array(["lower half", "upper half"])[trial.study.targets.categories[rows] % 2]
    return judged(
        found.decodable and found.low > found.shuffled_auc,
        f"In the first two principal components the AUC is {found.auc:.3f}, with a lower bound of {found.low:.3f}, "
        f"beside {trial.decoding.auc:.2f} in the full space and {found.shuffled_auc:.3f} when shuffled.",
        "AUC above 0.6, and its lower bound above both 0.5 and shuffled labels",
        auc=found.auc,
        shuffled_auc=found.shuffled_auc,
        values=halves if trial.study.examples.numeric else list(map(str, concept.cells(rows))),
        components=_flat(np.pad((states - states.mean(0)) @ plane, ((0, 0), (0, 2 - plane.shape[1])))),
        along=_flat(along(trial.candidate, states)),
        paired=forward is not None,
    )


def _flat(points: Floats) -> Floats:
    """x, y, x, y, ..., with the largest at 1."""
    return (points.ravel() / (abs(points).max() or 1)).round(3) + 0.0
