"""Selectivity: does patching the candidate have little effect between inputs with the same concept value?

A subspace that also carries their other differences is the answer's own direction or the whole activation space, and is
not specific to the concept.
"""

from collections.abc import Sequence

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import NO_EFFECT, bounded_share, effect_size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.diagnostics import same_concept_swaps
from claimcard.network.edits import Patch
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

MAX_SWAPS = 256
MIN_SWAPS = 8


def check(runner: Runner, experiment: Experiment) -> Finding:
    if not experiment.held_out.candidate_has_effect:
        return not_run("The candidate has no effect to compare.")
    swaps = held_out_same_concept_swaps(experiment, min(4 * experiment.observed.effort.check_pairs, MAX_SWAPS))
    if len(swaps) < MIN_SWAPS:
        return not_run("Too few held-out inputs share a value of the concept.")
    whole, within = patch_from_donors(runner, experiment, [None, experiment.subspace], swaps)
    if effect_size(whole) <= NO_EFFECT:
        return not_run("Inputs with the same concept value have no difference at this site that affects the output.")

    other = bounded_share(within, whole, experiment.observed.targets.group[swaps.rows])
    own = experiment.held_out.share
    limit = np.clip(own.value, 0.5, 1) / 2
    return judged(
        -limit < other.low and other.high < limit,
        f"The candidate carries {other} of the site's effect between inputs with the same concept value, and "
        f"{own.value:z.0%} between inputs with different values.",
        f"an interval within ±{limit:.0%}, which is half of the candidate's share of the concept's effect, clipped to "
        "25–50%",
        **other.figures("other_share"),
        limit=limit,
        rows=len(swaps),
    )


def held_out_same_concept_swaps(experiment: Experiment, max_swaps: int) -> Swaps:
    return same_concept_swaps(experiment.observed, experiment.site, experiment.fitting.split.held_out, max_swaps)


def patch_from_donors(
    runner: Runner, experiment: Experiment, subspaces: Sequence[Subspace | None], swaps: Swaps
) -> Floats:
    """`[subspaces, swaps, outputs]`, in σ: the output change when each subspace is patched from the swaps' donors.

    These swaps have donors even without pairs. None means everything that a candidate could carry. On a feature map a
    candidate shifts all positions equally, so None patches the donor's mean over positions. Compared with the donor's
    full map, even the whole layer would look selective.
    """
    site = experiment.site
    whole_site = Patch(site, donors=swaps.towards)
    if site.position is None and experiment.observed.model.at(site).layout.is_map:
        whole_site = Patch(site, experiment.observed.captured[site][swaps.towards])
    edits = [Patch(site, subspace=subspace, donors=swaps.towards) if subspace else whole_site for subspace in subspaces]
    return changes_in_sigmas(runner, experiment.observed, edits, swaps)
