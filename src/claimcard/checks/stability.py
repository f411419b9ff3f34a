"""Do probes fitted on disjoint halves agree, and does each work on the other's half?"""

import numpy as np

from claimcard.candidates.experiment import Experiment
from claimcard.card.findings import Finding, judged, not_run
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import within
from claimcard.geometry.probes import PENALTIES, best_auc, ridge
from claimcard.models.runner import Runner

AGREEMENT = 0.05


def check(runner: Runner, experiment: Experiment) -> Finding:
    targets = experiment.observed.targets
    states = experiment.states
    first_half = experiment.fitting.split.fit
    second_half = experiment.fitting.split.held_out
    penalty = int(PENALTIES.searchsorted(experiment.measured.probe.penalty))

    def scores_from(rows: Indices) -> Floats:
        """Every row's score under a probe that was fitted on these rows."""
        half = targets.take(rows)
        return ridge(within(half.label, states[rows]), within(half.label, half.values), states)[penalty]

    from_first = scores_from(first_half)
    from_second = scores_from(second_half)
    try:
        on_first, _, _ = best_auc(from_second[first_half], targets.take(first_half))
        on_second, _, _ = best_auc(from_first[second_half], targets.take(second_half))
    except InputError:
        return not_run("One half of the groups has a single concept value in each label.")
    first = within(targets.label, from_first).ravel()
    second = within(targets.label, from_second).ravel()
    correlation = first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
    return judged(
        min(on_first, on_second) > 0.6 and abs(on_first - on_second) <= AGREEMENT,
        f"Probes from two halves score AUC {on_first:.3f} and {on_second:.3f} on each other's, and correlate "
        f"{correlation:z.2f}.",
        f"both above 0.6, and within {AGREEMENT}",
        aucs=[on_first, on_second],
        correlation=correlation,
    )
