"""Distributed alignment search (DAS): learn a subspace in which interchanges match the causal model's predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.site import Site
from claimcard.core.stats import codes, split_groups, stream
from claimcard.data.rows import Rows
from claimcard.evidence.card.findings import StoredSubspace
from claimcard.evidence.records import Illusion
from claimcard.mechanism.diagnostics import GRADIENT_ROWS, illusion_test, output_gradients
from claimcard.mechanism.subspace_learning import Minibatch, search_with_controls
from claimcard.model.subject import Subject, as_subject
from claimcard.network.edits import Run
from claimcard.network.operations import open_session
from claimcard.network.runner import ModuleRunner, Runner
from claimcard.network.subspace import Subspace
from claimcard.research.abstraction.causal_model import CausalModel
from claimcard.research.abstraction.results import Agreement, AlignmentSearch, RankFound
from claimcard.research.abstraction.task import Interchanges, Task, measure_agreement, observe_task

MIN_INPUTS = 20
INTERCHANGES = 1000
ILLUSION_INTERCHANGES = 256
RANK_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Search:
    """One variable at one site, with the site's activations (`states`, `[examples, d]`) and the data split."""

    task: Task
    variable: str
    site: Site
    states: Floats
    training: Indices
    validation: Indices
    test: Indices

    def draw(self, pool: Indices, count: int, rng: np.random.Generator) -> Interchanges:
        return self.task.draw([self.variable], pool, count, rng)

    def edits(self, interchanges: Interchanges, subspace: Subspace) -> Run:
        return interchanges.edits({self.variable: (self.site, subspace)})

    def agreement(self, runner: Runner, interchanges: Interchanges, subspace: Subspace | None) -> Agreement:
        return measure_agreement(runner, self.task, interchanges, {self.variable: (self.site, subspace)})

    def steps(self, interchanges: Interchanges) -> Floats:
        """Return each source activation minus its base activation, `[interchanges, d]`."""
        return self.states[interchanges.sources[self.variable]] - self.states[interchanges.rows]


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
    """Learn a subspace of each rank for one variable, with the same search on arbitrary answers as a control.

    Half of the distinct inputs are used for training. A quarter select the smallest rank within 2 percentage points of
    the best accuracy, and the last quarter are held out for the reported results.

    Args:
        model: A module or a `Subject`, whose outputs are mutually exclusive classes.
        causal: The causal model of the task.
        inputs: The model's inputs. At least 20 must be distinct.
        values: For each of the causal model's inputs, its value in each example.
        variable: The variable to find.
        site: The site to search.
        ranks: The ranks to try. Those above the site's width are skipped.
        steps: The number of gradient steps.
        batch_size: The number of interchanges in a step.
        seed: Random seed for the split, the initial subspaces and the interchanges.

    Returns:
        Each rank's accuracy, and the chosen `subspace` with its illusion test.

    Raises:
        InputError: If the variable is unknown, there are too few inputs, no rank fits, or no gradient reaches the site.

    Examples:
        >>> causal = cc.CausalModel(output=lambda a, scanner: a + 2 * scanner > 1)
        >>> values = {"a": inputs[:, 0], "scanner": scanner}
        >>> found = cc.alignment_search(model, causal, inputs, values, "scanner", "1", ranks=[1], steps=20)
        >>> found.subspace.rank
        1
    """
    check_at_least(1, steps=steps, batch_size=batch_size, **{f"rank {rank}": rank for rank in ranks})
    causal.check([variable])
    subject = as_subject(model)
    site = Site.parse(site)
    rng = stream(seed, "alignment search")
    with open_session(subject, inputs) as session:
        runner = ModuleRunner(session, data="")
        task = observe_task(subject, session, causal, values)
        ranks = _possible_ranks(ranks, site, session.hook_point(site).width)
        training, validation, test = _split(session.encoded.inputs, rng)
        states = to_floats(session.capture([site])[site])
        search = Search(task, variable, site, states, training, validation, test)

        learned = _learn_subspaces(runner, search, ranks, steps, batch_size, rng)
        sweep, whole_site = _score_ranks(runner, search, learned, rng)
        best = _smallest_good_rank(sweep)
        real, _ = learned[sweep.index(best)]
        subspace = Subspace(real.read, real.read, states[training].mean(0))
        return AlignmentSearch(
            model=subject.name,
            variable=variable,
            site=str(site),
            ranks=sweep,
            whole_site=whole_site,
            rank=best.rank,
            accuracy=best.found.accuracy,
            arbitrary_accuracy=best.arbitrary.accuracy,
            illusion=_run_illusion_test(runner, search, subspace, rng),
            stored=StoredSubspace.of(subspace, "das", session.fingerprint, site),
        )


