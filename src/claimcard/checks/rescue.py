"""Edit here, and restore the candidate at a later site: does the output return?"""

import numpy as np

from claimcard.candidates.experiment import Experiment, fits_elsewhere
from claimcard.candidates.fitting import changes_in_sigmas
from claimcard.card.findings import Finding, judged, not_run
from claimcard.core.edits import Rescue
from claimcard.measure.shares import share
from claimcard.models.runner import Runner

LEAST_RETURN = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    few = experiment.few
    if not few.candidate_has_effect:
        return not_run("The candidate has no effect to undo.")
    later_sites = experiment.later_sites()
    if not later_sites:
        return not_run("No site lies between this one and the output, and undoing the edit in place shows nothing.")
    patch = experiment.fitting.patch(few.swaps, experiment.subspace)
    later_subspaces = fits_elsewhere(runner, experiment, later_sites)
    runs = [(patch, Rescue(site, subspace)) for site, subspace in zip(later_sites, later_subspaces, strict=True)]
    left = changes_in_sigmas(runner, experiment.observed, runs, few.swaps)
    returned = [1 - share(change, few.within) for change in left]
    best = int(np.argmax(returned))
    return judged(
        returned[best] >= LEAST_RETURN,
        f"Restoring the candidate at {later_sites[best]} brings back {returned[best]:z.0%} of the output.",
        "at least half returns",
        sites=[str(site) for site in later_sites],
        returned=returned,
    )
