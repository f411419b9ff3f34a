"""The protocols that every model implements, and their implementations for predictors.

`Model` returns scores, their names and the model's own decisions. `OutputRunner` and `ModelFacts` add what an audit of
the outputs needs. All of them use NumPy arrays.
"""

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
from claimcard.model.runner import PredictorRunner, adapter_of, endpoint_of, predict, prompts_of
from claimcard.model.subject import Subject

# Whether to collect the model's own decisions. With `optional`, they are omitted if they cannot be interpreted.
DecisionMode: TypeAlias = Literal["required", "optional", "skipped"]
HALF_PRECISION = ("float16", "bfloat16")
# Half of one vote in a 100-tree forest, which puts a probability of 0 about one step below the next possible value.
PROBABILITY_SMOOTHING = 0.005


class Model(Protocol):
    def predict(self, rows: Rows) -> Prediction:
        """Evaluate the model. `rows` must already be in the form that it accepts (see `binding.py`)."""


@dataclass(frozen=True)
class PredictorModel:
    """A model that can only be called, through its library's adapter."""

    subject: Subject
    decisions: DecisionMode

    def predict(self, rows: Rows) -> Prediction:
        called = predict(self.subject.interface, rows, rows.rows, decides=self.decisions != "skipped")
        if called.problem and self.decisions == "required":
            raise called.problem
        return called.prediction


def model_of(subject: Subject, decisions: DecisionMode = "optional") -> Model:
    if subject.is_predictor:
        return PredictorModel(subject, decisions)
    return optional.network_backend().NetworkModel(subject, decisions)


class OutputRunner(Protocol):
    """A model with its inputs, run without edits. `rows` index those inputs, and may repeat."""

    def outputs(self, rows: Indices) -> Floats:
        """Return the raw outputs, `[rows, outputs]`."""

    def predict(self, inputs: Rows) -> Floats:
        """Return the raw outputs for other inputs of the same form."""

    def own_decisions(self, rows: Indices) -> Flags | None:
        """Return the decisions of the model's own `predict`, `[rows, outputs]`, if it has that method."""

    def in_float32(self, rows: Indices) -> Floats | None:
        """Return a 16-bit model's raw outputs when it runs in float32, or None if it cannot."""


class ReceivedInputs(Protocol):
    """The inputs as the model receives them.

    Attributes:
        tokens: Each row's token `ids`, and whether it `is_cut`. None unless claimcard tokenizes the inputs.
        shapes: An integer code for each row. Rows of the same shape have the same code.
        continued: Whether the model is scored on its continuation of the input.
    """

    @property
    def tokens(self) -> Sequence[Any] | None: ...

    @property
    def tokenizer(self) -> Any: ...

    @property
    def shapes(self) -> Indices: ...

    @property
    def continued(self) -> bool: ...

    def digests(self, rows: Indices) -> list[Hashable] | Indices:
        """Return a hash of what the model receives for each row."""


class ModelFacts(Protocol):
    """Information about a model and its inputs that needs no further run of the model."""

    subject: Subject
    fingerprint_of: str

    @property
    def inputs(self) -> ReceivedInputs: ...

    @property
    def weights(self) -> str:
        """A fingerprint of the weights or of the outputs, according to `fingerprint_of`."""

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
        """Each answer's length in tokens, `[rows, answers]`. None unless the lengths differ between rows."""

    def check_answers(self) -> None:
        """Raise an error for a language model that has no outcome to score."""

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        """Return the `Outputs` that converts the unedited outputs, `[rows, outputs]`, to logits and decisions."""

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        """Yield notes for the card on how the outputs were interpreted."""

    def replies(self, rows: Sequence[int]) -> list[str]:
        """Return the unedited model's replies for these rows, if generated replies are the outcome."""


def _sorts_negative_first(names: list[str]) -> bool:
    """Whether the two class names are a known (negative, positive) pair, such as `no` and `yes`."""
    first, second = map(fold, names)
    usual = [("negative", "positive"), ("neg", "pos"), ("no", "yes"), ("false", "true")]
    return (first, second) in usual or (first[:-1] == second[:-1] and first[-1:] + second[-1:] == "01")


