"""Edit here, and restore the candidate at a later site: does the output return?"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.edits import Rescue

ORDER, DECISION = 54, "release"
LEAST_RETURN = 0.5


def run(trial: Trial) -> Finding:
    moves, edited = trial.moves.take(trial.few), trial.carried[trial.few]
    if size(edited) <= NO_EFFECT:
        return not_run("The candidate has no effect to undo.")
    if not trial.later_sites:
        return not_run("No site lies between this one and the output, and undoing the edit in place shows nothing.")
    patch = trial.patch(trial.candidate, moves)
    rescued = trial.changes([(patch, Rescue(site, trial.refit(site))) for site in trial.later_sites], moves)
    returned = [1 - share(change, edited) for change in rescued]
    best = int(np.argmax(returned))
    return judged(
        returned[best] >= LEAST_RETURN,
        f"Restoring the candidate at {trial.later_sites[best]} brings back {returned[best]:z.0%} of the output.",
        "at least half returns",
        sites=list(map(str, trial.later_sites)),
        returned=returned,
    )
