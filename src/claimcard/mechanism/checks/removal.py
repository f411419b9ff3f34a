"""Necessity: how much of the concept's effect remains after the candidate is erased?"""

from claimcard.evidence.card.findings import Finding, measured
from claimcard.evidence.records import effect_size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.network.edits import Erase
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    held_out = experiment.held_out
    erase = Erase(experiment.site, experiment.subspace)
    swap = experiment.fitting.patch(held_out.swaps, None)
    erased, swapped_and_erased = changes_in_sigmas(runner, experiment.observed, [erase, (swap, erase)], held_out.swaps)
    summary = f"Erasing the candidate changes the output by {effect_size(erased):.2f}σ"
    if not held_out.site_has_effect:
        return measured(f"{summary}. The concept has no effect here to remove.", effect=effect_size(erased), left=None)
    left = held_out.share_of(swapped_and_erased - erased)
    return measured(
        f"{summary}, and leaves {left} of the site's effect.", effect=effect_size(erased), **left.figures("left")
    )
