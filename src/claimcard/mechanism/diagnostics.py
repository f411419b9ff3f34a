"""Does the effect need a part of the direction that real inputs do not move, or that nothing reads?

A direction can join a feature that the model ignores to a pathway that the data never wakes, and then look like a
mechanism under patching (Makelov et al. 2023). Each part alone does nothing, so each part is patched alone. That
misses a false direction beside a real pathway, whose parts overlap the real one. So the edit must also keep to
directions in which real states vary.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, ModelError
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import codes, within
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.probes import PENALTIES, best_auc, ridge
from claimcard.evidence.records import Illusion, share
from claimcard.mechanism.fits import span
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add
from claimcard.network.forward import ROWS_AT_ONCE, NoGradientError, differentiating
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

ENERGY = 0.99
LEAST_KEPT = 0.5
GRADIENT_ROWS = 32
MOST_STRETCH = 3
LEAST_VARIANCE = 1e-4


def illusion_test(
    candidate: Subspace,
    patched: Callable[[Sequence[Subspace]], Floats],
    states: Floats,
    steps: tuple[Floats, Floats],
    gradients: Floats | None,
) -> Illusion:
    """
    Args:
        patched: The change of the outputs under a patch of each subspace, on held-out examples.
        states: The states that the candidate was fitted on.
        steps: Real changes of the state: among those states, and among held-out ones.
        gradients: The output's gradients to the state, if the model has any. Without them the test cannot pass.
    """
    spaces = [steps[0]]
    if gradients is not None:
        spaces.append(gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1e-300))
    full, *parts = patched([candidate, *(_part_within(candidate, vectors) for vectors in spaces)])
    kept = [share(part, full) for part in parts]
    stretch = _stretch(candidate, states, steps[1])
    return Illusion(
        moved=kept[0],
        read=None if gradients is None else kept[1],
        stretch=stretch,
        passed=gradients is not None and min(kept) >= LEAST_KEPT and stretch <= MOST_STRETCH,
    )


def _stretch(candidate: Subspace, states: Floats, steps: Floats) -> float:
    """The Mahalanobis length of the candidate's edits, over that of the real changes."""
    _, sizes, axes = np.linalg.svd(states - states.mean(0), full_matrices=False)
    floor = LEAST_VARIANCE * (sizes**2).mean()

    def square(steps: Floats) -> float:
        inside = steps @ axes.T
        return float((inside**2 / (sizes**2 + floor)).sum() + ((steps - inside @ axes) ** 2).sum() / floor)

    part = steps @ to_floats(candidate.read) @ to_floats(candidate.write).T
    return float(np.sqrt(square(part) / square(steps))) if floor and steps.any() else 0.0


def _part_within(candidate: Subspace, vectors: Floats) -> Subspace:
    """The candidate's projection on the space that holds nearly all of the vectors."""
    _, sizes, axes = np.linalg.svd(vectors, full_matrices=False)
    axes = axes[np.cumsum(sizes**2) - sizes**2 < ENERGY * (sizes**2).sum()]
    basis = span(axes.T @ (axes @ span(to_floats(candidate.write), 0)), 1e-4)
    return Subspace(basis, basis)


# MERGED: What the rest of a model reads from a site: the gradient of its output to the state.


def output_gradients(runner: Runner, site: Site, width: int, rows: Indices, weights: Floats) -> Floats | None:
    """`[rows, width]`: the gradient of a weighted sum of the outputs to a shift of the state. None if there is none."""
    parts = []
    for batch in np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE)):
        shift = torch.zeros(len(batch), width, requires_grad=True)
        try:
            with torch.enable_grad(), differentiating(remedy=""):
                outputs = runner.run([(Add(site, shift),)], batch)
                (gradient,) = torch.autograd.grad((outputs * torch.from_numpy(weights)).sum(), shift)
        except (NoGradientError, ModelError):  # The same inputs ran without gradients, so it is these that fail.
            return None
        parts.append(gradient)
    gradients = to_floats(torch.cat(parts))
    return gradients if np.isfinite(gradients).all() and gradients.any() else None


# MERGED: How far edited states lie from real ones.


class Reachability(NamedTuple):
    """Distances to the nearest reference state: of real states, and of the same states once edited."""

    natural: Floats
    edited: Floats
    limit: float
    reachable: bool


def reachability(reference: Floats, real: Floats, edited: Floats) -> Reachability:
    """The reference comes from other groups, so that no state finds itself or its own partner."""
    from sklearn.metrics import pairwise_distances_argmin_min  # Slow to import, and most audits skip this.

    centre = reference.mean(0)  # Distances are more exact near the origin.
    _, natural_distances = pairwise_distances_argmin_min(real - centre, reference - centre)
    _, edited_distances = pairwise_distances_argmin_min(edited - centre, reference - centre)
    limit = float(np.percentile(natural_distances, 95))
    rounding = 1e-4 * np.linalg.norm(reference.std(0))
    return Reachability(
        natural_distances, edited_distances, limit, bool(np.median(edited_distances) <= limit + rounding)
    )


# MERGED: Swaps between inputs that share the concept's value and differ otherwise. A concept's own subspace ignores them.


QUANTILES = 16  # A number has the same value, for this purpose, within one of so many equal parts.


def same_concept_swaps(observed: ObservedStates, site: Site, rows: Indices, most: int) -> Swaps:
    """Up to so many of these rows, each with another of them as its donor."""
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
    kept = np.sort(rng.permutation(np.flatnonzero(donors != rows))[:most])
    contrast = np.zeros(len(kept), dtype=np.intp)
    return Swaps(rows[kept], donors[kept], contrast, contrast == 0, kept, [("a value", "the same value")])


# MERGED: A probe that is fitted on some rows and scored on others.


LEAST_AUC = 0.6


class Transfer(NamedTuple):
    """The AUC within labels with its 95% interval, beside that for shuffled values. `scores` has every row's."""

    auc: float
    low: float
    high: float
    shuffled_auc: float
    scores: Floats

    @property
    def is_decodable(self) -> bool:
        return self.auc > LEAST_AUC and self.low > max(0.5, self.shuffled_auc)


def transfer(
    observed: ObservedStates, features: Floats, train: Indices, test: Indices, penalty: float
) -> Transfer | None:
    """With one feature, training only sets the sign. None if the test rows have one concept value in each label."""
    targets = observed.targets
    shuffled = targets.shuffled(observed.rng("shuffled probe"))
    features = features if features.size else np.zeros((len(features), 1))
    label = targets.take(train).label
    values = np.hstack([targets.values, shuffled.values])[train]
    scores = ridge(within(label, features[train]), within(label, values), features)[PENALTIES.searchsorted(penalty)]
    real, control = np.split(scores, 2, axis=1)
    try:
        auc, low, high = best_auc(real[test], targets.take(test))
        shuffled_auc, _, _ = best_auc(control[test], shuffled.take(test))
    except InputError:
        return None
    return Transfer(auc, low, high, shuffled_auc, real)
