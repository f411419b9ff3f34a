"""Is the candidate far smaller than its site? A whole layer carries every effect, and explains none."""

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner

TIMES_SMALLER = 3


def check(runner: Runner, experiment: Experiment) -> Finding:
    rank = experiment.subspace.rank
    if not rank:
        return not_run("The candidate is empty.")
    # Dead or repeated units add width and no room, so it is the dimensions in which states vary that count.
    _, spreads, _ = experiment.fitting.fitter().factors
    return judged(
        TIMES_SMALLER * rank <= len(spreads),
        f"It has rank {rank}, where the states vary in {len(spreads)} of {experiment.subspace.width} dimensions.",
        "at most a third of the dimensions in which the states vary",
        rank=rank,
        dimensions=len(spreads),
    )
