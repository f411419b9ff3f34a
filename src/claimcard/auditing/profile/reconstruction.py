"""After a null: with the candidate erased here, does the concept come back at a later site?"""

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.core.arrays import to_floats
from claimcard.core.edits import Erase

ORDER, DECISION = 62, "release"


def run(trial: Trial) -> Finding:
    study, rows, sites = trial.study, trial.split.held_out, [trial.site, *trial.later_sites]
    if not trial.later_sites:
        return not_run("No site lies between this one and the output.")
    states = study.session.capture(sites, study.rows, under=(Erase(trial.site, trial.candidate),))
    probes = [study.held_out_probe(to_floats(states[site]), rows) for site in sites]
    if not (aucs := [found.auc for found in probes if found]):
        return not_run("Too few groups are held out to probe.")
    best = 1 + int(np.argmax(aucs[1:]))
    rebuilt = aucs[best] > max(aucs[0], 0.5) + 0.1
    return measured(
        f"With the candidate erased, the AUC is {aucs[0]:.2f} here and {aucs[best]:.2f} at {sites[best]}"
        + (", so the model rebuilds the concept or brings it in by another path." if rebuilt else "."),
        sites=list(map(str, sites)),
        aucs=aucs,
        rebuilt=rebuilt,
    )