class PredictorInputs:
    """The `ReceivedInputs` of a predictor, whose tokens and shapes are unknown."""

    tokens = None
    tokenizer = None
    continued = False

    def __init__(self, inputs: Rows) -> None:
        self.inputs = inputs
        self.shapes = np.broadcast_to(np.intp(0), len(inputs))

    def digests(self, rows: Indices) -> Indices:
        return self.inputs.keys(rows)


class PredictorFacts:
    """The `ModelFacts` of a predictor."""

    fingerprint_of = "outputs"
    revision = None
    dtype = "float64"
    epsilon = float(np.finfo(np.float64).eps)
    answer_lengths = None

    def __init__(self, subject: Subject, runner: PredictorRunner, inputs: Rows) -> None:
        self.subject = subject
        self.inputs = PredictorInputs(inputs)
        self._runner = runner

    @property
    def weights(self) -> str:
        return self._runner.fingerprint

    @property
    def engine(self) -> str:
        return adapter_of(self.subject.interface).method

    def check_answers(self) -> None:
        """Do nothing, since a predictor's outputs are its outcome."""

    def replies(self, rows: Sequence[int]) -> list[str]:
        interface = self.subject.interface
        if not (endpoint := endpoint_of(interface)) or not rows:
            return []
        return [
            reply.text for reply in endpoint._replies(prompts_of(interface, self._runner.inputs.copied(np.array(rows))))
        ]

    def outputs(self, raw: Floats, point: OperatingPoint) -> Outputs:
        runner = self._runner
        scores = runner.called.scores
        adapter = runner.adapter
        outputs = Outputs.of(raw, runner.kind, scores.names)
        if runner.called.problem and not point.is_given and outputs.kind != "value":
            raise runner.called.problem
        if point.is_given and outputs.is_binary and not (scores.is_ordered or _sorts_negative_first(outputs.names)):
            raise InputError(
                f"The model scores {listing(outputs.names)} in no fixed order, so a threshold could apply to either "
                "class. Pass the pipeline itself, or choose the class with Subject(model, score=function)."
            )
        # Declaring `binary_logit` implies that a sigmoid follows.
        is_unbounded = not outputs.bounded and outputs.kind != "value"
        has_margins = adapter.scores_are_final and is_unbounded and runner.declared != "binary_logit"
        outputs = replace(
            outputs,
            positive=adapter.positive if outputs.is_binary else 1,
            includes_threshold=adapter.includes_threshold,
            has_margins=has_margins,
            scale=adapter.scale or ("the scores that the model returns" if has_margins else None),
        )
        # A tree can predict exactly 0 or 1 from a single training row. Unsmoothed, those logits are infinite.
        has_certainties = outputs.bounded and bool(((raw == 0) | (raw == 1)).any())
        outputs = replace(outputs, may_tie=True, prior=PROBABILITY_SMOOTHING * has_certainties)
        outputs = replace(outputs, non_answers=runner.called.non_answers)
        return outputs.at(point, raw)

    def notes(self, outputs: Outputs, raw: Floats) -> Iterator[str]:
        runner = self._runner
        yield (
            "The model's fingerprint is a hash of its outputs on these examples. Models that differ only on other "
            "inputs share it."
        )
        if outputs.has_margins and runner.declared is None:
            yield (
                "The model's scores are not probabilities that sum to 1, so they were read as logits. Decision counts "
                "are exact."
            )
        elif runner.declared is None and outputs.kind in ("logits", "binary_logit"):
            yield "The outputs were read as logits. For a regressor, declare output='value' (--output value)."
        is_hard = bool(((raw == 0) | (raw == 1)).all())
        if endpoint_of(self.subject.interface) and outputs.bounded and is_hard:
            yield "The server returned no usable log-probabilities, so only the answers themselves were compared."
        elif outputs.prior and not is_hard:
            yield f"Some probabilities are exactly 0 or 1, so {outputs.prior:g} was added to each before taking logits."
