"""Does the representation supply the concept, or could the same probe read it off the input?"""

from claimcard.auditing.findings import Finding, measured
from claimcard.auditing.trial import Trial
from claimcard.geometry.probes import probe
from claimcard.models.features import input_features

ORDER, DECISION = 24, "record"


def run(trial: Trial) -> Finding:
    study = trial.study
    found = probe(input_features(study.session.encoded, study.rows), study.targets, study.seed)
    gain = trial.decoding.auc - found.auc
    return measured(
        f"The input alone gives AUC {found.auc:.2f}, so the model adds {gain:+z.2f}; {found.description}.",
        auc=found.auc,
        gain=gain,
    )
