"""Matched controls: does the candidate do what the whole site does, better than the controls that its source gives?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, miss, share, size

ORDER, DECISION = 50, None


def run(trial: Trial) -> Finding:
    whole, offer = trial.whole[trial.few], trial.offer
    if size(whole) <= NO_EFFECT:
        return not_run("The site has no effect for a candidate to carry.")
    if not (count := len(offer.controls())):
        return not_run("The source has no other units to compare with.")
    changes = trial.patched([trial.candidate, *offer.controls()])
    # A control can overshoot the site's effect, so the contest is about who comes nearest to it, pair by pair.
    misses = np.array([miss(change, whole) for change in changes])
    beaten = int((misses[1:] > misses[0] + 1e-6).sum())
    shares = [share(change, whole) for change in changes]
    sound, remark = offer.doubt(trial) if offer.doubt else (True, "")
    return judged(
        beaten == count and sound,
        f"It comes nearer to the site's effect than {beaten} of {count} {offer.against}, which carry "
        f"{min(shares[1:]):z.0%} to {max(shares[1:]):z.0%} of it beside its {shares[0]:z.0%}. {remark}".strip(),
        f"nearer than all {count} controls" + (", with the arbitrary aim missed and no illusion" if remark else ""),
        share=shares[0],
        miss=misses[0],
        control_shares=shares[1:],
        control_misses=misses[1:],
        beaten=beaten,
        pairs=len(np.unique(trial.moves.unit[trial.few])),
    )
