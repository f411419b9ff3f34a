"""Does the effect need a part of the direction that real inputs do not move, or that nothing reads?"""

from collections.abc import Sequence

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import Illusion
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import patch_each
from claimcard.mechanism.diagnostics import GRADIENT_ROWS, LEAST_KEPT, MOST_STRETCH, illusion_test, output_gradients
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace


def check(runner: Runner, experiment: Experiment) -> Finding:
    if not experiment.few.candidate_has_effect:
        return not_run("The candidate has no effect to explain.")
    changes: list[Floats] = []
    found = illusion_of(runner, experiment, experiment.subspace, changes)
    full, *parts = changes
    moved, *read = [experiment.few.share_of(part, full) for part in parts]
    figures = {"stretch": found.stretch, **moved.figures("moved")}
    if read:
        figures |= read[0].figures("read")
    elif found.moved >= LEAST_KEPT and found.stretch <= MOST_STRETCH:
        return not_run("The model gives no gradients here, so what it reads of the candidate could not be tested.")
    reading = f"the part that the model reads keeps {read[0]}" if read else "the model has no gradients"
    return judged(
        found.passed,
        f"The part that real inputs move keeps {moved} of the effect, and {reading}. Measured in the "
        f"states' own spread, the edit is {found.stretch:.1f} times as long as a real change.",
        f"each part keeps at least half, and the edit is at most {MOST_STRETCH} times as long",
        **figures,
    )


def illusion_of(
    runner: Runner, experiment: Experiment, subspace: Subspace, changes: list[Floats] | None = None
) -> Illusion:
    """The test of a subspace at the experiment's site. `changes` receives those of the subspace and of its parts."""
    observed = experiment.observed
    fitting = experiment.fitting
    few = experiment.few
    most_moved_output = int((few.within**2).mean(0).argmax())
    rows = observed.rng("gradient rows").permutation(fitting.split.fit)[:GRADIENT_ROWS]
    weights = observed.outputs.raw_weights(most_moved_output)
    gradients = output_gradients(runner, experiment.site, fitting.width, rows, weights)

    def patched(subspaces: Sequence[Subspace]) -> Floats:
        found = patch_each(runner, fitting, subspaces, few.swaps)
        if changes is not None:
            changes.extend(found)
        return found

    steps = fitting.steps(), fitting.steps(experiment.held_out.swaps)
    return illusion_test(subspace, patched, fitting.states, steps, gradients)
