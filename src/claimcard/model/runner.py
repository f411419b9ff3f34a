"""Running a predictor on its inputs, and what is known of it afterwards."""

import hashlib
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, is_tensor, is_torch, to_numpy, without_gradients
from claimcard.core.errors import InputError
from claimcard.core.user_code import blamed_on_the_user
from claimcard.data.rows import Rows
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.boosters import booster_adapter
from claimcard.model.adapters.estimators import METHODS, EstimatorAdapter
from claimcard.model.adapters.pipelines import pipeline_adapter
from claimcard.model.interface import Interface, OnWorkers
from claimcard.model.outputs import Prediction
from claimcard.model.scores import Scores, scores_of

# MERGED: Choosing the adapter for a model that can only be called.


class Predictor:
    """A model that can only be called. A `Subject` holds it in place of a PyTorch module."""

    def __init__(self, model: Any) -> None:
        self.adapter = adapter_for(model)
        self.name = self.adapter.name


def is_network(model: Any) -> bool:
    """A CrossEncoder is a module too, but is deployed through its `predict`."""
    return is_torch(model, "torch.nn.Module") and pipeline_adapter(model) is None


def adapter_for(model: Any) -> Adapter:
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Pass a fitted instance of it.")
    method = getattr(model, "__name__", None)
    if method in METHODS and hasattr(model, "__self__"):  # Such as `classifier.predict_proba`.
        return _of_object(model.__self__, method) or Adapter(model)
    if adapter := _of_object(model, None):
        return adapter
    if not callable(model):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass an nn.Module, something with predict_proba, or a "
            "function from a batch to outputs. For a name or a folder, use Subject.load(name)."
        )
    return Adapter(model)


def _of_object(model: Any, method: str | None) -> Adapter | None:
    if adapter := pipeline_adapter(model):
        return adapter
    if not hasattr(model, "get_params") and (adapter := booster_adapter(model)):
        return adapter
    has_methods = any(callable(getattr(model, name, None)) for name in METHODS)
    return EstimatorAdapter(model, method) if has_methods else None


ROWS_IN_A_BATCH = {"table": 16384, "tensor": 4096}
OTHERS_IN_A_BATCH = 64  # Texts and images, which may take a large network behind the function.


class Called(NamedTuple):
    """A predictor's scores on some rows, and its own decisions if it makes any.

    Attributes:
        problem: Why its decisions could not be read. That does not matter where an operating point replaces them.
    """

    scores: Scores
    decisions: Flags | None
    problem: InputError | None = None

    @property
    def prediction(self) -> Prediction:
        return Prediction(self.scores.values, self.scores.names, self.decisions)


class _Part(NamedTuple):
    """One batch's scores, and what the model's `predict` gave or raised if it was called."""

    scores: Scores
    labels: Any = None


def adapter_of(interface: Interface) -> Adapter:
    assert isinstance(interface.module, Predictor)
    return interface.module.adapter.truncating(interface.truncate)


def truncated_by_predictor(interface: Interface, inputs: Rows) -> int:
    is_known = inputs.is_text and not interface.preprocess
    return adapter_of(interface).truncated_rows(inputs.batch(inputs.rows)) if is_known else 0


def predict(
    interface: Interface, inputs: Rows, rows: Indices, workers: OnWorkers | None = None, decides: bool = True
) -> Called:
    """The outputs for these rows, in batches. Without `decides`, the model's `predict` is not called as well."""
    is_large = inputs.kind == "tensor" and inputs.items[0].ndim > 1
    usual_size = OTHERS_IN_A_BATCH if is_large else ROWS_IN_A_BATCH.get(inputs.kind, OTHERS_IN_A_BATCH)
    size = interface.batch_size or usual_size
    sets = inputs.items.batches(rows) if inputs.kind == "table" else [np.arange(len(rows))]
    batches = [places[start : start + size] for places in sets for start in range(0, len(places), size)]
    pieces = (partial(_call, inputs.copied(rows[places]), decides) for places in batches)
    parts: list[_Part] = []
    for part in workers(pieces) if workers else (piece(interface) for piece in pieces):
        parts.append(part)
        progress.advance(len(parts) / len(batches))
    if len({part.scores.values.shape[1] for part in parts}) > 1 or any(
        set(part.scores.names or ()) != set(parts[0].scores.names or ()) for part in parts
    ):
        raise InputError("The model returns other outputs for some batches than for others. Return the same for each.")
    first = parts[0].scores
    order = np.concatenate(batches).argsort()
    scores = first._replace(
        values=np.concatenate([_in_order(part.scores, first.names) for part in parts])[order],
        is_ordered=all(part.scores.is_ordered and part.scores.names == first.names for part in parts),
    )
    problem = next((part.labels for part in parts if isinstance(part.labels, InputError)), None)
    if problem or parts[0].labels is None:
        return Called(scores, None, problem)
    labels = np.concatenate([part.labels for part in parts])[order]
    try:
        return Called(scores, adapter_of(interface).decisions(labels, scores, interface.label_classes))
    except InputError as error:
        return Called(scores, None, error)


