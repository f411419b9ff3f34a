"""Comparing a candidate's result with the same result found elsewhere."""

from dataclasses import dataclass

import numpy as np

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.moves import Moves
from claimcard.causal.shares import share, size
from claimcard.core.arrays import Floats
from claimcard.core.errors import listing
from claimcard.core.stats import membership, ratio


@dataclass(frozen=True, eq=False)
class Replica:
    """A candidate's effect size, its signed effect on each contrast and output, and its share of the site's effect."""

    name: str
    size: float
    signed: Floats
    share: float

    @classmethod
    def of(cls, name: str, moves: Moves, carried: Floats, whole: Floats) -> "Replica":
        member = membership(moves.contrast, len(moves.names))
        signed = ratio(member @ (carried * moves.signs), member.sum(1)[:, None])
        return cls(name, size(carried), signed, share(carried, whole))


def compare(trial: Trial, replicas: list[Replica], kind: str, remark: str = "") -> Finding:
    if not replicas:
        return not_run(f"None of the {kind} has enough examples to test.")
    first = Replica.of("", trial.moves, trial.carried, trial.whole)
    mean, root = trial.study.bounds.margins.in_sigmas(trial.sigma[int((trial.carried**2).mean(0).argmax())])

    def fault(replica: Replica) -> str | None:
        if not (abs(replica.signed).max() > mean or replica.size > root):
            return f"its effect of {replica.size:.2f}σ is inside the margin"
        if np.vdot(replica.signed, first.signed) <= 0:
            return "its effect has the opposite sign"
        return f"it carries {replica.share:z.1%} of the site's effect" if replica.share < 0.5 else None

    faults = {replica.name: found for replica in replicas if (found := fault(replica))}
    failing = list(faults)
    sizes = [replica.size for replica in replicas]
    outcome = f"It holds in all {len(replicas)} {kind}."
    if failing:
        outcome = f"It does not hold in {listing(failing, 4)}: in the first, {faults[failing[0]]}."
    return judged(
        not failing,
        f"{outcome} The candidate's effect runs from {min(sizes):.2f}σ to {max(sizes):.2f}σ.{remark}",
        "in each: beyond the margin, with the same sign, and at least half of the site's effect",
        names=[replica.name for replica in replicas],
        effects=sizes,
        shares=[replica.share for replica in replicas],
        failing=failing,
    )
