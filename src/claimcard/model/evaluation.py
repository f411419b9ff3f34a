"""Asking a model, or any predictor, for its outputs on one set of inputs after another."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from claimcard.core import optional, progress
from claimcard.core.arrays import Flags, Indices
from claimcard.core.constants import __version__
from claimcard.core.errors import InputError, NoisyModelError
from claimcard.data.rows import Rows
from claimcard.model.cache import Journal, key_of
from claimcard.model.interface import is_processor
from claimcard.model.outputs import NonAnswer, OperatingPoint, Outputs, Prediction
from claimcard.model.protocol import PredictorAnatomy, model_of
from claimcard.model.runner import PredictorRunner, spread_rows, truncated_by_predictor
from claimcard.model.subject import Subject

# From some batches of inputs to each one's raw outputs, computed anywhere.
Elsewhere: TypeAlias = Callable[[Iterable[Rows]], Iterable[Prediction]]
ROWS_IN_A_TASK = 64
CONTROL_ROWS = 8


class RejectedInputsError(InputError):
    """The model does not take some changed inputs, and still works on the user's own."""


def may_truncate(subject: Subject, inputs: Rows) -> bool:
    interface = subject.interface
    has_own_preprocess = interface.preprocess is not None and not is_processor(interface.preprocess)
    if subject.is_predictor or has_own_preprocess or not (inputs.is_text or interface.truncate):
        return False
    return optional.network_backend().truncates(subject)


def truncated_rows(subject: Subject, inputs: Rows) -> int:
    if subject.is_predictor:
        return truncated_by_predictor(subject.interface, inputs)
    tokens = optional.network_backend().tokens_of(subject, inputs) if may_truncate(subject, inputs) else []
    return sum(row.is_cut for row in tokens)


def alike_after_truncation(subject: Subject, members: Rows) -> Flags:
    """For pairs whose members follow one another: whether truncation leaves both with the same tokens."""
    tokens = optional.network_backend().tokens_of(subject, members)
    pairs = zip(tokens[::2], tokens[1::2], strict=True)
    return np.array([(first.is_cut or second.is_cut) and first.ids == second.ids for first, second in pairs])


def first_pass(subject: Subject, inputs: Rows, point: OperatingPoint) -> tuple[Prediction, Outputs]:
    """The prediction for inputs that are in the model's own form, and how to read it."""
    if subject.is_predictor:
        runner = PredictorRunner(subject.interface, inputs, subject.output)
        first = runner.called.prediction.checked()
        outputs = PredictorAnatomy(subject, runner, inputs).outputs(first.scores, point)
        return replace(first, decisions=None) if point.is_given or not outputs.decides else first, outputs
    return optional.network_backend().first_pass(subject, inputs, point)


class Asker:
    """Counts the rows that it is asked about, and keeps the answers in the subject's cache if it has one.

    `first` is the model's first pass over `given`, under which kept work is filed.

    Attributes:
        non_answers: By the digest of its input, each output that may be no answer of a language model's.
    """

    def __init__(self, subject: Subject, given: Rows, first: Prediction, elsewhere: Elsewhere | None = None) -> None:
        self.subject = subject
        self.rows_run = len(first)
        self.non_answers: dict[bytes, NonAnswer] = {}
        self._control = given.copied(given.rows[:CONTROL_ROWS])
        self._elsewhere = elsewhere
        self._decides = first.decisions is not None
        interface = subject.interface
        key = key_of([__version__, subject.name, first.scores, first.decisions, interface.truncate, interface.generate])
        self._journal = Journal(Path(interface.cache) / key) if interface.cache else None

    def __call__(self, inputs: Rows) -> Prediction:
        self.rows_run += len(inputs)
        found = self._checked(inputs) if self._journal is None else self._kept_or_run(self._journal, inputs)
        if found.non_answers:
            digests = inputs.digests()
            self.non_answers |= {digests[row]: each for row, each in found.non_answers.items()}
        return found

    def close(self) -> None:
        if self._journal:
            self._journal.write()

    def _kept_or_run(self, journal: Journal, inputs: Rows) -> Prediction:
        key = key_of([b"".join(inputs.digests()), [marks.answers for marks in inputs.marks or ()]])
        if kept := journal.get(key):
            scores, *decisions = kept[0]
            non_answers = {row: NonAnswer(*each) for row, each in kept[1]}
            return Prediction(scores, None, decisions[0] > 0 if decisions else None, non_answers)
        found = self._checked(inputs)
        stacked = np.stack([found.scores] if found.decisions is None else [found.scores, found.decisions])
        journal.put(key, stacked, list(found.non_answers.items()))
        return found

    def _checked(self, inputs: Rows) -> Prediction:
        """A model that fails on rows which it took before has broken down, and that is no fact about the change."""
        try:
            return self._run(inputs)
        except InputError:
            self._run(self._control)
        try:
            return self._run(inputs)  # The failure may have been a passing one.
        except InputError as error:
            self._run(self._control)
            raise RejectedInputsError(str(error)) from error

    def _run(self, inputs: Rows) -> Prediction:
        with progress.stage("One batch", silent=True):
            if self._elsewhere is not None:
                batches = np.array_split(inputs.rows, math.ceil(len(inputs) / ROWS_IN_A_TASK))
                parts = list(self._elsewhere(inputs.copied(rows) for rows in batches))
                if not self._decides:
                    return replace(Prediction.joined(parts), decisions=None).checked()
                if all(part.decisions is not None for part in parts):  # Otherwise a call here tells the cause.
                    return Prediction.joined(parts).checked()
            return model_of(self.subject, "required" if self._decides else "skipped").predict(inputs).checked()


