"""What is known of a predictor: what its outputs mean, and what a reader should be told of that."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.data.columns import fold
from claimcard.data.rows import Rows
from claimcard.models.predictors.runner import PredictorRunner, adapter_of
from claimcard.models.subject import Subject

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
