"""Redundant pathways: do erasures that have little effect separately have a large effect together?"""

import numpy as np

from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import NO_EFFECT, effect_size
from claimcard.mechanism.candidates.experiment import Experiment, fit_at_sites
from claimcard.mechanism.interventions import logits_under
from claimcard.network.edits import Erase
from claimcard.network.runner import Runner

MAX_SITES = 16


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    swaps = experiment.check_sample.swaps
    other_sites = [site for site in observed.sites if site != experiment.site][-MAX_SITES:]
    if not (observed.is_paired and other_sites):
        return not_run("Joint edits need pairs and more than one site.")
    erasures = [Erase(experiment.site, experiment.subspace)]
    erasures += map(Erase, other_sites, fit_at_sites(runner, experiment, other_sites))

    # Measure the input effect with no erasure, with each erasure alone, and with all of them.
    both_members = np.append(swaps.rows, swaps.towards)
    logits = logits_under(runner, observed, [(), *erasures, tuple(erasures)], both_members) / observed.share_unit
    intact, *erased = logits[:, len(swaps) :] - logits[:, : len(swaps)]
    if effect_size(intact) <= NO_EFFECT:
        return not_run("The concept has no effect for any set of edits to remove.")
    *left_alone, left_together = [experiment.check_sample.share_of(effect, intact) for effect in erased]
    return measured(
        f"Erasing the candidate here leaves {left_alone[0]} of the input effect, and erasing a candidate at all "
        f"{len(erasures)} sites together leaves {left_together}.",
        **left_alone[0].figures("left_here"),
        left_alone=[left.value for left in left_alone],
        **left_together.figures("left_together"),
    )
