"""After a null: do edits that do little alone do much together? Then the pathways are redundant."""

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.edits import Erase

ORDER, DECISION = 61, "release"
MOST_SITES = 16


def run(trial: Trial) -> Finding:
    study, moves = trial.study, trial.moves.take(trial.few)
    others = [site for site in study.sites if site != trial.site][-MOST_SITES:]
    if study.design != "paired" or not others:
        return not_run("Joint edits need pairs, and more than one site.")
    erasures = [Erase(trial.site, trial.candidate), *(Erase(site, trial.refit(site)) for site in others)]
    rows = np.concatenate([moves.rows, moves.towards])
    erased = study.logits([(), *erasures, tuple(erasures)], rows) / trial.sigma
    swaps = erased[:, len(moves) :] - erased[:, : len(moves)]
    if size(swaps[0]) <= NO_EFFECT:
        return not_run("The concept has no effect for any set of edits to remove.")
    *alone, together = (share(swap, swaps[0]) for swap in swaps[1:])
    return measured(
        f"Erasing the candidate here leaves {alone[0]:z.0%} of the input effect, and erasing one at all "
        f"{len(erasures)} sites together leaves {together:z.0%}.",
        left_here=alone[0],
        left_alone=alone,
        left_together=together,
    )
