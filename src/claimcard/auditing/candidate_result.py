"""What a card keeps of the candidate that it tested: its own figures, and the subspace with its natural step."""

from dataclasses import replace

import torch

from claimcard.candidates.experiment import Experiment
from claimcard.card.findings import CandidateResult
from claimcard.core.subspace import Subspace
from claimcard.measure.interventions import mean_steps, part_within
from claimcard.measure.records import Effect


def candidate_result(experiment: Experiment) -> CandidateResult:
    share = experiment.held_out.share
    decoding = experiment.decoding(experiment.coordinates())
    return CandidateResult(
        own=experiment.is_the_users_own,
        share=share.value,
        low=share.low,
        high=share.high,
        auc=decoding.auc if decoding else None,
        auc_low=decoding.low if decoding else None,
        auc_high=decoding.high if decoding else None,
    )


def tested_subspace(experiment: Experiment, method: str, effect: Effect) -> Subspace:
    """Its step is the mean change within it, from the first value of the card's leading contrast to the second."""
    observed = experiment.observed
    contrast = observed.swaps.names.index((effect.first, effect.second))
    step = part_within(experiment.subspace, mean_steps(observed, experiment.site, observed.rows)[contrast])
    return replace(experiment.subspace, step=torch.from_numpy(step).to(experiment.subspace.write)).marked(
        method, observed.model.weights, experiment.site
    )
