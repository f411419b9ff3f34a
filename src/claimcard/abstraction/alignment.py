"""Distributed alignment search: learn the subspace in which an interchange does what the causal model says."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.abstraction.causal_model import CausalModel
from claimcard.abstraction.interchange import Draw, Task
from claimcard.abstraction.learning import learn_bases
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.stats import codes, split_groups, stream
from claimcard.core.stored import StoredSubspace
from claimcard.core.subspace import Subspace
from claimcard.measure.gradients import output_gradients
from claimcard.measure.illusion import GRADIENT_ROWS, illusion_test
from claimcard.measure.records import Illusion
from claimcard.models.borrowing import borrowed
from claimcard.models.runner import ModuleRunner
from claimcard.models.subject import Subject, as_subject, opened
from claimcard.patching.records import AlignmentSearch, RankFound

FEWEST_INPUTS = 20
INTERCHANGES = 1000
ILLUSION_INTERCHANGES = 256
AS_GOOD = 0.02


def alignment_search(
    model: nn.Module | Subject,
    causal: CausalModel,
    inputs: Any,
    values: Mapping[str, Any],
    variable: str,
    site: Site | str,
    *,
    ranks: Sequence[int] = (1, 2, 4, 8),
    steps: int = 200,
    batch_size: int = 32,
    seed: int = 0,
) -> AlignmentSearch:
    """Learn a subspace of each rank for one variable, beside the same search on arbitrary answers.

    Half of the distinct inputs train it. A quarter choose the smallest rank within 2 points of the best, and the last
    quarter give every reported figure. `inputs` and `values` are as for `interchange_accuracy`.
    """
    at_least(1, steps=steps, batch_size=batch_size, **{f"rank {rank}": rank for rank in ranks})
    causal.check([variable])
    subject, site, rng = as_subject(model), Site.parse(site), stream(seed, "alignment search")
    with opened(subject, inputs) as session:
        task, width = Task(subject, session, causal, values), session.hook_point(site).width
        if not (ranks := sorted({rank for rank in ranks if rank <= width})):
            raise InputError(f"{str(site)!r} has {width} features. Give ranks from 1 to {width}.")
        distinct = codes(np.array([digest.hex() for digest in session.encoded.inputs.digests()]))
        if distinct.max() + 1 < FEWEST_INPUTS:
            raise InputError(
                f"The search needs {FEWEST_INPUTS} different inputs, and has {distinct.max() + 1}. Add more."
            )
        part = split_groups(distinct, 4, rng)
        training, states = np.flatnonzero(part < 2), to_floats(session.capture([site])[site])

        def arbitrary(draw: Draw) -> Draw:
            """Each answer exchanged for the next class, which no variable of the causal model gives."""
            return draw._replace(answers=(draw.answers + 1) % task.classes)

        def loss(subspaces: list[Subspace], step: int) -> Tensor:
            draw = task.draw([variable], training, batch_size, rng)
            raw = session.run([draw.edits({variable: (site, subspace)}) for subspace in subspaces], draw.rows)
            answers = [draw.answers] * len(ranks) + [arbitrary(draw).answers] * len(ranks)
            return torch.stack(list(map(task.loss, raw, answers))).sum()

        with borrowed(subject.module, grad=True):
            learned = learn_bases([(width, rank) for rank in ranks] * 2, loss, steps, rng)
        choosing, reporting = (task.draw([variable], np.flatnonzero(part == n), INTERCHANGES, rng) for n in (2, 3))
        sweep = [
            RankFound(
                rank=real.rank,
                choosing=task.agreement(choosing, {variable: (site, real)}).accuracy,
                found=task.agreement(reporting, {variable: (site, real)}),
                arbitrary=task.agreement(arbitrary(reporting), {variable: (site, control)}),
            )
            for real, control in zip(learned[: len(ranks)], learned[len(ranks) :], strict=True)
        ]
        best = next(found for found in sweep if found.choosing >= max(other.choosing for other in sweep) - AS_GOOD)
        basis = learned[sweep.index(best)].read
        subspace = Subspace(basis, basis, states[training].mean(0))
        draws = [
            task.draw([variable], rows, ILLUSION_INTERCHANGES, rng) for rows in (training, np.flatnonzero(part == 3))
        ]
        return AlignmentSearch(
            model=subject.name,
            variable=variable,
            site=str(site),
            ranks=sweep,
            whole_site=task.agreement(reporting, {variable: (site, None)}),
            rank=best.rank,
            accuracy=best.found.accuracy,
            arbitrary_accuracy=best.arbitrary.accuracy,
            illusion=_illusion(task, site, subspace, states, training, draws),
            stored=StoredSubspace.of(subspace, "das", session.fingerprint, site),
        )


def _illusion(
    task: Task, site: Site, found: Subspace, states: Floats, training: Indices, draws: list[Draw]
) -> Illusion:
    ((variable, _),), held_out = draws[0].sources.items(), draws[1]
    unedited = task.outputs.logits(to_floats(task.raw))

    def patched(subspaces: Sequence[Subspace]) -> Floats:
        raw = task.session.run([held_out.edits({variable: (site, part)}) for part in subspaces], held_out.rows)
        return (task.outputs.logits(to_floats(raw)) - unedited[held_out.rows]) / (unedited.std() or 1)

    weights = task.outputs.raw_weights(int((patched([found])[0] ** 2).mean(0).argmax()))
    gradients = output_gradients(
        ModuleRunner(task.session, data=""), site, found.width, draws[0].rows[:GRADIENT_ROWS], weights
    )
    fitted, tested = (states[draw.sources[variable]] - states[draw.rows] for draw in draws)
    return illusion_test(found, patched, states[training], (fitted, tested), gradients)
