"""Illusion test: does the effect need a component that real inputs do not vary, or that the model does not read?"""

from collections.abc import Sequence

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import Illusion
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import patch_each
from claimcard.mechanism.diagnostics import (
    GRADIENT_ROWS,
    MAX_STRETCH,
    MIN_RETAINED_SHARE,
    illusion_test,
    output_gradients,
)
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace


def check(runner: Runner, experiment: Experiment) -> Finding:
    if not experiment.check_sample.candidate_has_effect:
        return not_run("The candidate has no effect to explain.")
    changes: list[Floats] = []
    result = run_illusion_test(runner, experiment, experiment.subspace, changes)
    full, *parts = changes
    moved, *read = [experiment.check_sample.share_of(part, full) for part in parts]
    figures = {"stretch": result.stretch, **moved.figures("moved")}
    if read:
        figures |= read[0].figures("read")
    elif result.moved >= MIN_RETAINED_SHARE and result.stretch <= MAX_STRETCH:
        return not_run("The model has no gradients at this site, so the component that it reads could not be tested.")
    reading = f"the component that the model reads retains {read[0]}" if read else "the model has no gradients"
    return judged(
        result.passed,
        f"The component that real inputs vary retains {moved} of the effect, and {reading}. The edit's Mahalanobis "
        f"length is {result.stretch:.1f} times that of a real change.",
        f"each component retains at least half, and the edit is at most {MAX_STRETCH} times as long as a real change",
        **figures,
    )


def run_illusion_test(
    runner: Runner, experiment: Experiment, subspace: Subspace, changes: list[Floats] | None = None
) -> Illusion:
    """Run the illusion test on a subspace at the experiment's site.

    The output changes of the subspace and of its components are appended to `changes`, if it is given.
    """
    observed = experiment.observed
    fitting = experiment.fitting
    few = experiment.check_sample
    rows = observed.rng("gradient rows").permutation(fitting.split.fit)[:GRADIENT_ROWS]
    weights = observed.outputs.raw_weights(few.main_output)
    gradients = output_gradients(runner, experiment.site, fitting.width, rows, weights)

    def patched(subspaces: Sequence[Subspace]) -> Floats:
        effects = patch_each(runner, fitting, subspaces, few.swaps)
        if changes is not None:
            changes.extend(effects)
        return effects

    steps = fitting.steps(), fitting.steps(experiment.held_out.swaps)
    return illusion_test(subspace, patched, fitting.states, steps, gradients)
