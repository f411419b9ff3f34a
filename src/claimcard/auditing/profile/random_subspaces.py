"""Where does the candidate stand among random subspaces of its rank, variance and edit norm? This decides nothing."""

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import size
from claimcard.core.subspace import Subspace

ORDER, DECISION = 51, "sensitivity"
COUNT = 39
DRAWS_EACH = 8
LEAST_ROOM = 32


def run(trial: Trial) -> Finding:
    rank, rng, moves = trial.candidate.rank, trial.rng("random subspaces"), trial.moves.take(trial.few)
    _, spreads, axes = trial.fitter.factors
    if not 0 < rank < len(spreads):
        return not_run("The states leave no room for another subspace of this rank.")

    def variance(subspace: Subspace) -> float:
        return float((trial.part(spreads[:, None] * axes.T, subspace) ** 2).sum())

    # Tilting the draws towards the large axes, or away from them, gives every variance that the states allow.
    tilts = np.maximum(spreads / spreads[0], 1e-3)[:, None] ** rng.uniform(-1, 2, (COUNT * DRAWS_EACH, 1, 1))
    draws = [
        Subspace.orthogonal(np.linalg.qr(axes @ (tilt * rng.normal(size=(len(spreads), rank))))[0]) for tilt in tilts
    ]
    wanted = variance(trial.candidate)
    matched = sorted(draws, key=lambda draw: abs(np.sqrt(variance(draw)) - np.sqrt(wanted)))[:COUNT]
    steps = trial.study.steps(trial.site, moves)
    length = np.linalg.norm(trial.part(steps))
    doses = [float(length / (np.linalg.norm(trial.part(steps, draw)) or 1)) for draw in matched]
    changes = trial.changes([trial.patch(draw, moves, dose) for draw, dose in zip(matched, doses, strict=True)], moves)
    own, sizes = size(trial.carried[trial.few]), np.array([size(change) for change in changes])
    powerless = len(spreads) < LEAST_ROOM * rank
    caveat = f" In {len(spreads)} dimensions any direction overlaps it, so this has no power." if powerless else ""
    return measured(
        f"Its effect of {own:.2f}σ is above {(sizes < own).mean():.0%} of {COUNT} matched random subspaces.{caveat}",
        effect=own,
        percentile=100 * (sizes < own).mean(),
        control_effects=sizes,
        has_power=not powerless,
    )
