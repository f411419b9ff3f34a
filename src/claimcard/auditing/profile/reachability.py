"""How far is an edited state from real ones, beside the distance between real ones?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged
from claimcard.auditing.trial import Trial

ORDER, DECISION = 55, "sensitivity"


def run(trial: Trial) -> Finding:
    from sklearn.metrics import pairwise_distances_argmin_min  # Slow to import, and most audits skip this.

    # Neighbours come from the other half, so that no state finds itself or its own partner.
    centre = trial.states.mean(0)
    reference, real = trial.states[trial.split.fit] - centre, trial.states[trial.moves.rows] - centre
    edited = real + trial.part(trial.study.steps(trial.site, trial.moves))
    natural, distances = (pairwise_distances_argmin_min(states, reference)[1] for states in (real, edited))
    limit, median = np.percentile(natural, 95), np.median(distances)
    levels = np.linspace(0, 100, 21)
    return judged(
        median <= limit + 1e-4 * np.linalg.norm(reference.std(0)),
        f"The median edited state lies {median:.3g} from a real one. Real states lie {np.median(natural):.3g} apart, "
        f"and 95% within {limit:.3g}.",
        "the median inside the 95th percentile of real distances",
        median=median,
        limit=limit,
        real_percentiles=np.percentile(natural, levels),
        edited_percentiles=np.percentile(distances, levels),
    )
