"""Running a predictor on its inputs, and what is known of it afterwards."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Run
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.inputs import Inputs
from claimcard.models.calling import Interface, blamed_on_the_user
from claimcard.models.predictors.predictor import Predictor
from claimcard.models.predictors.reading import Scores, kind_of, scores_of
from claimcard.models.runner import Captured
from claimcard.models.running.shares import OnWorkers

ROWS_IN_A_BATCH = {"frame": 16384, "tensor": 4096}
OTHERS_IN_A_BATCH = 64  # Texts and images, which may take a large network behind the function.
REPEATED_ROWS = 64
NO_INSIDE = (
    "This model can only be called, so it has no sites to capture, edit, scan or probe. cc.audit(model, examples) "
    "judges it by its outputs. For anything else, pass a PyTorch module."
)


def called(interface: Interface, inputs: Inputs, rows: Indices) -> Any:
    """What the predictor itself returns for these rows, with the batch that it was given."""
    predictor = interface.module
    assert isinstance(predictor, Predictor)
    batch = inputs.take(rows)
    if isinstance(batch, Tensor) and (inputs.was_array or predictor.is_estimator):
        batch = batch.cpu().numpy()
    given = f"It is given a whole batch at once, as a {type(batch).__name__}."
    if inputs.kind == "frame":
        given = f"It is given a DataFrame of the columns {list(batch.columns)!r:.300}. Choose others with input=."
    with torch.no_grad():
        if interface.preprocess:
            with blamed_on_the_user("preprocess failed", given):
                batch = interface.preprocess(batch)
        with blamed_on_the_user("The model failed on these inputs", given):
            return predictor.call(batch), batch


def predict(interface: Interface, inputs: Inputs, rows: Indices, workers: OnWorkers | None = None) -> Scores:
    """The outputs for these rows, in batches."""
    is_large = inputs.kind == "tensor" and inputs.items[0].ndim > 1
    usual_size = OTHERS_IN_A_BATCH if is_large else ROWS_IN_A_BATCH.get(inputs.kind, OTHERS_IN_A_BATCH)
    size = interface.batch_size or usual_size
    pieces = (partial(_scores_of, inputs.copied(rows[start : start + size])) for start in range(0, len(rows), size))
    parts = []
    for part in workers(pieces) if workers else (piece(interface) for piece in pieces):
        parts.append(part)
        progress.advance(min(len(parts) * size / len(rows), 1))
    first = parts[0]
    if any(part.names != first.names or part.values.shape[1] != first.values.shape[1] for part in parts):
        raise InputError("The model returns other outputs for some batches than for others. Return the same for each.")
    return first._replace(values=np.concatenate([part.values for part in parts]))


def _scores_of(batch: Inputs, interface: Interface) -> Scores:
    assert isinstance(interface.module, Predictor)
    result, _ = called(interface, batch, batch.rows)
    if interface.score:
        with blamed_on_the_user("score failed", "It is given what the model returns."):
            result = interface.score(result)
    return scores_of(result, len(batch), interface.module)


class PredictorRunner:
    """A `Runner` without sites. It calls the predictor once on all its inputs, and answers from that.

    Attributes:
        declared: The kind of output that the user declared, if they did.
    """

    def __init__(
        self, interface: Interface, inputs: Inputs, declared: str | None, workers: OnWorkers | None = None
    ) -> None:
        assert isinstance(interface.module, Predictor)
        if inputs.has_answers:
            raise InputError("Answers for each example are for a PyTorch language model. Leave them out.")
        self.predictor = interface.module
        self.interface = interface
        self.inputs = inputs
        self.declared = declared
        self._workers = workers
        # What `score` returns is a function's output, whichever method came before it.
        self.method = "function" if interface.score else self.predictor.method

    def run(self, runs: Sequence[Run], rows: Indices, *, vocabulary: bool = False) -> Tensor:
        if vocabulary or any(runs):
            raise InputError(NO_INSIDE)
        return torch.from_numpy(self._as_outputs(self._scores)[rows]).expand(len(runs), -1, -1)

    def capture(self, sites: Sequence[Site], rows: Indices, *, pool: bool = True, under: Run = ()) -> Captured:
        if sites:
            raise InputError(NO_INSIDE)
        return Captured(lambda: self.run([under], rows)[0], {})

    def predict(self, inputs: Inputs) -> Tensor:
        return torch.from_numpy(self._as_outputs(predict(self.interface, inputs, np.arange(len(inputs)))))

    def in_float32(self, rows: Indices) -> None:
        """A predictor's precision is its own affair."""

    @property
    def kind(self) -> str:
        return self.declared or kind_of(self._scores, self.method, self.predictor.is_regressor)

    @property
    def names(self) -> list[str] | None:
        return self._scores.names or (None if self.interface.score else self.predictor.classes)

    @property
    def fingerprint(self) -> str:
        """Of the outputs on these inputs. The model itself could be hashed only by pickling it."""
        return hashlib.sha256(self._scores.values.astype(np.float32).tobytes()).hexdigest()[:16]

    def own_decisions(self, rows: Indices) -> list[str] | None:
        """The classes that a classifier's own `predict` gives these rows, if it has that method besides its scores."""
        if self.method not in ("predict_proba", "decision_function") or not hasattr(self.predictor.owner, "predict"):
            return None
        _, batch = called(self.interface, self.inputs, rows)
        with blamed_on_the_user("The model's predict failed", "It is given what its scores were computed from."):
            return list(map(str, self.predictor.owner.predict(batch)))

    @cached_property
    def _scores(self) -> Scores:
        scores = predict(self.interface, self.inputs, np.arange(len(self.inputs)), self._workers)
        self._check_repeats(scores.values)
        return scores

    def _check_repeats(self, values: Floats) -> None:
        """Noise, or a score that depends on the rest of its batch, would be taken for the concept's effect."""
        rows = spread_rows(len(values), REPEATED_ROWS)[::-1].copy()
        again = predict(self.interface, self.inputs, rows).values
        if again.shape != values[rows].shape or not np.isfinite(values).all():
            return  # The audit refuses those, and names the input.
        if abs(again - values[rows]).max() > max(0.02 * values.std(), 1e-5 * abs(values).max()):
            raise InputError(
                "The model gave other outputs when it was given some of the inputs again. Each output must depend on "
                "its own input alone: turn off dropout and sampling, and fit no scaler or ranking on the batch."
            )

    def _as_outputs(self, scores: Scores) -> Floats:
        """A two-class `decision_function` has one score, which is the second class's lead over the first."""
        values = scores.values
        if self.method != "decision_function" or self.declared not in (None, "logits"):
            return values
        classes = self.predictor.classes or []
        steps = getattr(self.predictor.owner, "steps", [[self.predictor.owner]])
        is_one_against_one = getattr(steps[-1][-1], "decision_function_shape", None) == "ovo"
        if len(classes) == 2 and values.shape[1] == 1:
            return np.concatenate([np.zeros_like(values), values], axis=1)
        if values.shape[1] != len(classes) or is_one_against_one:
            raise InputError(
                "The model's decision_function does not give one score for each class. If its scores are amounts, say "
                "so with Subject(model, output='value'), and give any cut-off as threshold=."
            )
        return values


def spread_rows(count: int, most: int) -> Indices:
    """Some rows from all over the inputs, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
