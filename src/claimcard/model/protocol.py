"""The one thing that every model can do: give scores, their names and its own decisions for some rows."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.rows import Rows
from claimcard.model.outputs import OperatingPoint, Outputs, Prediction
from claimcard.model.runner import PredictorRunner, adapter_of, predict
from claimcard.model.subject import Subject

# What to do about the model's own decisions. Where they are `optional`, those that cannot be read are left out.
Deciding: TypeAlias = Literal["required", "optional", "skipped"]


class Model(Protocol):
    def predict(self, rows: Rows) -> Prediction:
        """`rows` are in the form that the model takes, as `as_taken` gives them."""


@dataclass(frozen=True)
class PredictorModel:
    """A model that can only be called, through its library's adapter."""

    subject: Subject
    decisions: Deciding

    def predict(self, rows: Rows) -> Prediction:
        called = predict(self.subject.interface, rows, rows.rows, decides=self.decisions != "skipped")
        if called.problem and self.decisions == "required":
            raise called.problem
        return called.prediction


def model_of(subject: Subject, decisions: Deciding = "optional") -> Model:
    if subject.is_predictor:
        return PredictorModel(subject, decisions)
    return optional.network_backend().NetworkModel(subject, decisions)


# MERGED: What an audit needs of any model in order to judge it by its outputs. Everything here is NumPy.


HALF_PRECISION = ("float16", "bfloat16")


class OutputRunner(Protocol):
    """A model with its inputs, run without edits. `rows` index those inputs, and may repeat."""

    def outputs(self, rows: Indices) -> Floats:
        """The raw outputs, `[rows, outputs]`."""

    def predict(self, inputs: Rows) -> Floats:
        """The raw outputs on other inputs of the same form."""

    def own_decisions(self, rows: Indices) -> Flags | None:
        """`[rows, outputs]`: what the model's own `predict` gives, if it has that method."""

    def in_float32(self, rows: Indices) -> Floats | None:
        """A 16-bit model's raw outputs when it computes in float32. None if it cannot."""


class ReceivedInputs(Protocol):
    """The inputs as the model receives them.

    Attributes:
        tokens: Each row's token `ids`, and whether it `is_cut`. None unless claimcard tokenizes the inputs.
        shapes: A number for each row, the same for rows of the same shape.
        continued: Whether the model is scored on what it would write next.
    """

    @property
    def tokens(self) -> Sequence[Any] | None: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def shapes(self) -> Indices: ...

    @property
    def continued(self) -> bool: ...

    def digests(self, rows: Indices) -> list[Hashable]:
        """A hash of what the model receives for each row."""


class ModelFacts(Protocol):
    """What is known of a model and its inputs without running it again."""

    subject: Subject
    fingerprint_of: str

    @property
    def inputs(self) -> ReceivedInputs: ...

    @property
    def weights(self) -> str:
        """A fingerprint of the weights, or of the outputs, as `fingerprint_of` says."""

    @property
    def revision(self) -> str | None: ...

    @property
    def dtype(self) -> str:
        """The floating-point type that the model computes in, such as `float32`."""

    @property
    def epsilon(self) -> float:
        """The machine epsilon of that type."""

    @property
    def engine(self) -> str:
        """How the model has been run, for the card."""

    @property
    def answer_lengths(self) -> Indices | None:
        """`[rows, answers]`, in tokens. None unless they differ between rows."""

    def check_answers(self) -> None:
        """Refuse a language model that has no outcome to score."""

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        """How to read the unedited outputs, `[rows, outputs]`, as logits and decisions."""

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        """What a card should say of that reading."""

    def replies(self, rows: Sequence[int]) -> list[str]:
        """What the unedited model wrote for these rows, if written replies are the outcome."""


# MERGED: What is known of a predictor: what its outputs mean, and what a reader should be told of that.


# Half a vote of a hundred trees. With it, a probability of 0 lies about one step below the next.
HALF_A_VOTE = 0.005


def _sorts_in_order(names: list[str]) -> bool:
    """Whether two classes' alphabetical order is also that of no and yes."""
    first, second = map(fold, names)
    usual = [("negative", "positive"), ("neg", "pos"), ("no", "yes"), ("false", "true")]
    return (first, second) in usual or (first[:-1] == second[:-1] and first[-1:] + second[-1:] == "01")


class AsGiven:
    """A predictor's inputs, which have no tokens and no shapes that we know of."""

    tokens = None
    tokenizer = None
    continued = False

    def __init__(self, inputs: Rows) -> None:
        self.inputs = inputs
        self.shapes = np.zeros(len(inputs), dtype=np.intp)

    def digests(self, rows: Indices) -> list[Hashable]:
        return list(self.inputs.take(rows).digests())


class PredictorAnatomy:
    """The `ModelFacts` of a predictor."""

    fingerprint_of = "outputs"
    revision = None
    dtype = "float64"
    epsilon = float(np.finfo(np.float64).eps)
    answer_lengths = None

    def __init__(self, subject: Subject, runner: PredictorRunner, given: Rows) -> None:
        self.subject = subject
        self.inputs = AsGiven(given)
        self._runner = runner

    @property
    def weights(self) -> str:
        return self._runner.fingerprint

    @property
    def engine(self) -> str:
        return adapter_of(self.subject.interface).method

    def check_answers(self) -> None:
        """A predictor's outputs are its outcome."""

    def replies(self, rows: Sequence[int]) -> list[str]:
        return []

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        runner = self._runner
        scores = runner.called.scores
        adapter = runner.adapter
        outputs = Outputs.of(raw, runner.kind, scores.names)
        if runner.called.problem and not point.is_given and outputs.kind != "value":
            raise runner.called.problem
        if point.is_given and outputs.is_binary and not (scores.is_ordered or _sorts_in_order(outputs.names)):
            raise InputError(
                f"The model scores {listing(outputs.names)} in no fixed order, so a threshold could be about either. "
                "Pass the pipeline itself, or choose the class with Subject(model, score=function)."
            )
        # Declaring `binary_logit` says that a sigmoid follows.
        is_unbounded = not outputs.bounded and outputs.kind != "value"
        has_margins = adapter.scores_are_final and is_unbounded and runner.declared != "binary_logit"
        outputs = replace(
            outputs,
            positive=adapter.positive if outputs.is_binary else 1,
            includes_threshold=adapter.includes_threshold,
            has_margins=has_margins,
            scale=adapter.scale or ("the scores that the model returns" if has_margins else None),
        )
        # A tree is sure of things that it has seen once. Read as given, its 0 and 1 would be infinite logits.
        has_certainties = outputs.bounded and bool(((raw == 0) | (raw == 1)).any())
        outputs = replace(outputs, may_tie=True, prior=HALF_A_VOTE * has_certainties)
        return outputs.at(point, raw)

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        runner = self._runner
        yield "The model's fingerprint is of its outputs on these examples. Models that differ elsewhere share it."
        if outputs.has_margins and runner.declared is None:
            yield "The model's scores are no probabilities that sum to 1, and were read as logits. Counts are exact."
        elif runner.declared is None and outputs.kind in ("logits", "binary_logit"):
            yield "The outputs were read as logits. If they are amounts, declare output='value' (--output value)."
        if outputs.prior:
            yield f"Some probabilities are exactly 0 or 1, so {outputs.prior:g} was added to each before taking logits."
