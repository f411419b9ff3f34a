"""Does a nonlinear probe read more than the linear one?"""

from claimcard.auditing.findings import Finding, measured
from claimcard.auditing.trial import Trial
from claimcard.geometry.nonlinear import quadratic_probe

ORDER, DECISION = 22, "record"


def run(trial: Trial) -> Finding:
    found = quadratic_probe(trial.states, trial.study.targets, trial.study.seed)
    return measured(
        f"AUC {found.auc:.2f}, beside {trial.decoding.auc:.2f} for the linear probe; {found.description}.",
        **dict(found),
    )
