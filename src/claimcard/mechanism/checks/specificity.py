"""Specificity: does the edit change the target output more than other outputs, calibration and other concepts?

A real change of the concept may also affect those, so only the excess counts as a side effect of the candidate.
"""

import numpy as np

from claimcard.core.arrays import Floats, to_floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import effect_size
from claimcard.evidence.targets import Targets
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.fits import Fitter
from claimcard.mechanism.interventions import part_within
from claimcard.network.runner import Runner

MIN_EFFECT_RATIO = 2
OTHER_TOKENS = 20


def check(runner: Runner, experiment: Experiment) -> Finding:
    held_out = experiment.held_out
    if not held_out.candidate_has_effect:
        return not_run("The candidate has no effect to compare.")
    target = held_out.main_output
    side_effects = {}
    if held_out.within.shape[1] > 1:
        others = np.arange(held_out.within.shape[1]) != target
        side_effects["other outputs"] = _excess(held_out.within[:, others], held_out.whole[:, others])
    if experiment.observed.model.predicts_next_token:
        side_effects["other tokens"] = _on_other_tokens(runner, experiment, target)
    if experiment.observed.outputs.kind != "value":
        side_effects["calibration"] = _on_calibration(experiment, target)
    side_effects |= _on_other_concepts(experiment)
    if not side_effects:
        return not_run("There is no other output, label or column to compare with. Pass a label, or columns (--by).")

    effect = effect_size(held_out.within)
    worst = max(side_effects, key=side_effects.__getitem__)
    return judged(
        effect >= MIN_EFFECT_RATIO * side_effects[worst],
        f"The target output changes by {effect:.2f}σ. The largest side effect is {side_effects[worst]:.2f}σ, on "
        f"{worst}.",
        "at least twice the largest side effect",
        effect=effect,
        off_target=list(side_effects),
        off_target_effects=list(side_effects.values()),
    )


def _excess(edited: Floats, natural: Floats) -> float:
    return effect_size(np.maximum(abs(edited) - abs(natural), 0))


def _on_other_tokens(runner: Runner, experiment: Experiment, target: int) -> float:
    """Return the side effect on the log-probabilities of the unedited model's likeliest tokens, except answers."""
    swaps = experiment.check_sample.swaps
    fitting = experiment.fitting
    runs = [(), (fitting.patch(swaps, experiment.subspace),), (fitting.patch(swaps, None),)]
    log_probabilities = runner.run(runs, swaps.rows, vocabulary=True).log_softmax(-1)
    likelihood = log_probabilities[0].exp().mean(0)
    tokens = experiment.observed.model.inputs.tokens
    assert tokens is not None
    likelihood[[answer[0] for row in swaps.rows for answer in tokens[row].answers]] = -1
    likeliest = likelihood.topk(min(OTHER_TOKENS, int((likelihood >= 0).sum()))).indices
    unedited, within, whole = to_floats(log_probabilities[..., likeliest]) / experiment.observed.sigma[target]
    return _excess(within - unedited, whole - unedited)


def _on_calibration(experiment: Experiment, target: int) -> float:
    """Return the rescaling of the logits in the part of the change that the site's effect does not explain."""
    held_out = experiment.held_out
    observed = experiment.observed
    unexplained = (held_out.within - held_out.share.value * held_out.whole)[:, target]
    logits = observed.logits[held_out.swaps.rows, target] / observed.sigma[target]
    # The root mean square of the projection of `unexplained` onto the logits.
    return float(abs(unexplained @ logits) / (np.linalg.norm(logits) * np.sqrt(len(logits)) or 1))


def _on_other_concepts(experiment: Experiment) -> dict[str, float]:
    """Return the side effect on a probe for the label and for each named column, in that probe's own σ."""
    observed = experiment.observed
    fitting = experiment.fitting
    steps = fitting.steps(experiment.held_out.swaps)
    # These probes are fitted within concept values, so that they do not decode the concept itself.
    fitter = Fitter(fitting.states, fitting.targets.categories)
    side_effects = {}
    for column in observed.columns():
        if len(column.values) < 2:
            continue
        values = Targets.of(column, None, None).values[fitting.split.fit]
        read = to_floats(fitter.fit("probe", values).read)
        if read.size:
            read = read / (experiment.states @ read).std(0)
            side_effects[f"a probe for {column.name!r}"] = _excess(
                part_within(experiment.subspace, steps) @ read, steps @ read
            )
    return side_effects
