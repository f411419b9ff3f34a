"""Does the concept separate in a picture of the first two principal components, more than shuffled labels do?"""

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.geometry.probes import probe

ORDER, DECISION = 10, None


def run(trial: Trial) -> Finding:
    plane = trial.fitter.factors[2][:, :2]
    if not plane.size:
        return not_run("The states do not vary.")
    found = probe(trial.states @ plane, trial.study.targets, trial.study.seed)
    return judged(
        found.decodable and found.low > found.shuffled_auc,
        f"In the first two principal components the AUC is {found.auc:.2f}, and {found.shuffled_auc:.2f} when "
        f"shuffled.",
        "AUC above 0.6, and its interval above shuffled labels",
        auc=found.auc,
        shuffled_auc=found.shuffled_auc,
    )
