"""Does the effect need a part of the direction that real inputs do not move, or that nothing reads?

A direction can join a feature that the model ignores to a pathway that the data never wakes, and then look like a
mechanism under patching (Makelov et al. 2023). Each part alone does nothing, so each part is patched alone. That
misses a false direction beside a real pathway, whose parts overlap the real one. So the edit must also keep to
directions in which real states vary.
"""

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import NO_EFFECT, Trial, share, size
from claimcard.core.arrays import Floats, to_floats
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import span
from claimcard.models.gradients import output_gradients

ORDER, DECISION = 56, "release"
ENERGY = 0.99
LEAST_KEPT = 0.5
GRADIENT_ROWS = 32
MOST_STRETCH = 3
LEAST_VARIANCE = 1e-4


def run(trial: Trial) -> Finding:
    study, full = trial.study, trial.carried[trial.few]
    if size(full) <= NO_EFFECT:
        return not_run("The candidate has no effect to explain.")

    spaces = {"moved": study.steps(trial.site, trial.fitting_moves(512))}
    rows = trial.rng("gradient rows").permutation(trial.split.fit)[:GRADIENT_ROWS]
    weights = study.outputs.raw_weights(int((full**2).mean(0).argmax()))
    if (gradients := output_gradients(study.session, trial.site, rows, weights)) is not None:
        spaces["read"] = gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1e-300)
    changes = trial.patched([_part_within(trial.candidate, vectors) for vectors in spaces.values()])
    kept = {name: share(change, full) for name, change in zip(spaces, changes, strict=True)}
    read = (
        f"the part that the model reads keeps {kept['read']:z.0%}" if "read" in kept else "the model has no gradients"
    )
    stretch = _stretch(trial)
    return judged(
        min(kept.values()) >= LEAST_KEPT and stretch <= MOST_STRETCH,
        f"The part that real inputs move keeps {kept['moved']:z.0%} of the effect, and {read}. Measured in the "
        f"states' own spread, the edit is {stretch:.1f} times as long as a real change.",
        f"each part keeps at least half, and the edit is at most {MOST_STRETCH} times as long",
        stretch=stretch,
        **kept,
    )


def _stretch(trial: Trial) -> float:
    """The Mahalanobis length of the candidate's edits, over that of the real changes."""
    states = trial.states[trial.split.fit]
    _, sizes, axes = np.linalg.svd(states - states.mean(0), full_matrices=False)
    floor = LEAST_VARIANCE * (sizes**2).mean()

    def square(steps: Floats) -> float:
        inside = steps @ axes.T
        return float((inside**2 / (sizes**2 + floor)).sum() + ((steps - inside @ axes) ** 2).sum() / floor)

    steps = trial.study.steps(trial.site, trial.moves)
    return float(np.sqrt(square(trial.part(steps)) / square(steps))) if floor and steps.any() else 0.0


def _part_within(candidate: Subspace, vectors: Floats) -> Subspace:
    """The candidate's projection on the space that holds nearly all of the vectors."""
    _, sizes, axes = np.linalg.svd(vectors, full_matrices=False)
    axes = axes[np.cumsum(sizes**2) - sizes**2 < ENERGY * (sizes**2).sum()]
    basis = span(axes.T @ (axes @ span(to_floats(candidate.write), 0)), 1e-4)
    return Subspace(basis, basis)
