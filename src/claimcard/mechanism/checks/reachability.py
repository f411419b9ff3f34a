"""How far is an edited state from real ones, beside the distance between real ones?"""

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
        f"The median edited state lies {median:.3g} from a real one. Real states lie "
        f"{np.median(distances.natural):.3g} apart, and 95% within {distances.limit:.3g}.",
        "the median inside the 95th percentile of real distances",
        median=median,
        limit=distances.limit,
        real_percentiles=np.percentile(distances.natural, PERCENTILES),
        edited_percentiles=np.percentile(distances.edited, PERCENTILES),
    )
