"""Rescue: after patching the candidate, does restoring the concept's subspace at a later site undo the effect?

The later site needs nontrivial computation both before and after it. Directly after the edit, restoring trivially
undoes it. Directly before the head, restoring undoes any edit that the head reads. Neither test could fail.
"""

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment, fit_at_sites
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.network.edits import Rescue
from claimcard.network.runner import Runner

MIN_RECOVERY = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    few = experiment.check_sample
    if not few.candidate_has_effect:
        return not_run("The candidate has no effect to undo.")
    later_sites = experiment.observed.model.rescue_sites(experiment.site, experiment.observed.sites)
    if not later_sites:
        return not_run(
            "No later site has nontrivial computation both before and after it, so a rescue could not fail. "
            "Test an earlier site."
        )
    patch = experiment.fitting.patch(few.swaps, experiment.subspace)
    later_subspaces = fit_at_sites(runner, experiment, later_sites)
    runs = [(patch, Rescue(site, subspace)) for site, subspace in zip(later_sites, later_subspaces, strict=True)]
    remaining = changes_in_sigmas(runner, experiment.observed, runs, few.swaps)
    returned = [few.share_of(change, few.within).rest for change in remaining]
    best = max(range(len(returned)), key=lambda index: returned[index].low)
    return judged(
        returned[best].low > MIN_RECOVERY,
        f"Restoring the concept's subspace at {later_sites[best]} undoes {returned[best]} of the effect.",
        "a lower bound above half",
        sites=[str(site) for site in later_sites],
        returned=[share.value for share in returned],
        returned_low=[share.low for share in returned],
        returned_high=[share.high for share in returned],
    )