def _possible_ranks(ranks: Sequence[int], site: Site, width: int) -> list[int]:
    possible = sorted({rank for rank in ranks if rank <= width})
    if not possible:
        raise InputError(f"{str(site)!r} has {width} features. Use ranks from 1 to {width}.")
    return possible


def _split(inputs: Rows, rng: np.random.Generator) -> tuple[Indices, Indices, Indices]:
    """Split the rows 50/25/25 into training, validation and test. Duplicates stay together to prevent leakage."""
    distinct = codes(np.array([digest.hex() for digest in inputs.digests()]))
    if distinct.max() + 1 < MIN_INPUTS:
        raise InputError(f"The search needs {MIN_INPUTS} distinct inputs, but got {distinct.max() + 1}. Add more.")
    part = split_groups(distinct, 4, rng)
    return np.flatnonzero(part < 2), np.flatnonzero(part == 2), np.flatnonzero(part == 3)


def _learn_subspaces(
    runner: Runner, search: Search, ranks: Sequence[int], steps: int, batch_size: int, rng: np.random.Generator
) -> list[tuple[Subspace, Subspace]]:
    def next_batch() -> Minibatch:
        interchanges = search.draw(search.training, batch_size, rng)
        real = torch.from_numpy(interchanges.answers)
        arbitrary = torch.from_numpy(search.task.arbitrary(interchanges).answers)
        return Minibatch(interchanges.rows, lambda subspace: search.edits(interchanges, subspace), real, arbitrary)

    def cross_entropy(raw: Tensor, answers: Tensor) -> Tensor:
        return torch.stack(list(map(search.task.loss, raw, answers))).sum()

    return search_with_controls(runner, search.states.shape[1], ranks, next_batch, cross_entropy, steps, rng)


def _score_ranks(
    runner: Runner, search: Search, learned: list[tuple[Subspace, Subspace]], rng: np.random.Generator
) -> tuple[list[RankFound], Agreement]:
    """Measure the accuracy of each rank and of the whole site, on the same held-out interchanges."""
    validation = search.draw(search.validation, INTERCHANGES, rng)
    test = search.draw(search.test, INTERCHANGES, rng)
    sweep = []
    for real, control in learned:
        result = RankFound(
            rank=real.rank,
            choosing=search.agreement(runner, validation, real).accuracy,
            found=search.agreement(runner, test, real),
            arbitrary=search.agreement(runner, search.task.arbitrary(test), control),
        )
        sweep.append(result)
    return sweep, search.agreement(runner, test, None)


def _smallest_good_rank(sweep: list[RankFound]) -> RankFound:
    highest = max(result.choosing for result in sweep)
    return next(result for result in sweep if result.choosing >= highest - RANK_TOLERANCE)


def _run_illusion_test(runner: Runner, search: Search, learned: Subspace, rng: np.random.Generator) -> Illusion:
    fitted = search.draw(search.training, ILLUSION_INTERCHANGES, rng)
    held_out = search.draw(search.test, ILLUSION_INTERCHANGES, rng)
    outputs = search.task.outputs
    unedited = outputs.logits(to_floats(search.task.unedited))

    def effects(subspaces: Sequence[Subspace]) -> Floats:
        """Return the change in the outputs, `[subspaces, interchanges, outputs]`, in σ."""
        raw = runner.run([search.edits(held_out, subspace) for subspace in subspaces], held_out.rows)
        return (outputs.logits(to_floats(raw)) - unedited[held_out.rows]) / (unedited.std() or 1)

    # The directions that the model reads are estimated from the gradients of the output that the patch changes most.
    most_affected = int((effects([learned])[0] ** 2).mean(0).argmax())
    weights = outputs.raw_weights(most_affected)
    gradients = output_gradients(runner, search.site, learned.width, fitted.rows[:GRADIENT_ROWS], weights)
    steps = search.steps(fitted), search.steps(held_out)
    return illusion_test(learned, effects, search.states[search.training], steps, gradients)
