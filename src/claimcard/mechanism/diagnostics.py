"""Diagnostics for a subspace: the illusion test, reachability, same-concept swaps and held-out probes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from claimcard.core import linalg
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, ModelError
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import codes, within
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.probes import PENALTIES, best_auc, ridge
from claimcard.evidence.records import Illusion, share
from claimcard.mechanism.fits import span
from claimcard.mechanism.interventions import part_within
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add
from claimcard.network.forward import BACKWARD_BATCH_SIZE, NoGradientError, wrap_backward_errors
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

EXPLAINED_ENERGY = 0.99  # The fraction of some vectors' squared norm that their leading principal axes must hold.
MIN_RETAINED_SHARE = 0.5
GRADIENT_ROWS = 32
MAX_STRETCH = 3
MIN_VARIANCE = 1e-4

QUANTILES = 16  # Values of a numeric concept count as equal if they fall in the same quantile bin.

MIN_AUC = 0.6
DECODABLE_PASS_MARK = f"AUC above {MIN_AUC}, with a lower bound above both 0.5 and the AUC for shuffled labels"


def illusion_test(
    candidate: Subspace,
    patched: Callable[[Sequence[Subspace]], Floats],
    states: Floats,
    steps: tuple[Floats, Floats],
    gradients: Floats | None,
) -> Illusion:
    """Test whether a patch's effect needs a component that real inputs do not vary, or that the model does not read.

    A direction can connect a feature that the model ignores to a dormant pathway, and then look like a mechanism under
    patching (Makelov et al. 2023). Neither component has an effect alone, so each is patched separately. That misses an
    illusory direction whose components overlap a real pathway, so the edit must also stay within the directions in
    which real activations vary.

    Args:
        patched: Returns the change in the outputs under a patch of each subspace, on held-out examples.
        states: The activations that the candidate was fitted on.
        steps: Real activation changes, on the fitting rows and on the held-out rows.
        gradients: The output's gradients with respect to the activations, or None. Without them the test cannot pass.
    """
    spaces = [steps[0]]
    if gradients is not None:
        spaces.append(gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1e-300))
    full, *parts = patched([candidate, *(_project_onto_span(candidate, vectors) for vectors in spaces)])
    retained = [share(part, full) for part in parts]
    stretch = _stretch(candidate, states, steps[1])
    return Illusion(
        moved=retained[0],
        read=None if gradients is None else retained[1],
        stretch=stretch,
        passed=gradients is not None and min(retained) >= MIN_RETAINED_SHARE and stretch <= MAX_STRETCH,
    )


def _stretch(candidate: Subspace, states: Floats, steps: Floats) -> float:
    """Return the Mahalanobis length of the candidate's edits, relative to that of the real changes."""
    _, singular_values, axes = np.linalg.svd(states - states.mean(0), full_matrices=False)
    regulariser = MIN_VARIANCE * (singular_values**2).mean()

    def squared_length(steps: Floats) -> float:
        inside = steps @ axes.T
        return float(
            (inside**2 / (singular_values**2 + regulariser)).sum() + ((steps - inside @ axes) ** 2).sum() / regulariser
        )

    part = part_within(candidate, steps)
    return float(np.sqrt(squared_length(part) / squared_length(steps))) if regulariser and steps.any() else 0.0


def _project_onto_span(candidate: Subspace, vectors: Floats) -> Subspace:
    """Project the candidate onto the leading principal axes of the vectors."""
    _, singular_values, axes = np.linalg.svd(vectors, full_matrices=False)
    axes = axes[np.cumsum(singular_values**2) - singular_values**2 < EXPLAINED_ENERGY * (singular_values**2).sum()]
    basis = span(axes.T @ (axes @ span(to_floats(candidate.write), 0)), 1e-4)
    return Subspace(basis, basis)