# MERGED: Noisy models, which give different outputs for the same input: with dropout left on, by sampling, or as a service.


SAMPLED_ROWS, FEW_ROWS = 64, 16
ROUNDING = 1e-5  # Of the largest output.
# Of the outputs' spread: what another batch may change, through padding or through a network's 16-bit rounding.
BATCH_EFFECT, HALF_PRECISION = 0.02, 0.5


def as_noisy(subject: Subject) -> Subject:
    """The same network, to be judged by its outputs alone. Nothing is cached, since no output would be given again."""
    noisy = copy.copy(subject)
    noisy.interface = replace(subject.interface, is_noisy=True, cache=None)
    return noisy


def second_call(subject: Subject, inputs: Rows, first: Prediction, telling: Indices | None = None) -> Prediction | None:
    """A second prediction for all the inputs if the model is noisy, and otherwise None.

    The model is tried on a sample of the rows, and on the `telling` ones, in which rare noise is likeliest to show.

    Raises:
        NoisyModelError: If a network turns out to be noisy. Call again with `as_noisy`.
        InputError: If a predictor's output depends on the other inputs in its batch.
    """
    predict = model_of(subject).predict
    is_network = not subject.is_predictor
    rounding = ROUNDING * abs(first.scores).max()
    depends_on_batch = False
    with progress.stage("Checking that outputs repeat", silent=True):
        if not subject.interface.is_noisy:
            if subject.interface.judge:  # Replies are greedy, or are sampled with random numbers of our own.
                return None
            rows = spread_rows(len(first), FEW_ROWS if is_network else SAMPLED_ROWS)
            if telling is not None:
                rows = np.unique(telling) if is_network else np.union1d(rows, telling)
            rows = rows[::-1].copy()
            again = predict(inputs.copied(rows))
            if not _differ(again, first[rows], rounding):
                return None
            tolerance = max((HALF_PRECISION if is_network else BATCH_EFFECT) * first.scores.std(), rounding)
            depends_on_batch = _differ(replace(again, decisions=None), first[rows], tolerance)
            if not (depends_on_batch or _differ(predict(inputs.copied(rows)), again, rounding)):
                return None
            if is_network:
                raise NoisyModelError
        second = predict(inputs)
    # The same batches gave the same outputs again, so it was the smaller batch that changed them.
    if depends_on_batch and not _differ(second, first, rounding):
        raise InputError(
            "The model gave other outputs when it was given some of the inputs again, in another batch. Each output "
            "must depend on its own input alone: fit no scaler or ranking on the batch, and seed no noise per call."
        )
    return second


def _differ(first: Prediction, second: Prediction, tolerance: float) -> bool:
    if first.scores.shape != second.scores.shape or not (abs(first.scores - second.scores) <= tolerance).all():
        return True
    if first.decisions is None or second.decisions is None:
        return False
    return not np.array_equal(first.decisions, second.decisions)
