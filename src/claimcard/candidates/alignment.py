"""Distributed alignment search: learn the subspace whose patch does what the whole site's does (Geiger et al. 2023).

A search can often make a subspace do anything. So the same search is run for an arbitrary aim, the opposite of the real
effect, and the result counts only if that one fails and the illusion test passes.
"""

from dataclasses import replace

from torch import Tensor

from claimcard.abstraction.learning import Minibatch, search_beside_controls
from claimcard.candidates.fitting import Candidate, Fitting, against_refits
from claimcard.candidates.request import Request
from claimcard.core.errors import InputError
from claimcard.core.subspace import Subspace
from claimcard.core.tensors import loss_scores
from claimcard.measure.states import SiteSetup
from claimcard.models.runner import Runner

RANKS = (1, 2, 4)
ALIGNMENT_STEPS = 100
BATCH = 16


def check_pairs(setup: SiteSetup, request: Request) -> None:
    if setup.data.examples.pair is None:
        raise InputError("Alignment search needs pairs. Pass pair ids (--pair), or choose another candidate.")


def learned_subspaces(runner: Runner, fitting: Fitting) -> list[Candidate]:
    outputs = fitting.observed.outputs
    swaps = fitting.swaps()
    rng = fitting.observed.rng("search")
    ranks = [rank for rank in RANKS if rank < fitting.width and fitting.request.rank in (None, rank)]
    before, after = loss_scores(outputs, runner.run([(), (fitting.patch(swaps, None),)], swaps.rows))
    scale = (after - before).square().mean()
    if not (ranks and scale):
        return []
    opposite = 2 * before - after  # [swaps, outputs]

    def next_batch() -> Minibatch:
        items = rng.integers(len(swaps), size=BATCH)
        batch = swaps.take(items)
        return Minibatch(batch.rows, lambda subspace: (fitting.patch(batch, subspace),), after[items], opposite[items])

    def squared_error(raw: Tensor, aims: Tensor) -> Tensor:
        errors = loss_scores(outputs, raw) - aims  # [searches, swaps, outputs]
        return errors.square().mean((1, 2)).sum() / scale

    centre = fitting.states.mean(0)
    candidates = []
    for real, arbitrary in search_beside_controls(runner, fitting.width, ranks, next_batch, squared_error, ALIGNMENT_STEPS, rng):
        subspace = Subspace(real.read, real.write, centre).marked("das")
        candidates.append(replace(against_refits(fitting, subspace, "mean_shift"), arbitrary=arbitrary))
    return candidates
