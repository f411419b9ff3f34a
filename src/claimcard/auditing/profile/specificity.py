"""Does the target move more than other outputs, calibration and other concepts?

A real change of the concept may move those too. Only what the candidate moves beyond that is held against it.
"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.arrays import Floats, to_floats
from claimcard.geometry.fits import Fitter
from claimcard.geometry.targets import Targets
from claimcard.models.features import next_token_scores

ORDER, DECISION = 53, "release"
TIMES = 2
OTHER_TOKENS = 20


def run(trial: Trial) -> Finding:
    target = int((trial.carried**2).mean(0).argmax())
    effect = size(trial.carried)
    if effect <= NO_EFFECT:
        return not_run("The candidate has no effect to compare.")
    others = {**_other_outputs(trial, target), **_calibration(trial, target), **_other_concepts(trial)}
    if not others:
        return not_run("There is no other output, label or column to compare with. Pass a label, or columns (--by).")
    worst = max(others, key=lambda name: others[name])
    return judged(
        effect >= TIMES * others[worst],
        f"The target moves by {effect:.2f}σ. The largest side effect is {others[worst]:.2f}σ, on {worst}.",
        "twice any side effect",
        effect=effect,
        off_target=list(others),
        off_target_effects=list(others.values()),
    )


def _excess(edited: Floats, natural: Floats) -> float:
    return size(np.maximum(abs(edited) - abs(natural), 0))


def _other_outputs(trial: Trial, target: int) -> dict[str, float]:
    found = {}
    if trial.carried.shape[1] > 1:
        found["other outputs"] = _excess(np.delete(trial.carried, target, 1), np.delete(trial.whole, target, 1))
    moves = trial.moves.take(trial.few)
    runs = [(), (trial.patch(trial.candidate, moves),), (trial.patch(None, moves),)]
    if (scores := next_token_scores(trial.study.session, runs, moves.rows, OTHER_TOKENS)) is not None:
        found["other tokens"] = _excess(*(scores[1:] - scores[0]) / trial.sigma[target])
    return found


def _calibration(trial: Trial, target: int) -> dict[str, float]:
    """The rescaling of logits in what the site's own effect does not explain."""
    if trial.study.outputs.kind == "value":
        return {}
    extra = (trial.carried - share(trial.carried, trial.whole) * trial.whole)[:, target]
    logits = trial.study.baseline.logits[trial.moves.rows, target] / trial.sigma[target]
    return {"calibration": float(abs(extra @ logits) / (np.linalg.norm(logits) * np.sqrt(len(logits)) or 1))}


def _other_concepts(trial: Trial) -> dict[str, float]:
    """How far the edit moves a probe for the label and for each named column, in that probe's own σ."""
    study, found = trial.study, {}
    steps, concept = (
        study.steps(trial.site, trial.moves),
        np.unique(trial.targets.classes, axis=0, return_inverse=True)[1],
    )
    fitter = Fitter(trial.states[trial.split.fit], concept.ravel())
    for column in study.columns():
        if len(column.values) > 1:
            read = to_floats(fitter.fit("probe", Targets.of(column, None, None).values[trial.split.fit]).read)
            if read.size:
                read = read / (trial.states @ read).std(0)
                found[f"a probe for {column.name!r}"] = _excess(trial.part(steps) @ read, steps @ read)
    return found
