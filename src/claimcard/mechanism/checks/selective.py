"""Does the candidate leave other differences alone? It is patched between inputs that share the concept.

A subspace that carries those differences too is the answer's own direction, or the whole state, and not the concept's.
"""

from collections.abc import Sequence

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import NO_EFFECT, bounded_share, size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.diagnostics import same_concept_swaps
from claimcard.network.edits import Patch
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

MOST_SWAPS = 256
FEWEST_SWAPS = 8


def check(runner: Runner, experiment: Experiment) -> Finding:
    if not experiment.held_out.candidate_has_effect:
        return not_run("The candidate has no effect to compare.")
    swaps = other_differences(experiment, min(4 * experiment.observed.effort.few, MOST_SWAPS))
    if len(swaps) < FEWEST_SWAPS:
        return not_run("Too few held-out inputs share a value of the concept.")
    whole, within = patch_between(runner, experiment, [None, experiment.subspace], swaps)
    if size(whole) <= NO_EFFECT:
        return not_run("Inputs that share the concept do not differ here in anything that reaches the output.")

    other = bounded_share(within, whole, experiment.observed.targets.group[swaps.rows])
    own = experiment.held_out.share
    limit = np.clip(own.value, 0.5, 1) / 2
    return judged(
        -limit < other.low and other.high < limit,
        f"Between inputs that share the concept it carries {other} of the site's effect, beside {own.value:z.0%} "
        "where the concept changes.",
        f"an interval within ±{limit:.0%}, which is half of its share of the concept's effect, kept to 25–50%",
        **other.figures("other_share"),
        limit=limit,
        rows=len(swaps),
    )


def other_differences(experiment: Experiment, most: int) -> Swaps:
    return same_concept_swaps(experiment.observed, experiment.site, experiment.fitting.split.held_out, most)


def patch_between(runner: Runner, experiment: Experiment, subspaces: Sequence[Subspace | None], swaps: Swaps) -> Floats:
    """`[subspaces, swaps, outputs]`, in σ. These swaps have donors, with pairs or without.

    None stands for all that any candidate could carry. On a feature map a candidate shifts all positions alike, so
    that is the donor's mean over positions. Beside the donor's whole map, even the whole layer would look selective.
    """
    site = experiment.site
    everything = Patch(site, donors=swaps.towards)
    if site.position is None and experiment.observed.model.at(site).layout.is_map:
        everything = Patch(site, experiment.observed.captured[site][swaps.towards])
    edits = [Patch(site, subspace=each, donors=swaps.towards) if each else everything for each in subspaces]
    return changes_in_sigmas(runner, experiment.observed, edits, swaps)
