"""Distributed alignment search: learn the subspace whose patch does what the whole site's does (Geiger et al. 2023).

A search can often make a subspace do anything. So the same search is run for an arbitrary aim, the opposite of the real
effect, and the result counts only if that one fails and the illusion test passes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from claimcard.abstraction.learning import learn_bases
from claimcard.candidates.fitting import Candidate, Fitting, against_refits
from claimcard.candidates.request import Request
from claimcard.core.errors import InputError
from claimcard.core.subspace import Subspace
from claimcard.measure.connect import Setup
from claimcard.models.runner import Runner

RANKS = (1, 2, 4)
STEPS = 100
BATCH = 16


def check_pairs(setup: Setup, request: Request) -> None:
    if setup.data.examples.pair is None:
        raise InputError("Alignment search needs pairs. Pass pair ids (--pair), or choose another candidate.")


def learned_subspaces(runner: Runner, fitting: Fitting) -> list[Candidate]:
    outputs = fitting.observed.outputs
    swaps = fitting.swaps()
    rng = fitting.observed.rng("search")
    ranks = [rank for rank in RANKS if rank < fitting.width and fitting.request.rank in (None, rank)]
    before, after = outputs.scores(runner.run([(), (fitting.patch(swaps, None),)], swaps.rows))
    scale = (after - before).square().mean()
    if not (ranks and scale):
        return []
    opposite = 2 * before - after
    aims = torch.stack([after] * len(ranks) + [opposite] * len(ranks))  # [searches, swaps, outputs]

    def loss(subspaces: list[Subspace], step: int) -> Tensor:
        items = rng.integers(len(swaps), size=BATCH)
        batch = swaps.take(items)
        raw = runner.run([(fitting.patch(batch, subspace),) for subspace in subspaces], batch.rows)
        errors = outputs.scores(raw) - aims[:, items]
        return errors.square().mean((1, 2)).sum() / scale

    learned = learn_bases([(fitting.width, rank) for rank in ranks] * 2, loss, STEPS, rng)
    centre = fitting.states.mean(0)
    candidates = []
    for real, arbitrary in zip(learned[: len(ranks)], learned[len(ranks) :], strict=True):
        subspace = Subspace(real.read, real.write, centre).marked("das")
        candidates.append(replace(against_refits(fitting, subspace, "mean_shift"), arbitrary=arbitrary))
    return candidates
