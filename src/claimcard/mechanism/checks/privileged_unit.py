"""Is one unit privileged: selectively necessary, and not replaceable by other directions?"""

from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import effect_size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.candidates.sources import best_neuron
from claimcard.network.edits import Edit, Erase, Rescue, Run
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

MAX_FRACTION = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    site = experiment.site
    fitting = experiment.fitting
    few = experiment.check_sample
    if not few.site_has_effect:
        return not_run("The site has no effect for a unit to carry.")
    neuron = best_neuron(runner, fitting)
    unit = Subspace.units(fitting.width, [neuron], fitting.states.mean(0))
    erase = Erase(site, unit)
    swap = fitting.patch(few.swaps, None)
    runs: list[Edit | Run] = [erase, (swap, erase), (swap, Rescue(site, unit))]
    erased, swapped_and_erased, without_unit = changes_in_sigmas(runner, experiment.observed, runs, few.swaps)

    left = few.share_of(swapped_and_erased - erased)
    replaced = few.share_of(without_unit)
    # An erasure that removed only the concept would put each output halfway to its partner's.
    harm = effect_size(erased - few.whole / 2)
    privileged = (
        left.value < MAX_FRACTION and replaced.value < MAX_FRACTION and harm < MAX_FRACTION * effect_size(few.whole)
    )
    return measured(
        f"Unit {neuron}, the best single unit, is {'' if privileged else 'not '}privileged: erasing it leaves {left} "
        f"of the effect and has a side effect of {harm:.2f}σ on the output, and all other directions carry {replaced}.",
        unit=neuron,
        **left.figures("left"),
        harm=harm,
        **replaced.figures("replaced"),
        privileged=privileged,
    )