def output_gradients(runner: Runner, site: Site, width: int, rows: Indices, weights: Floats) -> Floats | None:
    """`[rows, width]`: the gradient of a weighted sum of the outputs with respect to the site. None if unavailable."""
    parts = []
    for batch in np.array_split(rows, math.ceil(len(rows) / BACKWARD_BATCH_SIZE)):
        shift = torch.zeros(len(batch), width, requires_grad=True)
        try:
            with torch.enable_grad(), wrap_backward_errors(remedy=""):
                outputs = runner.run([(Add(site, shift),)], batch)
                (gradient,) = torch.autograd.grad((outputs * torch.from_numpy(weights)).sum(), shift)
        except (NoGradientError, ModelError):  # The same inputs ran without gradients, so gradients are the cause.
            return None
        parts.append(gradient)
    gradients = to_floats(torch.cat(parts))
    return gradients if np.isfinite(gradients).all() and gradients.any() else None


class Reachability(NamedTuple):
    """Distances to the nearest reference activation, before (`natural`) and after the edit."""

    natural: Floats
    edited: Floats
    limit: float
    reachable: bool


def reachability(reference: Floats, real: Floats, edited: Floats) -> Reachability:
    """Measure how far edited activations lie from real ones.

    `reference` must come from other groups, so that no row is matched with itself or its partner.
    """
    from sklearn.metrics import pairwise_distances_argmin_min  # Slow to import, and most audits skip this.

    centre = reference.mean(0)  # Distances are more accurate near the origin.
    _, natural_distances = pairwise_distances_argmin_min(real - centre, reference - centre)
    _, edited_distances = pairwise_distances_argmin_min(edited - centre, reference - centre)
    limit = float(np.percentile(natural_distances, 95))
    rounding = 1e-4 * np.linalg.norm(reference.std(0))
    return Reachability(
        natural_distances, edited_distances, limit, bool(np.median(edited_distances) <= limit + rounding)
    )


def same_concept_swaps(observed: ObservedStates, site: Site, rows: Indices, max_swaps: int) -> Swaps:
    """Pair up to `max_swaps` of the rows with donors that have the same concept value.

    A subspace that is specific to the concept has no effect when it is patched between such rows.
    """
    stratum = observed.examples.concept.codes[rows]
    if observed.examples.numeric:
        numbers = observed.targets.values[rows, 0]
        stratum = np.digitize(numbers, np.quantile(numbers, np.linspace(0, 1, QUANTILES + 1)[1:-1]))
    if needs_equal_sizes(site):
        stratum = codes(stratum + (stratum.max() + 1) * observed.model.inputs.shapes[rows])

    rng = observed.rng("same concept")
    donors = rows.copy()
    for value in np.unique(stratum):
        ring = rng.permutation(np.flatnonzero(stratum == value))
        donors[ring] = rows[np.roll(ring, 1)]
    selected = np.sort(rng.permutation(np.flatnonzero(donors != rows))[:max_swaps])
    contrast = np.zeros(len(selected), dtype=np.intp)
    return Swaps(rows[selected], donors[selected], contrast, contrast == 0, selected, [("a value", "the same value")])


class HeldOutProbe(NamedTuple):
    """A probe's held-out AUC within labels, its 95% interval, and the AUC for shuffled concept values.

    `scores` holds the probe's output for every row.
    """

    auc: float
    low: float
    high: float
    shuffled_auc: float
    scores: Floats

    @property
    def is_decodable(self) -> bool:
        return self.auc > MIN_AUC and self.low > max(0.5, self.shuffled_auc)


def held_out_probe(
    observed: ObservedStates, features: linalg.Matrix, train: Indices, test: Indices, penalty: float
) -> HeldOutProbe | None:
    """Fit a ridge probe on `train` and score it on `test`. With one feature, only the sign is fitted.

    Returns None if the test rows have a single concept value in each label.
    """
    targets = observed.targets
    shuffled = targets.shuffled(observed.rng("shuffled probe"))
    features = features if features.shape[1] else np.zeros((len(features), 1))
    label = targets.take(train).label
    values = np.hstack([targets.values, shuffled.values])[train]
    centred = linalg.within(label, linalg.placed(features[train]))
    scores = ridge(centred, within(label, values), features)[PENALTIES.searchsorted(penalty)]
    real, control = np.split(scores, 2, axis=1)
    try:
        auc, low, high = best_auc(real[test], targets.take(test))
        shuffled_auc, _, _ = best_auc(control[test], shuffled.take(test))
    except InputError:
        return None
    return HeldOutProbe(auc, low, high, shuffled_auc, real)
