"""Necessity: with the candidate erased, how much of the concept's effect is left?"""

from claimcard.auditing.findings import Finding, measured
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.edits import Erase

ORDER, DECISION = 42, "sensitivity"


def run(trial: Trial) -> Finding:
    erase = Erase(trial.site, trial.candidate)
    erased, moved = trial.changes([erase, (trial.patch(None), erase)])
    left = share(moved - erased, trial.whole)
    summary = f"Erasing the candidate moves the output by {size(erased):.2f}σ"
    if size(trial.whole) <= NO_EFFECT:
        return measured(f"{summary}. The concept has no effect here to remove.", effect=size(erased), left=None)
    return measured(f"{summary}, and leaves {left:z.0%} of the site's effect.", effect=size(erased), left=left)
