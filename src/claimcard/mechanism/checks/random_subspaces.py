"""Where does the candidate stand among random subspaces of its rank, variance and edit norm? This decides nothing."""

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.records import size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.mechanism.interventions import part_within
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

COUNT = 39
DRAWS_FOR_EACH = 8
LEAST_ROOM = 32  # Dimensions for each of the candidate's own.


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    fitting = experiment.fitting
    subspace = experiment.subspace
    few = experiment.few
    _, spreads, axes = fitting.fitter().factors
    if not 0 < subspace.rank < len(spreads):
        return not_run("The states leave no room for another subspace of this rank.")

    # Each random subspace is patched at the dose that makes its edit as long as the candidate's.
    steps = fitting.steps(few.swaps)
    length = np.linalg.norm(part_within(subspace, steps))
    edits = []
    for other in _matched_for_variance(subspace, spreads, axes, observed.rng("random subspaces")):
        dose = length / (np.linalg.norm(part_within(other, steps)) or 1)
        edits.append(fitting.patch(few.swaps, other, float(dose)))
    sizes = np.array([size(change) for change in changes_in_sigmas(runner, observed, edits, few.swaps)])

    own = size(few.within)
    has_power = len(spreads) >= LEAST_ROOM * subspace.rank
    caveat = "" if has_power else f" In {len(spreads)} dimensions any direction overlaps it, so this has no power."
    return measured(
        f"Its effect of {own:.2f}σ is above {(sizes < own).mean():.0%} of {COUNT} matched random subspaces.{caveat}",
        effect=own,
        percentile=100 * (sizes < own).mean(),
        control_effects=sizes,
        has_power=has_power,
    )


def _matched_for_variance(
    subspace: Subspace, spreads: Floats, axes: Floats, rng: np.random.Generator
) -> list[Subspace]:
    """Random subspaces of the same rank, along which the states vary about as much."""
    scaled_axes = spreads[:, None] * axes.T

    def spread_in(other: Subspace) -> float:
        return float(np.linalg.norm(part_within(other, scaled_axes)))

    # Tilting the draws towards the large axes, or away from them, gives every variance that the states allow.
    relative_spreads = np.maximum(spreads / spreads[0], 1e-3)[:, None]
    draws = []
    for exponent in rng.uniform(-1, 2, COUNT * DRAWS_FOR_EACH):
        directions = axes @ (relative_spreads**exponent * rng.normal(size=(len(spreads), subspace.rank)))
        draws.append(Subspace.orthogonal(np.linalg.qr(directions).Q))
    wanted = spread_in(subspace)
    return sorted(draws, key=lambda draw: abs(spread_in(draw) - wanted))[:COUNT]
