"""Does the result hold in other checkpoints? Each has its own basis, so each gets its own fit."""

from dataclasses import replace

from claimcard.auditing.findings import Finding, not_run
from claimcard.auditing.replicas import Replica, compare
from claimcard.auditing.trial import Trial
from claimcard.causal.designs import studying
from claimcard.causal.split import Split

ORDER, DECISION = 72, "release"


def run(trial: Trial) -> Finding:
    study, replicas = trial.study, []
    if not trial.plan.checkpoints:
        return not_run("No other checkpoints were declared (--checkpoint).")
    for number, checkpoint in enumerate(trial.plan.checkpoints, start=1):
        subject = study.subject.sibling(checkpoint)
        with studying(
            subject, study.examples, [trial.site], study.bounds.margins, study.seed, point=study.outputs.point
        ) as other:
            there = Trial(
                other, Split.of(other, study.seed), trial.site, replace(trial.plan, given={}, autoencoder=None)
            )
            replicas.append(
                Replica.of(f"checkpoint {number} ({subject.name})", there.moves, there.carried, there.whole)
            )
    return compare(trial, replicas, "checkpoints")
