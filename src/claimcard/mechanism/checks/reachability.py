"""Reachability: are edited activations as close to real ones as real ones are to each other?"""

import numpy as np

from claimcard.evidence.card.findings import Finding, judged
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.diagnostics import reachability
from claimcard.mechanism.interventions import part_within
from claimcard.network.runner import Runner

PERCENTILES = np.linspace(0, 100, 21)


def check(runner: Runner, experiment: Experiment) -> Finding:
    swaps = experiment.held_out.swaps
    real = experiment.states[swaps.rows]
    edited = real + part_within(experiment.subspace, experiment.fitting.steps(swaps))
    distances = reachability(experiment.fitting.states, real, edited)
    median = np.median(distances.edited)
    return judged(
        distances.reachable,
        f"The median distance from an edited activation to the nearest real one is {median:.3g}. Between real "
        f"activations the median is {np.median(distances.natural):.3g}, and the 95th percentile is "
        f"{distances.limit:.3g}.",
        "a median distance within the 95th percentile of real distances",
        median=median,
        limit=distances.limit,
        real_percentiles=np.percentile(distances.natural, PERCENTILES),
        edited_percentiles=np.percentile(distances.edited, PERCENTILES),
    )
