"""Matched controls: does the candidate do what the whole site does, better than refits on shuffled labels?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import NO_EFFECT, Trial, share, size

ORDER, DECISION = 50, None


def run(trial: Trial) -> Finding:
    whole, count = trial.whole[trial.few], trial.plan.controls
    if size(whole) <= NO_EFFECT:
        return not_run("The site has no effect for a candidate to carry.")
    rng = trial.rng("refits")
    refits = [trial.fitter.fit(trial.plan.method, trial.targets.shuffled(rng).values) for _ in range(count)]
    changes = trial.patched([trial.candidate, *refits])
    # A control can overshoot the site's effect, so the contest is about who comes nearest to it, pair by pair.
    misses = np.linalg.norm((changes - whole).reshape(len(changes), -1), axis=1) / np.linalg.norm(whole)
    beaten = int((misses[1:] > misses[0] + 1e-6).sum())
    shares = [share(change, whole) for change in changes]
    return judged(
        beaten == count,
        f"It comes nearer to the site's effect than {beaten} of {count} refits on shuffled labels, which carry "
        f"{min(shares[1:]):z.0%} to {max(shares[1:]):z.0%} of it beside its {shares[0]:z.0%}.",
        f"nearer than all {count} refits",
        share=shares[0],
        miss=misses[0],
        control_shares=shares[1:],
        control_misses=misses[1:],
        beaten=beaten,
        pairs=len(np.unique(trial.moves.unit[trial.few])),
    )
