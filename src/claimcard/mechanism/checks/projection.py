"""Do the first two principal components separate the concept's values better than they separate shuffled labels?

A user's own subspace is judged on its first two coordinates.
"""

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.diagnostics import DECODABLE_PASS_MARK
from claimcard.mechanism.fits import candidate_plane
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    plane = experiment.fitting.fitter().factors[2][:, :2]  # The first two principal axes.
    states = experiment.states  # Loaded after the fit, so that both are never in memory at once.
    if not plane.size:
        return not_run("The activations do not vary.")
    is_own = experiment.is_user_supplied
    score = experiment.decoding(experiment.coordinates()[:, :2] if is_own else states @ plane)
    if score is None:
        return not_run("The held-out half has a single concept value in each label.")
    where = "Along your subspace" if is_own else "In the first two principal components"

    rows = _rows_to_plot(experiment)
    points = (states[rows] - states[rows].mean(0)) @ plane
    if observed.examples.numeric:
        values = np.array(["lower half", "upper half"])[observed.targets.categories[rows]].tolist()
    else:
        values = [str(value) for value in observed.examples.concept.cells(rows)]
    return judged(
        score.is_decodable,
        f"{where} the AUC is {score.auc:.3f} (lower bound {score.low:.3f}), compared with "
        f"{experiment.measured.probe.auc:.2f} in the full space and {score.shuffled_auc:.3f} with shuffled labels.",
        DECODABLE_PASS_MARK,
        auc=score.auc,
        shuffled_auc=score.shuffled_auc,
        values=values,
        components=_flatten_points(np.pad(points, ((0, 0), (0, 2 - plane.shape[1])))),
        along=_flatten_points(candidate_plane(experiment.subspace, states[rows])),
        own=is_own,
        paired=observed.is_paired,
    )


def _rows_to_plot(experiment: Experiment) -> Indices:
    """Return a few held-out rows, each followed by its partner if it has one."""
    swaps = experiment.check_sample.swaps
    if not experiment.observed.is_paired:
        return np.unique(swaps.rows)
    pairs = swaps.take(swaps.forward)
    return np.column_stack([pairs.rows, pairs.towards]).ravel()


def _flatten_points(points: Floats) -> Floats:
    """Flatten to x, y, x, y, ..., scaled to a maximum magnitude of 1. Adding zero turns −0 into 0."""
    return (points.ravel() / (abs(points).max() or 1)).round(3) + 0.0
