"""The candidate's percentile among random subspaces of matched rank, variance and edit norm. It has no pass mark."""

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import effect_size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.interventions import part_within
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

SUBSPACE_COUNT = 39
DRAWS_PER_SUBSPACE = 8
MIN_DIMENSIONS_PER_RANK = 32  # With fewer, the comparison has no power.


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    fitting = experiment.fitting
    subspace = experiment.subspace
    few = experiment.check_sample
    _, singular_values, axes = fitting.fitter().factors
    if not 0 < subspace.rank < len(singular_values):
        return not_run("The activations have too few dimensions for another subspace of this rank.")

    # Each random subspace is patched at the dose that gives its edit the same norm as the candidate's.
    steps = fitting.steps(few.swaps)
    length = np.linalg.norm(part_within(subspace, steps))
    edits = []
    for other in _matched_for_variance(subspace, singular_values, axes, observed.rng("random subspaces")):
        dose = length / (np.linalg.norm(part_within(other, steps)) or 1)
        edits.append(fitting.patch(few.swaps, other, float(dose)))
    sizes = np.array([effect_size(change) for change in changes_in_sigmas(runner, observed, edits, few.swaps)])

    effect = effect_size(few.within)
    has_power = len(singular_values) >= MIN_DIMENSIONS_PER_RANK * subspace.rank
    caveat = (
        ""
        if has_power
        else f" In {len(singular_values)} dimensions every direction overlaps the candidate, so this test has no power."
    )
    return measured(
        f"The candidate's effect of {effect:.2f}σ exceeds that of {(sizes < effect).mean():.0%} of {SUBSPACE_COUNT} "
        f"matched random subspaces.{caveat}",
        effect=effect,
        percentile=100 * (sizes < effect).mean(),
        control_effects=sizes,
        has_power=has_power,
    )


def _matched_for_variance(
    subspace: Subspace, singular_values: Floats, axes: Floats, rng: np.random.Generator
) -> list[Subspace]:
    """Draw random subspaces of the same rank, in which the activations have about the same variance."""
    scaled_axes = singular_values[:, None] * axes.T

    def spread_in(other: Subspace) -> float:
        return float(np.linalg.norm(part_within(other, scaled_axes)))

    # Weighting the draws towards or away from the leading principal axes covers the whole range of variances.
    relative_scales = np.maximum(singular_values / singular_values[0], 1e-3)[:, None]
    draws = []
    for exponent in rng.uniform(-1, 2, SUBSPACE_COUNT * DRAWS_PER_SUBSPACE):
        directions = axes @ (relative_scales**exponent * rng.normal(size=(len(singular_values), subspace.rank)))
        draws.append(Subspace.orthogonal(np.linalg.qr(directions).Q))
    target = spread_in(subspace)
    return sorted(draws, key=lambda draw: abs(spread_in(draw) - target))[:SUBSPACE_COUNT]
