"""Choosing the adapter for a predictor, and calling the predictor in batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, is_tensor, is_torch, to_numpy, without_gradients
from claimcard.core.errors import InputError, listing
from claimcard.core.user_code import user_code_errors
from claimcard.data.columns import fold
from claimcard.data.examples import RecordedOutputs
from claimcard.data.rows import Rows
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.dispatch import adapter_for
from claimcard.model.adapters.pipelines import pipeline_adapter
from claimcard.model.endpoint.endpoint import Endpoint
from claimcard.model.interface import Interface, OnWorkers
from claimcard.model.memo import Memo, keys_of
from claimcard.model.outputs import NO_ANSWER, NonAnswer, Prediction
from claimcard.model.scores import Scores, scores_of

BATCH_SIZES = {"table": 16384, "tensor": 4096}
DEFAULT_BATCH_SIZE = 64  # For texts and images, where the function may wrap a large network.


class Predictor:
    """A model that can only be called. A `Subject` holds it in place of a PyTorch module."""

    def __init__(self, model: Any) -> None:
        self.adapter = adapter_for(model)
        self.name = self.adapter.name


def is_network(model: Any) -> bool:
    """Whether to run the model as a network. A CrossEncoder is a module, but is deployed through its `predict`."""
    return is_torch(model, "torch.nn.Module") and pipeline_adapter(model) is None


class PredictorResult(NamedTuple):
    """A predictor's scores on some rows, and its own decisions if it makes any.

    Attributes:
        problem: Why the decisions could not be interpreted. It is irrelevant if an operating point overrides them.
        non_answers: For an endpoint or recorded replies, the rows whose reply is no evidence.
    """

    scores: Scores
    decisions: Flags | None
    problem: InputError | None = None
    non_answers: Mapping[int, NonAnswer] = {}

    @classmethod
    def of(cls, prediction: Prediction) -> "PredictorResult":
        return cls(Scores(prediction.scores, prediction.names), prediction.decisions, None, prediction.non_answers)

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.scores.values, self.scores.names, self.decisions, self.non_answers)


class _BatchResult(NamedTuple):
    """One batch's scores, and what the model's `predict` returned or raised, if it was called."""

    scores: Scores
    labels: Any = None


_Parts: TypeAlias = Iterator[tuple[Indices, _BatchResult]]  # Each batch's positions among the rows, and its result.


def adapter_of(interface: Interface) -> Adapter:
    assert isinstance(interface.module, Predictor)
    return interface.module.adapter.truncating(interface.truncate)


def endpoint_of(interface: Interface) -> Endpoint | None:
    model = interface.module.adapter.model if interface.is_predictor else None
    return model if isinstance(model, Endpoint) else None


def counting_calls(interface: Interface) -> AbstractContextManager[None]:
    """Treat the block as one run of the model, if it is an endpoint."""
    return endpoint._running() if (endpoint := endpoint_of(interface)) else nullcontext()


def prompts_of(interface: Interface, inputs: Rows) -> Rows:
    """Return what an endpoint is sent for these inputs."""
    if not interface.preprocess:
        return inputs
    prompts = Rows.of(_prepare_batch(interface, inputs)[0])
    if len(prompts) != len(inputs):
        raise InputError(f"preprocess returned {len(prompts)} prompts for {len(inputs)} inputs. Return one for each.")
    return replace(prompts, marks=inputs.marks)


def truncated_by_predictor(interface: Interface, inputs: Rows) -> int:
    is_known = inputs.is_text and not interface.preprocess
    return adapter_of(interface).truncated_rows(inputs.batch(inputs.rows)) if is_known else 0


def predict(
    interface: Interface,
    inputs: Rows,
    rows: Indices,
    workers: OnWorkers | None = None,
    decides: bool = True,
    memo: Memo | None = None,
) -> PredictorResult:
    """Evaluate the predictor on those rows that are not in `memo`. With `decides`, also collect its own decisions."""
    if endpoint := endpoint_of(interface):
        result = PredictorResult.of(endpoint._predict(prompts_of(interface, inputs.copied(rows))))
    else:
        batches = partial(_batch_results, interface, inputs, workers, decides)
        parts = _remembered(memo, interface, inputs, rows, batches) if memo and memo.fits(len(rows)) else batches(rows)
        result = _with_decisions(interface, *_joined(parts, len(rows)))
    return _in_each_rows_order(result, inputs.take(rows)) if inputs.has_answers else result


def _in_each_rows_order(result: PredictorResult, inputs: Rows) -> PredictorResult:
    """Order each row's outputs as its own answers are, which must be the model's answers in some order."""
    names = result.scores.names or []
    ordinary = [fold(name) for name in names if name not in NO_ANSWER]
    orders = {}
    for answers in {marks.answers for marks in inputs.marks or ()}:
        folded = [fold(str(answer)) for answer in answers]
        if sorted(folded) != sorted(ordinary):
            raise InputError(
                f"An example has the answers {listing(answers)}. Per-example answers apply only to a PyTorch language "
                "model, or must be the names of the model's own outputs, in any order."
            )
        orders[answers] = [*map(ordinary.index, folded), *range(len(ordinary), len(names))]
    columns = np.array([orders[marks.answers] for marks in inputs.marks or ()])
    numbered = [f"answer {number}" for number in range(1, len(ordinary) + 1)] + names[len(ordinary) :]
    values = np.take_along_axis(result.scores.values, columns, 1)
    decisions = None if result.decisions is None else np.take_along_axis(result.decisions, columns, 1)
    return result._replace(scores=Scores(values, numbered, result.scores.is_boolean), decisions=decisions)


def _batch_results(
    interface: Interface, inputs: Rows, workers: OnWorkers | None, decides: bool, rows: Indices
) -> _Parts:
    is_large = inputs.kind == "tensor" and inputs.items[0].ndim > 1
    default_size = DEFAULT_BATCH_SIZE if is_large else BATCH_SIZES.get(inputs.kind, DEFAULT_BATCH_SIZE)
    size = interface.batch_size or default_size
    groups = inputs.items.batches(rows) if inputs.kind == "table" else [np.arange(len(rows))]
    batches = [positions[start : start + size] for positions in groups for start in range(0, len(positions), size)]
    tasks = (partial(_predict_batch, inputs.copied(rows[positions]), decides) for positions in batches)
    results = workers(tasks) if workers else (task(interface) for task in tasks)
    return zip(batches, results, strict=True)


def _remembered(
    memo: Memo, interface: Interface, inputs: Rows, rows: Indices, batches: Callable[[Indices], _Parts]
) -> _Parts:
    """Run the rows that no earlier audit has run, and yield the results for all the rows."""
    keys = keys_of(inputs.take(rows), interface.call_settings, numbers_repeats=True)
    missing = memo.missing(keys)
    for positions, part in batches(rows[missing]) if len(missing) else ():
        memo.add([keys[item] for item in missing[positions]], part, part.scores.values.nbytes)
        yield missing[positions], part
    known = np.setdiff1d(np.arange(len(rows)), missing)
    for (scores, labels), own_rows, items in memo.find([keys[item] for item in known]):
        labels = labels if labels is None or isinstance(labels, InputError) else labels[own_rows]
        yield known[items], _BatchResult(scores._replace(values=scores.values[own_rows]), labels)


def _with_decisions(interface: Interface, scores: Scores, labels: Any, problem: InputError | None) -> PredictorResult:
    if problem or labels is None:
        return PredictorResult(scores, None, problem)
    try:
        return PredictorResult(scores, adapter_of(interface).decisions(labels, scores, interface.label_classes))
    except InputError as error:
        return PredictorResult(scores, None, error)


def _joined(parts: _Parts, count: int) -> tuple[Scores, Any, InputError | None]:
    """Put each batch's scores and labels at its positions. Also return the first error from the model's `predict`."""
    first = next(parts)
    scores, labels, problem = first[1].scores, None, None
    scores = scores._replace(values=np.empty((count, scores.values.shape[1]), scores.values.dtype))
    finished = 0
    for positions, part in chain([first], parts):
        names = part.scores.names
        if part.scores.values.shape[1] != scores.values.shape[1] or set(names or ()) != set(scores.names or ()):
            raise InputError(
                "The model's set of outputs differs between batches. Return the same outputs for every batch."
            )
        scores.values[positions] = _reorder_columns(part.scores, scores.names)
        scores = scores._replace(is_ordered=scores.is_ordered and part.scores.is_ordered and names == scores.names)
        if isinstance(part.labels, InputError):
            problem = problem or part.labels
        elif part.labels is not None:
            labels = np.zeros((count, *part.labels.shape[1:]), part.labels.dtype) if labels is None else labels
            labels = labels.astype(np.result_type(labels, part.labels), copy=False)  # A later label may be longer.
            labels[positions] = part.labels
        finished += len(positions)
        progress.advance(finished / count)
    return scores, labels, problem


def _reorder_columns(scores: Scores, names: list[str] | None) -> Floats:
    if not (names and scores.names) or scores.names == names:
        return scores.values
    return scores.values[:, [scores.names.index(name) for name in names]]


def _predict_batch(rows: Rows, decides: bool, interface: Interface) -> _BatchResult:
    adapter = adapter_of(interface)
    with without_gradients():  # A function may call a network.
        batch, description = _prepare_batch(interface, rows)
        with user_code_errors("The model failed on these inputs", description):
            result = adapter.call(batch)
        if interface.score:  # The result of `score` is treated as a plain function's output, whatever the adapter.
            with user_code_errors("score failed", "It is given what the model returns."):
                return _BatchResult(scores_of(interface.score(result), len(rows)))
        scores = adapter.scores(result, len(rows))
        if not (decides and adapter.decides):
            return _BatchResult(scores)
        batch, _ = _prepare_batch(interface, rows)  # The model may have modified the first copy in place.
        try:
            with user_code_errors("The model's predict failed", description):
                return _BatchResult(scores, adapter.labels(batch, scores))
        except InputError as error:
            return _BatchResult(scores, error)


def _prepare_batch(interface: Interface, rows: Rows) -> tuple[Any, str]:
    """Return the model's input, and a sentence that describes it for error messages."""
    batch = rows.batch(rows.rows)
    if is_tensor(batch) and adapter_of(interface).needs_numpy:
        batch = to_numpy(batch)
    description = f"It is given a whole batch at once, as a {type(batch).__name__}."
    if rows.kind == "table" and rows.names:
        description = f"It is given a {type(batch).__name__} of the columns {rows.items.names!r:.300}. "
        description += "Choose others with input= (--input)."
    if interface.preprocess:
        with user_code_errors("preprocess failed", description):
            batch = interface.preprocess(batch)
    return batch, description


