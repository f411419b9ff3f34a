"""Sufficiency: does adding a vector within the candidate, without a donor, reproduce the concept's effect?"""

import numpy as np

from claimcard.core.arrays import to_floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import effect_size
from claimcard.evidence.verdict.levels import movement_exceeds_margin
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.interventions import mean_steps, part_within
from claimcard.network.edits import Add
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    site = experiment.site
    subspace = experiment.subspace
    swaps = experiment.held_out.swaps
    if not subspace.rank:
        return not_run("The candidate is empty.")
    # The natural dose is each contrast's mean activation change on the fitting half, projected onto the candidate.
    natural_steps = part_within(subspace, mean_steps(observed, site, experiment.fitting.split.fit))
    natural = Add(site, natural_steps[swaps.contrast] * swaps.signs)
    # A vector with the norm of a real activation change shows whether the direction can steer the output at all.
    direction = to_floats(subspace.write)[:, 0]
    real_length = np.sqrt((experiment.fitting.steps(swaps) ** 2).sum(1).mean())
    push = Add(site, direction * real_length / np.linalg.norm(direction))

    added, pushed = changes_in_sigmas(runner, observed, [natural, push], swaps)
    added_share = experiment.held_out.share_of(added)
    push_size = observed.baseline.movement(swaps.rows, pushed * observed.share_unit, tests=1)
    return measured(
        f"Adding the natural dose changes the output by {effect_size(added):.2f}σ, "
        f"{added_share} of the site's effect. Adding "
        f"a vector with the norm of a real activation change changes it by {push_size.value:.2f}σ.",
        effect=effect_size(added),
        **added_share.figures("share"),
        push=push_size.value,
        steers=movement_exceeds_margin(push_size, observed.bounds.margins),
    )
