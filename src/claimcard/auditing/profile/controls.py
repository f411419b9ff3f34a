"""Matched controls: does the candidate do what the whole site does, better than refits on shuffled labels?"""

import numpy as np

from claimcard.auditing.findings import Finding
from claimcard.auditing.trial import Trial, share, size

MOST_PAIRS = 64


def run(trial: Trial, count: int = 19) -> Finding:
    items = trial.moves.sample(MOST_PAIRS, trial.rng("control pairs"))
    moves, whole = trial.moves.take(items), trial.whole[items]
    if share(whole, whole) is None:
        return Finding(test="controls", status="not run", summary="The site has no effect for a candidate to carry.")
    rng = trial.rng("refits")
    refits = [trial.fitter.fit(trial.method, trial.targets.shuffled(rng).values) for _ in range(count)]
    changes = trial.changes([trial.patch(subspace, moves) for subspace in (trial.candidate, *refits)], moves)
    # A control can overshoot the site's effect, so the contest is about who comes nearest to it, pair by pair.
    misses = np.linalg.norm((changes - whole).reshape(len(changes), -1), axis=1) / np.linalg.norm(whole)
    beaten = int((misses[1:] > misses[0] + 1e-6).sum())
    shares = [share(change, whole) or 0.0 for change in changes]
    return Finding(
        test="controls",
        status="passed" if beaten == count else "failed",
        summary=(
            f"The candidate carries {shares[0]:.0%} of the site's effect, and comes nearer to it than {beaten} of "
            f"{count} refits on shuffled labels, which carry {min(shares[1:]):.0%} to {max(shares[1:]):.0%}."
        ),
        pass_mark=f"nearer than all {count} refits",
        figures={
            "share": shares[0],
            "effect": size(changes[0]),
            "miss": misses[0],
            "control_shares": shares[1:],
            "control_misses": misses[1:].tolist(),
            "beaten": beaten,
            "pairs": len(np.unique(moves.unit)),
        },
    )
