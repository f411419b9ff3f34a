"""Is one unit privileged: selectively necessary, and not replaceable by other directions?"""

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import best_unit
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.edits import Erase, Rescue
from claimcard.core.subspace import Subspace

ORDER, DECISION = 65, "release"
HALF = 0.5


def run(trial: Trial) -> Finding:
    moves, whole = trial.moves.take(trial.few), trial.whole[trial.few]
    if size(whole) <= NO_EFFECT:
        return not_run("The site has no effect for a unit to carry.")
    neuron = best_unit(trial)
    own = Subspace.units(trial.candidate.width, [neuron], trial.fitter.centre)
    erase, change = Erase(trial.site, own), trial.patch(None, moves)
    erased, moved, elsewhere = trial.changes([erase, (change, erase), (change, Rescue(trial.site, own))], moves)
    left, replaced = share(moved - erased, whole), share(elsewhere, whole)
    # Erasing only the concept would leave each output half way to its partner's.
    harm = size(erased - whole / 2)
    privileged = left < HALF and replaced < HALF and harm < HALF * size(whole)
    return measured(
        f"Unit {neuron}, the best alone, is {'' if privileged else 'not '}privileged: erasing it leaves {left:z.0%} of "
        f"the effect and disturbs the rest of the output by {harm:.2f}σ, and all other directions carry "
        f"{replaced:z.0%}.",
        unit=neuron,
        left=left,
        harm=harm,
        replaced=replaced,
        privileged=privileged,
    )