class PredictorRunner:
    """An `OutputRunner` that evaluates the predictor once on all its inputs, and caches the result.

    Attributes:
        declared: The kind of output that the user declared, if any.
        keeps_all_outcomes: Whether to keep the outputs of `NO_ANSWER` that no input gets, for later inputs.
    """

    def __init__(
        self,
        interface: Interface,
        inputs: Rows,
        declared: str | None,
        workers: OnWorkers | None = None,
        recorded: RecordedOutputs | None = None,
        keeps_all_outcomes: bool = True,
    ) -> None:
        # With `score`, the library's description of its outputs does not apply.
        self.adapter = Adapter(interface.score) if interface.score else adapter_of(interface)
        self.interface = interface
        self.inputs = inputs
        endpoint = endpoint_of(interface)
        self.declared = recorded.kind if recorded else endpoint._reader.kind if endpoint else declared
        self.keeps_all_outcomes = keeps_all_outcomes
        self._recorded = recorded
        self._workers = workers

    def outputs(self, rows: Indices) -> Floats:
        return _at_rows(self.called.scores.values, rows)

    def predict(self, inputs: Rows) -> Floats:
        return predict(self.interface, inputs, inputs.rows, decides=False).scores.values

    def own_decisions(self, rows: Indices) -> Flags | None:
        decisions = self.called.decisions
        return None if decisions is None else _at_rows(decisions, rows)

    def in_float32(self, rows: Indices) -> None:
        """Return None, since claimcard cannot control a predictor's precision."""

    @property
    def kind(self) -> str:
        return self.declared or self.adapter.kind(self.called.scores, self.called.decisions)

    @property
    def fingerprint(self) -> str:
        """A hash of the outputs on these inputs. The model itself could be hashed only by pickling it."""
        scores, decisions, *_ = self.called
        digest = hashlib.sha256(np.ascontiguousarray(scores.values, np.float32).data)
        digest.update(b"" if decisions is None else decisions.tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def called(self) -> PredictorResult:
        if recorded := self._recorded:
            causes = {row: NonAnswer(cause) for row, cause in enumerate(recorded.causes.tolist()) if cause}
            result = PredictorResult.of(Prediction(recorded.scores[:, 0], recorded.names, None, causes))
        else:
            result = predict(self.interface, self.inputs, self.inputs.rows, self._workers, memo=self.interface.memo)
        values, names = result.scores.values, result.scores.names or []
        kept = [name for name, column in zip(names, values.T, strict=False) if name not in NO_ANSWER or column.any()]
        is_whole = self.keeps_all_outcomes or len(kept) == len(names)
        return result if is_whole else PredictorResult.of(result.prediction.restricted_to(kept))


def _at_rows(values: Any, rows: Indices) -> Any:
    """Select rows. All the rows in their order are returned as a read-only view, which takes no memory."""
    if len(rows) != len(values) or not (rows[1:] > rows[:-1]).all():
        return values[rows]
    view = values.view()
    view.flags.writeable = False
    return view


def fixed_row_sample(count: int, max_rows: int) -> Indices:
    """Return a fixed random sample of up to `max_rows` row indices, in sorted order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:max_rows])
