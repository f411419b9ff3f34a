"""Which findings survive when the site is rewritten in another basis, and the model compensates downstream?

Writing h' = hA, with the next layer reading h'A⁻¹, leaves the model's function as it was. A fit made on h' with
matrices (R, W) then edits the original state as (AR, A⁻ᵀW) does, so no copy of the model is needed.
"""

import numpy as np
from scipy.stats import ortho_group

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import best_unit
from claimcard.causal.shares import NO_EFFECT, size
from claimcard.core.arrays import Floats, to_floats
from claimcard.core.edits import Add
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import FITS, Fitter
from claimcard.models.symmetry import rotated_through_nonlinearity

ORDER, DECISION = 64, "release"
SURVIVES = 0.01
SHEAR = 0.8
WIDEST = 4096


def run(trial: Trial) -> Finding:
    width, rng = trial.candidate.width, trial.rng("coordinates")
    if not 1 < width <= WIDEST:
        return not_run(f"The coordinate check takes sites of 2 to {WIDEST} features.")
    if size(trial.whole[trial.few]) <= NO_EFFECT:
        return not_run("The site has no effect to compare between bases.")
    rotation, other = ortho_group.rvs(width, size=2, random_state=rng)
    shear = other * np.exp(rng.normal(0, SHEAR, width)) @ rotation
    neuron = best_unit(trial)
    original, *rewritten = (_effects(trial, basis, neuron) for basis in (np.eye(width), rotation, shear))
    rotated, sheared = (
        {
            name: float(np.linalg.norm(found[name] - original[name]) / np.linalg.norm(trial.whole[trial.few]))
            for name in found
        }
        for found in rewritten
    )
    survive = [", ".join(name for name, moved in found.items() if moved < SURVIVES) for found in (rotated, sheared)]
    lost = [name for name, moved in rotated.items() if moved >= SURVIVES]
    summary = f"A rotation leaves unchanged: {survive[0]}; but not: {', '.join(lost) or 'none'}. A shear: {survive[1]}."
    rows = trial.moves.rows[trial.few]
    reader, raw = rotated_through_nonlinearity(trial.study.session, trial.site, rotation, rows)
    broken = size((trial.study.outputs.logits(to_floats(raw)) - trial.study.baseline.logits[rows]) / trial.sigma)
    if reader:
        summary += (
            f" But {reader} reads this site directly: undoing the rotation after it leaves the output "
            f"{broken:.2f}σ off."
        )
    return measured(
        summary,
        findings=list(original),
        moved_by_rotation=list(rotated.values()),
        moved_by_shear=list(sheared.values()),
        nonlinearity=reader,
        symmetry_error=broken,
    )


def _effects(trial: Trial, basis: Floats, neuron: int) -> dict[str, Floats]:
    """Each finding's change of the output, when it is made in this basis."""
    study, moves, inverse = trial.study, trial.moves.take(trial.few), np.linalg.inv(basis)
    fitter = Fitter(trial.states[trial.split.fit] @ basis, trial.targets.label)
    subspaces = {"whole site": Subspace(np.eye(len(basis)), np.eye(len(basis)))}
    subspaces |= {name: fitter.fit(name, trial.targets.values) for name in FITS}
    subspaces[f"unit {neuron}"] = Subspace.units(len(basis), [neuron])
    edits = {
        name: trial.patch(Subspace(basis @ to_floats(found.read), inverse.T @ to_floats(found.write)), moves)
        for name, found in subspaces.items()
    }
    shift = study.mean_steps(trial.site, trial.split.fit, basis) @ inverse
    edits["added mean shift"] = Add(trial.site, shift[moves.contrast] * moves.signs)
    return dict(zip(edits, trial.changes(list(edits.values()), moves), strict=True))