def _in_order(scores: Scores, names: list[str] | None) -> Floats:
    if not (names and scores.names) or scores.names == names:
        return scores.values
    return scores.values[:, [scores.names.index(name) for name in names]]


def _call(rows: Rows, decides: bool, interface: Interface) -> _Part:
    adapter = adapter_of(interface)
    with without_gradients():  # A function may call a network.
        batch, given = _batch(interface, rows)
        with blamed_on_the_user("The model failed on these inputs", given):
            result = adapter.call(batch)
        if interface.score:  # What it returns is a function's output, whichever method came before it.
            with blamed_on_the_user("score failed", "It is given what the model returns."):
                return _Part(scores_of(interface.score(result), len(rows)))
        scores = adapter.scores(result, len(rows))
        if not (decides and adapter.decides):
            return _Part(scores)
        batch, _ = _batch(interface, rows)  # The model may have changed the first copy.
        try:
            with blamed_on_the_user("The model's predict failed", given):
                return _Part(scores, adapter.labels(batch, scores))
        except InputError as error:
            return _Part(scores, error)


def _batch(interface: Interface, rows: Rows) -> tuple[Any, str]:
    """What the model is given, and a sentence that describes it for an error."""
    batch = rows.batch(rows.rows)
    if is_tensor(batch) and adapter_of(interface).takes_numpy:
        batch = to_numpy(batch)
    given = f"It is given a whole batch at once, as a {type(batch).__name__}."
    if rows.kind == "table" and rows.names:
        given = f"It is given a {type(batch).__name__} of the columns {rows.items.names!r:.300}. "
        given += "Choose others with input= (--input)."
    if interface.preprocess:
        with blamed_on_the_user("preprocess failed", given):
            batch = interface.preprocess(batch)
    return batch, given


class PredictorRunner:
    """An `OutputRunner` that calls the predictor once on all its inputs, and keeps the result.

    Attributes:
        declared: The kind of output that the user declared, if they did.
    """

    def __init__(
        self, interface: Interface, inputs: Rows, declared: str | None, workers: OnWorkers | None = None
    ) -> None:
        if inputs.has_answers:
            raise InputError("Answers for each example are for a PyTorch language model. Leave them out.")
        # With `score`, what the library declares of its own outputs no longer holds.
        self.adapter = Adapter(interface.score) if interface.score else adapter_of(interface)
        self.interface = interface
        self.inputs = inputs
        self.declared = declared
        self._workers = workers

    def outputs(self, rows: Indices) -> Floats:
        return self.called.scores.values[rows]

    def predict(self, inputs: Rows) -> Floats:
        return predict(self.interface, inputs, inputs.rows, decides=False).scores.values

    def own_decisions(self, rows: Indices) -> Flags | None:
        decisions = self.called.decisions
        return None if decisions is None else decisions[rows]

    def in_float32(self, rows: Indices) -> None:
        """A predictor's precision is its own affair."""

    @property
    def kind(self) -> str:
        return self.declared or self.adapter.kind(self.called.scores, self.called.decisions)

    @property
    def fingerprint(self) -> str:
        """Of the outputs on these inputs. The model itself could be hashed only by pickling it."""
        scores, decisions, _ = self.called
        content = scores.values.astype(np.float32).tobytes() + (b"" if decisions is None else decisions.tobytes())
        return hashlib.sha256(content).hexdigest()[:16]

    @cached_property
    def called(self) -> Called:
        return predict(self.interface, self.inputs, self.inputs.rows, self._workers)


def spread_rows(count: int, most: int) -> Indices:
    """Some rows from all over the inputs, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
