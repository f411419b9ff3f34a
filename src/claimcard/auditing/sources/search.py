"""Alignment search: learn the subspace whose patch does what the whole site's does.

A search can often make a subspace do anything. So the same search is run for an arbitrary aim, the opposite of the real
effect, and the result counts only if that one fails and the illusion test passes.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from claimcard.auditing.offers import Offer, against_refits
from claimcard.auditing.plan import Plan
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import CARRIES, miss, share
from claimcard.causal.study import Study
from claimcard.core.errors import InputError
from claimcard.core.subspace import Subspace
from claimcard.discovery.learning import learn_bases

RANKS, STEPS, BATCH = (1, 2, 4), 100, 16


def check(study: Study, plan: Plan) -> None:
    if study.design != "paired":
        raise InputError("Alignment search needs pairs. Pass pair ids (--pair), or choose another candidate.")


def offers(trial: Trial, name: str) -> list[Offer]:
    study, moves, rng, width = trial.study, trial.fitting_moves(512), trial.rng("search"), trial.states.shape[1]
    ranks = [rank for rank in RANKS if rank < width and trial.plan.rank in (None, rank)]
    before, after = study.outputs.scores(study.session.run([(), (trial.patch(None, moves),)], moves.rows))
    if not (ranks and (scale := (after - before).square().mean())):
        return []
    aims = torch.stack([after] * len(ranks) + [2 * before - after] * len(ranks))

    def loss(subspaces: list[Subspace], step: int) -> Tensor:
        items = rng.integers(len(moves), size=BATCH)
        batch = moves.take(items)
        raw = study.session.run([(trial.patch(subspace, batch),) for subspace in subspaces], batch.rows)
        return (study.outputs.scores(raw) - aims[:, items]).square().mean((1, 2)).sum() / scale

    learned = learn_bases(study.subject.module, [(width, rank) for rank in ranks] * 2, loss, STEPS, rng)
    real = [Subspace(found.read, found.write, trial.fitter.centre).marked(name) for found in learned[: len(ranks)]]
    return [
        replace(against_refits(trial, found, "mean_shift"), doubt=partial(_doubt, control))
        for found, control in zip(real, learned[len(ranks) :], strict=True)
    ]


def _doubt(control: Subspace, trial: Trial) -> tuple[bool, str]:
    change, aim, illusion = trial.patched([control])[0], -trial.whole[trial.few], trial.illusion(trial.candidate)
    return miss(change, aim) > CARRIES and illusion.passed, (
        f"The same search reaches {share(change, aim):z.0%} of an arbitrary aim, and the illusion test "
        f"{'passes' if illusion.passed else 'fails'}."
    )
