"""Does the effect need a part of the direction that real inputs do not move, or that nothing reads?

A direction can join a feature that the model ignores to a pathway that the data never wakes, and then look like a
mechanism under patching (Makelov et al. 2023). Each part alone does nothing, so each part is patched alone. That
misses a false direction beside a real pathway, whose parts overlap the real one. So the edit must also keep to
directions in which real states vary.
"""

from collections.abc import Callable, Sequence

import numpy as np

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import span
from claimcard.measure.records import Illusion
from claimcard.measure.shares import share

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
