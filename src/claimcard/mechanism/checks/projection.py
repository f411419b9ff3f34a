"""Does the concept separate in a picture of the first two principal components, more than shuffled labels do?

A user's own subspace is judged on its own first two coordinates.
"""

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.fits import along
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    plane = experiment.fitting.fitter().factors[2][:, :2]  # The first two principal axes.
    states = experiment.states  # Read after the fit, so that the two are never in memory together.
    if not plane.size:
        return not_run("The states do not vary.")
    is_own = experiment.is_the_users_own
    score = experiment.decoding(experiment.coordinates()[:, :2] if is_own else states @ plane)
    if score is None:
        return not_run("The held-out half has a single concept value in each label.")
    where = "Along your subspace" if is_own else "In the first two principal components"

    rows = _rows_to_draw(experiment)
    points = (states[rows] - states[rows].mean(0)) @ plane
    if observed.examples.numeric:
        values = np.array(["lower half", "upper half"])[observed.targets.categories[rows]].tolist()
    else:
        values = [str(value) for value in observed.examples.concept.cells(rows)]
    return judged(
        score.is_decodable,
        f"{where} the AUC is {score.auc:.3f}, with a lower bound of {score.low:.3f}, "
        f"beside {experiment.measured.probe.auc:.2f} in the full space and {score.shuffled_auc:.3f} when shuffled.",
        "AUC above 0.6, and its lower bound above both 0.5 and shuffled labels",
        auc=score.auc,
        shuffled_auc=score.shuffled_auc,
        values=values,
        components=_flat(np.pad(points, ((0, 0), (0, 2 - plane.shape[1])))),
        along=_flat(along(experiment.subspace, states[rows])),
        own=is_own,
        paired=observed.is_paired,
    )


def _rows_to_draw(experiment: Experiment) -> Indices:
    """A few held-out rows, each followed by its partner if it has one."""
    swaps = experiment.few.swaps
    if not experiment.observed.is_paired:
        return np.unique(swaps.rows)
    pairs = swaps.take(swaps.forward)
    return np.column_stack([pairs.rows, pairs.towards]).ravel()


def _flat(points: Floats) -> Floats:
    """x, y, x, y, ..., with the largest at 1. Adding zero turns −0 into 0."""
    return (points.ravel() / (abs(points).max() or 1)).round(3) + 0.0
