"""Which findings survive when the site is rewritten in another basis, and the model compensates downstream?

Writing h' = hA, with the next layer reading h'A⁻¹, leaves the model's function as it was. A fit made on h' with
matrices (R, W) then edits the original state as (AR, A⁻ᵀW) does, so no copy of the model is needed.
"""

import numpy as np
from scipy.stats import ortho_group

from claimcard.core.arrays import Floats, to_floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.candidates.sources import best_neuron
from claimcard.mechanism.fits import FITS, Fitter
from claimcard.mechanism.interventions import mean_steps
from claimcard.network.edits import Add, RotateThrough
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

SURVIVES = 0.01
SHEAR = 0.8
WIDEST = 4096


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    few = experiment.few
    width = experiment.subspace.width
    if not 1 < width <= WIDEST:
        return not_run(f"The coordinate check takes sites of 2 to {WIDEST} features.")
    if not few.site_has_effect:
        return not_run("The site has no effect to compare between bases.")
    rng = observed.rng("coordinates")
    rotation, other_rotation = ortho_group.rvs(width, size=2, random_state=rng)
    shear = other_rotation * np.exp(rng.normal(0, SHEAR, width)) @ rotation
    neuron = best_neuron(runner, experiment.fitting)
    original = _effects_in(runner, experiment, np.eye(width), neuron)

    def moved_by(basis: Floats) -> dict[str, float]:
        """How far each finding moves, as a share of the site's effect."""
        rewritten = _effects_in(runner, experiment, basis, neuron)
        return {
            name: float(np.linalg.norm(rewritten[name] - original[name]) / np.linalg.norm(few.whole))
            for name in original
        }

    rotated = moved_by(rotation)
    sheared = moved_by(shear)
    lost = ", ".join(name for name, moved in rotated.items() if moved >= SURVIVES) or "none"
    summary = f"A rotation leaves unchanged: {_survivors(rotated)}; but not: {lost}. A shear: {_survivors(sheared)}."

    # A nonlinearity that acts on each unit makes the site's own basis a privileged one.
    nonlinearity = observed.model.nonlinearity_after(experiment.site)
    (symmetry_error,) = changes_in_sigmas(runner, observed, [RotateThrough(experiment.site, rotation)], few.swaps)
    if nonlinearity:
        summary += (
            f" But {nonlinearity} reads this site directly: undoing the rotation after it leaves the output "
            f"{size(symmetry_error):.2f}σ off."
        )
    return measured(
        summary,
        findings=list(original),
        moved_by_rotation=list(rotated.values()),
        moved_by_shear=list(sheared.values()),
        nonlinearity=nonlinearity,
        symmetry_error=size(symmetry_error),
    )


def _survivors(moved: dict[str, float]) -> str:
    return ", ".join(name for name in moved if moved[name] < SURVIVES)


def _effects_in(runner: Runner, experiment: Experiment, basis: Floats, neuron: int) -> dict[str, Floats]:
    """Each finding's change of the output, when it is made in this basis."""
    observed = experiment.observed
    fitting = experiment.fitting
    swaps = experiment.few.swaps
    width = len(basis)
    inverse = np.linalg.inv(basis)
    fitter = Fitter(fitting.states @ basis, fitting.targets.label)
    subspaces = {"whole site": Subspace(np.eye(width), np.eye(width))}
    subspaces |= {name: fitter.fit(name, fitting.targets.values) for name in FITS}
    subspaces[f"unit {neuron}"] = Subspace.units(width, [neuron])

    edits = {}
    for name, subspace in subspaces.items():
        in_original_basis = Subspace(basis @ to_floats(subspace.read), inverse.T @ to_floats(subspace.write))
        edits[name] = fitting.patch(swaps, in_original_basis)
    shift = mean_steps(observed, experiment.site, fitting.split.fit, basis) @ inverse
    edits["added mean shift"] = Add(experiment.site, shift[swaps.contrast] * swaps.signs)
    return dict(zip(edits, changes_in_sigmas(runner, observed, list(edits.values()), swaps), strict=True))
