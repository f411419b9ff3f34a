"""Which findings are invariant to a change of basis at the site that the model undoes downstream?

Writing h' = hA, with the next layer reading h'A⁻¹, leaves the model's function unchanged. A fit on h' with matrices
(R, W) then edits the original activations as (AR, A⁻ᵀW) does, so no copy of the model is needed.
"""

import numpy as np
from scipy.stats import ortho_group

from claimcard.core.arrays import Floats, to_floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import effect_size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.candidates.sources import best_neuron
from claimcard.mechanism.fits import FITS, Fitter
from claimcard.mechanism.interventions import mean_steps
from claimcard.network.edits import Add, RotateThrough
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

INVARIANCE_TOLERANCE = 0.01
SHEAR = 0.8
MAX_WIDTH = 4096


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    few = experiment.check_sample
    width = experiment.subspace.width
    if not 1 < width <= MAX_WIDTH:
        return not_run(f"The coordinate check needs a site with 2 to {MAX_WIDTH} features.")
    if not few.site_has_effect:
        return not_run("The site has no effect to compare between bases.")
    rng = observed.rng("coordinates")
    rotation, other_rotation = ortho_group.rvs(width, size=2, random_state=rng)
    shear = other_rotation * np.exp(rng.normal(0, SHEAR, width)) @ rotation
    neuron = best_neuron(runner, experiment.fitting)
    original = _effects_in(runner, experiment, np.eye(width), neuron)

    def changes_in(basis: Floats) -> dict[str, float]:
        """Return how much each finding changes in this basis, as a fraction of the site's effect."""
        rewritten = _effects_in(runner, experiment, basis, neuron)
        return {
            name: float(np.linalg.norm(rewritten[name] - original[name]) / np.linalg.norm(few.whole))
            for name in original
        }

    rotated = changes_in(rotation)
    sheared = changes_in(shear)
    lost = ", ".join(name for name, change in rotated.items() if change >= INVARIANCE_TOLERANCE) or "none"
    summary = (
        f"Unchanged by a rotation: {_invariant_findings(rotated)}. Changed by it: {lost}. Unchanged by a shear: "
        f"{_invariant_findings(sheared)}."
    )

    # An elementwise nonlinearity makes the site's own basis a privileged basis.
    nonlinearity = observed.model.nonlinearity_after(experiment.site)
    (symmetry_error,) = changes_in_sigmas(runner, observed, [RotateThrough(experiment.site, rotation)], few.swaps)
    if nonlinearity:
        summary += (
            f" However, {nonlinearity} is applied directly to this site: undoing the rotation after it changes the "
            f"output by {effect_size(symmetry_error):.2f}σ."
        )
    return measured(
        summary,
        findings=list(original),
        moved_by_rotation=list(rotated.values()),
        moved_by_shear=list(sheared.values()),
        nonlinearity=nonlinearity,
        symmetry_error=effect_size(symmetry_error),
    )


def _invariant_findings(changes: dict[str, float]) -> str:
    return ", ".join(name for name in changes if changes[name] < INVARIANCE_TOLERANCE)


def _effects_in(runner: Runner, experiment: Experiment, basis: Floats, neuron: int) -> dict[str, Floats]:
    """Return the output change of each finding's edit, when the edit is made in this basis."""
    observed = experiment.observed
    fitting = experiment.fitting
    swaps = experiment.check_sample.swaps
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
