"""Minimality: is the candidate much smaller than its site? A whole layer carries every effect and localises none."""

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner

MIN_DIMENSIONS_PER_RANK = 3


def check(runner: Runner, experiment: Experiment) -> Finding:
    rank = experiment.subspace.rank
    if not rank:
        return not_run("The candidate is empty.")
    # Count only the dimensions in which the activations vary, since dead or duplicate units add none.
    _, singular_values, _ = experiment.fitting.fitter().factors
    return judged(
        MIN_DIMENSIONS_PER_RANK * rank <= len(singular_values),
        f"The candidate has rank {rank}, and the activations vary in {len(singular_values)} of "
        f"{experiment.subspace.width} dimensions.",
        "at most a third of the dimensions in which the activations vary",
        rank=rank,
        dimensions=len(singular_values),
    )
