"""Edit here, and restore the concept's subspace at a later site: does the output return?

The later site needs real computation before it and after it. Next to the edit, restoring only undoes it. Next to the
head, restoring undoes any edit that the head reads. Neither could fail.
"""

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment, fits_elsewhere
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.network.edits import Rescue
from claimcard.network.runner import Runner

LEAST_RETURN = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    few = experiment.few
    if not few.candidate_has_effect:
        return not_run("The candidate has no effect to undo.")
    later_sites = experiment.observed.model.rescue_sites(experiment.site, experiment.observed.sites)
    if not later_sites:
        return not_run(
            "No later site has real computation both before and after it, so a rescue could not fail. "
            "Test an earlier site."
        )
    patch = experiment.fitting.patch(few.swaps, experiment.subspace)
    later_subspaces = fits_elsewhere(runner, experiment, later_sites)
    runs = [(patch, Rescue(site, subspace)) for site, subspace in zip(later_sites, later_subspaces, strict=True)]
    left = changes_in_sigmas(runner, experiment.observed, runs, few.swaps)
    returned = [few.share_of(change, few.within).rest for change in left]
    best = max(range(len(returned)), key=lambda index: returned[index].low)
    return judged(
        returned[best].low > LEAST_RETURN,
        f"Restoring the concept's subspace at {later_sites[best]} brings back {returned[best]} of the output.",
        "a lower bound above half",
        sites=[str(site) for site in later_sites],
        returned=[share.value for share in returned],
        returned_low=[share.low for share in returned],
        returned_high=[share.high for share in returned],
    )
