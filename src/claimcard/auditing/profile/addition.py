"""Sufficiency: does adding the candidate, with no donor, do what changing the concept does?"""

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.levels import moved
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import share, size
from claimcard.core.arrays import to_floats
from claimcard.core.edits import Add

ORDER, DECISION = 43, "sensitivity"


def run(trial: Trial) -> Finding:
    study, moves = trial.study, trial.moves
    if not trial.candidate.rank:
        return not_run("The candidate is empty.")
    # The natural dose is each contrast's mean step on the fitting half, within the candidate.
    natural = trial.part(study.mean_steps(trial.site, trial.split.fit))[moves.contrast] * moves.signs
    # A push as long as a real change of the whole state shows whether the direction can steer at all.
    direction = to_floats(trial.candidate.write)[:, 0]
    length = np.sqrt((study.steps(trial.site, moves) ** 2).sum(1).mean())
    added, pushed = trial.changes(
        [Add(trial.site, natural), Add(trial.site, direction * length / np.linalg.norm(direction))]
    )
    push = study.baseline.movement(moves.rows, pushed * trial.sigma, 1)
    return measured(
        f"Adding its natural dose moves the output by {size(added):.2f}σ, {share(added, trial.whole):z.0%} of the "
        f"site's effect. A push as long as a whole real change moves it by {push.value:.2f}σ.",
        effect=size(added),
        share=share(added, trial.whole),
        push=push.value,
        steers=moved(push, study.bounds.margins),
    )
