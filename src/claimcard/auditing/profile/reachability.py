"""How far is an edited state from real ones, beside the distance between real ones?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged
from claimcard.auditing.trial import Trial
from claimcard.causal.reach import reach

ORDER, DECISION = 55, "sensitivity"


def run(trial: Trial) -> Finding:
    real = trial.states[trial.moves.rows]
    edited = real + trial.part(trial.study.steps(trial.site, trial.moves))
    natural, distances, limit, reachable = reach(trial.states[trial.split.fit], real, edited)
    median = np.median(distances)
    levels = np.linspace(0, 100, 21)
    return judged(
        reachable,
        f"The median edited state lies {median:.3g} from a real one. Real states lie {np.median(natural):.3g} apart, "
        f"and 95% within {limit:.3g}.",
        "the median inside the 95th percentile of real distances",
        median=median,
        limit=limit,
        real_percentiles=np.percentile(natural, levels),
        edited_percentiles=np.percentile(distances, levels),
    )
