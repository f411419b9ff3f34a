"""Do probes fitted on disjoint halves agree, and does each work on the other's half?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.core.errors import InputError
from claimcard.core.stats import within
from claimcard.geometry.probes import PENALTIES, best_auc, ridge

ORDER, DECISION = 30, None
AGREEMENT = 0.05


def run(trial: Trial) -> Finding:
    study, states = trial.study, trial.states
    halves, penalty = (trial.split.fit, trial.split.held_out), int(PENALTIES.searchsorted(trial.decoding.penalty))
    targets = [study.targets.take(rows) for rows in halves]
    scores = [
        ridge(within(half.label, states[rows]), within(half.label, half.values), states)[penalty]
        for rows, half in zip(halves, targets, strict=True)
    ]
    try:
        aucs = [best_auc(scores[1 - index][halves[index]], targets[index])[0] for index in (0, 1)]
    except InputError:
        return not_run("One half of the groups has a single concept value in each label.")
    first, second = (within(study.targets.label, score).ravel() for score in scores)
    correlation = first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
    return judged(
        min(aucs) > 0.6 and abs(aucs[0] - aucs[1]) <= AGREEMENT,
        f"Probes from two halves score AUC {aucs[0]:.3f} and {aucs[1]:.3f} on each other's, and correlate "
        f"{correlation:z.2f}.",
        f"both above 0.6, and within {AGREEMENT}",
        aucs=aucs,
        correlation=correlation,
    )
