"""One pass over a batch that captures activations and outputs, and finds the rows whose answers are improbable."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.model.outputs import NonAnswer
from claimcard.network.devices import upload
from claimcard.network.edits import Run
from claimcard.network.engine.batches import BatchRunner, Emit
from claimcard.network.engine.capture import BatchStates
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.fast.agreement import Mismatch, require_numbers
from claimcard.network.engine.fast.engine import NeedsOrdinaryBatches
from claimcard.network.engine.fast.prefix import SharedPrefix, unedited_passes
from claimcard.network.engine.plain import edit_visits
from claimcard.network.forward import Call, wrap_model_errors
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import hook_sites

MIN_ANSWER_PROBABILITY = 0.01  # If the answers have less total probability, the model may write something else.

# For each site, a function that is given its selection and its `[rows, window, d]` activations.
Reads: TypeAlias = Sequence[tuple[HookPoint, Callable[[Selection, Tensor], None]]]
Passes: TypeAlias = Callable[[Binding, Reads], Iterable[tuple[Call, Any]]]


class Request(NamedTuple):
    sites: tuple[Site, ...]
    pool: bool
    with_scores: bool


class Reading(NamedTuple):
    """A batch's activations, and its `[rows, outputs]` scores if they were requested.

    Attributes:
        non_answers: Keyed by index in the batch.
        paths: The fast paths that computed it.
    """

    rows: Indices
    states: dict[Site, BatchStates]
    scores: Tensor | None = None
    non_answers: Mapping[int, NonAnswer] = {}
    paths: frozenset[str] = frozenset()

    def take(self, items: Indices, rows: Indices) -> "Reading":
        """Select from a pooled reading with scores, for the same inputs as other `rows`."""
        assert self.scores is not None
        states = {}
        for site, part in self.states.items():
            own = part.states[upload(items, part.states.device)]
            states[site] = BatchStates(rows, own, part.counts[items], part.start[items], part.is_pooled)
        non_answers = {new: self.non_answers[old] for new, old in enumerate(items.tolist()) if old in self.non_answers}
        return Reading(rows, states, self.scores[upload(items, self.scores.device)], non_answers, self.paths)


def read_batch(
    request: Request, runner: BatchRunner, runs: Sequence[Run], binding: Binding, emit: Emit, share: slice
) -> None:
    """Emit a batch's `Reading` under the edits of the only run."""
    (under,) = runs
    engine = runner.engine
    points = [runner.hook_point(site) for site in request.sites]
    read = partial(_read, request, points, finds_non_answers=not under)
    plain: Passes = partial(_plain_passes, runner, under)

    def read_shared() -> Reading:
        with engine.tuned():
            reading = read(binding, partial(unedited_passes, engine.sharing))
        results = [reading.scores, *(part.states for part in reading.states.values())]
        require_numbers(any(result.isnan().any() for result in results if result is not None))
        with engine.first_of(request) as is_new:
            if is_new:
                longest = binding.encoded.lengths[binding.batch.rows].argmax(0, keepdims=True)
                _check(runner, reading, int(longest[0]), read(binding.part(longest), plain))
        return reading._replace(paths=frozenset([SharedPrefix.name]))

    with torch.set_grad_enabled(runner.learning):
        if not binding.is_for_tree:
            tuned = engine.tuned(None if runner.learning else [*request.sites, *(edit.site for edit in under)])
            with tuned, nullcontext() if under else engine.kept.watching(request.sites, binding.batch.rows):
                reading = read(binding, plain)
            emit(binding.items, reading)
        elif not under and (shared := engine.attempt(SharedPrefix, request.sites, read_shared)):
            emit(binding.items, shared)
        else:
            raise NeedsOrdinaryBatches(*request.sites)


def _plain_passes(runner: BatchRunner, under: Run, binding: Binding, reads: Reads) -> Iterator[tuple[Call, Any]]:
    def visit(point: HookPoint, function: Callable[[Selection, Tensor], None], activation: Tensor) -> None:
        rows = binding.batch.rows
        states = point.layout.read(activation, len(rows))  # [rows, positions, d]
        selection = select(point.site, binding.encoded, rows, states.shape[1], binding.batch.calls[0].tokens)
        function(selection, states[:, selection.window])

    for call in binding.batch.calls:
        visits = edit_visits(binding, call, [under], runner.points)
        visits += [(point, partial(visit, point, function)) for point, function in reads]
        with hook_sites(runner.trace.module, visits):
            result = call.forward(runner.trace.module)
        yield call, result
        reads = ()  # The other calls differ only in the answer that follows the text.


def _read(
    request: Request, points: Sequence[HookPoint], binding: Binding, passes: Passes, finds_non_answers: bool
) -> Reading:
    encoded, rows = binding.encoded, binding.batch.rows
    score = encoded.interface.score
    states = {}

    def keep(site: Site, selection: Selection, window: Tensor) -> None:
        states[site] = BatchStates.of(encoded, rows, selection, window, request.pool)

    columns = []
    per_call = []
    with wrap_model_errors():
        for call, result in passes(binding, [(point, partial(keep, point.site)) for point in points]):
            if not request.with_scores:
                return Reading(rows, states)
            columns.append(call.scores(result, score))
            if finds_non_answers and not score and (answer_probabilities := call.answer_probabilities(result)):
                per_call.append(answer_probabilities)
    joined = [torch.cat(part, 1) for part in zip(*per_call, strict=True)]
    non_answers = _improbable(encoded, rows, *joined) if per_call else {}
    return Reading(rows, states, encoded.by_answer(torch.cat(columns, 1), rows), non_answers)


def _improbable(encoded: Encoded, rows: Indices, probabilities: Tensor, preferred: Tensor) -> dict[int, NonAnswer]:
    """Return, by index in the batch, the rows whose answers have a total probability below `MIN_ANSWER_PROBABILITY`.

    Both tensors are `[rows, answers]`, as returned by `Call.answer_probabilities`.
    """
    if (sets := encoded.answer_sets) is not None:
        probabilities = probabilities * upload(sets[rows] >= 0, probabilities.device)
    tokens = preferred.gather(1, probabilities.argmax(1, keepdim=True))[:, 0]
    found = {}
    for item, (total, token) in enumerate(zip(probabilities.sum(1).tolist(), tokens.tolist(), strict=True)):
        if total < MIN_ANSWER_PROBABILITY:
            name = f"token {token}" if encoded.tokenizer is None else encoded.tokenizer.decode([token])
            found[item] = NonAnswer("improbable", total, name)
    return found


def _check(runner: BatchRunner, reading: Reading, item: int, alone: Reading) -> None:
    """Raise `Mismatch` unless one row of a batch equals the plain reading of that row alone."""
    agreement = runner.engine.agreement
    for site, part in reading.states.items():
        own = part.states[part.counts[:item].sum() :][: part.counts[item]]
        if not agreement.are_same_states(own, alone.states[site].states):
            raise Mismatch
    scores, expected = reading.scores, alone.scores
    if scores is not None and expected is not None and not agreement.is_close(scores[item : item + 1], expected):
        raise Mismatch
