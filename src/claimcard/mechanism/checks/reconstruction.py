"""After the candidate is erased at its site, does the concept become decodable again at a later site?"""

import numpy as np

from claimcard.core.arrays import to_floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.sites import probe_rows
from claimcard.network.edits import Erase
from claimcard.network.runner import Runner

MIN_AUC_GAIN = 0.1


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    sites = [experiment.site, *experiment.later_sites()]
    if len(sites) == 1:
        return not_run("No site lies between this one and the output.")
    states = runner.capture(sites, observed.rows, under=(Erase(experiment.site, experiment.subspace),))
    scores = [probe_rows(observed, to_floats(states[site]), experiment.fitting.split.held_out) for site in sites]
    aucs = [score.auc for score in scores if score]
    if not aucs:
        return not_run("Too few groups are held out to probe.")
    best_later = 1 + int(np.argmax(aucs[1:]))
    rebuilt = aucs[best_later] > max(aucs[0], 0.5) + MIN_AUC_GAIN
    ending = ", so the model reconstructs the concept or receives it through another path." if rebuilt else "."
    return measured(
        f"With the candidate erased, the AUC is {aucs[0]:.2f} here "
        f"and {aucs[best_later]:.2f} at {sites[best_later]}{ending}",
        sites=[str(site) for site in sites],
        aucs=aucs,
        rebuilt=rebuilt,
    )
