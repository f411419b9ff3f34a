"""Evaluating a model on successive sets of inputs, and detecting a noisy model.

A noisy model returns different outputs for the same input, for example because of dropout, sampling or a remote
service.
"""

import copy
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from claimcard.core import optional, progress
from claimcard.core.arrays import Flags, Indices
from claimcard.core.constants import __version__
from claimcard.core.errors import InputError, NoisyModelError, UnavailableError
from claimcard.data.annotations import Marks
from claimcard.data.rows import Rows
from claimcard.model.cache import Journal, key_of
from claimcard.model.interface import Interface, OnWorkers
from claimcard.model.memo import Memo, keys_of
from claimcard.model.outputs import NonAnswer, OperatingPoint, Outputs, Prediction
from claimcard.model.protocol import PredictorFacts, model_of
from claimcard.model.runner import PredictorRunner, endpoint_of, fixed_row_sample, truncated_by_predictor
from claimcard.model.subject import Subject

MIN_ROWS_PER_TASK = 32
CONTROL_ROWS = 8
# The number of rows that are evaluated again to detect noise.
PREDICTOR_SAMPLE_ROWS, NETWORK_SAMPLE_ROWS = 64, 16
ROUNDING_TOLERANCE = 1e-5  # Relative to the largest output.
# How much rebatching may change an output, in standard deviations: through padding, or a network's 16-bit rounding.
PREDICTOR_BATCH_TOLERANCE, NETWORK_BATCH_TOLERANCE = 0.02, 0.5


class RejectedInputsError(InputError):
    """The model fails on some modified inputs, but still works on the original ones."""


def may_truncate(subject: Subject, inputs: Rows) -> bool:
    interface = subject.interface
    if subject.is_predictor or interface.has_custom_preprocess or not (inputs.is_text or interface.truncate):
        return False
    return optional.network_backend().truncates(subject)


def truncated_rows(subject: Subject, inputs: Rows) -> int:
    if subject.is_predictor:
        return truncated_by_predictor(subject.interface, inputs)
    tokens = optional.network_backend().tokens_of(subject, inputs) if may_truncate(subject, inputs) else []
    return sum(row.is_cut for row in tokens)


def identical_after_truncation(subject: Subject, members: Rows) -> Flags:
    """Return whether truncation leaves each pair with identical tokens. Members of a pair are consecutive rows."""
    tokens = optional.network_backend().tokens_of(subject, members)
    pairs = zip(tokens[::2], tokens[1::2], strict=True)
    return np.array([(first.is_cut or second.is_cut) and first.ids == second.ids for first, second in pairs])


def first_pass(subject: Subject, inputs: Rows, point: OperatingPoint) -> tuple[Prediction, Outputs]:
    """Return the prediction for inputs that are already in the model's form, and the `Outputs` that interprets it."""
    if subject.is_predictor:
        runner = PredictorRunner(subject.interface, inputs, subject.output)
        first = runner.called.prediction.checked()
        outputs = PredictorFacts(subject, runner, inputs).outputs(first.scores, point)
        return replace(first, decisions=None) if point.is_given or not outputs.decides else first, outputs
    return optional.network_backend().first_pass(subject, inputs, point)


class CachedEvaluator:
    """Evaluates a model on each distinct input once, and saves the predictions if the subject has a cache.

    `first` is the model's prediction for the original `inputs`, and is part of the cache key.

    Attributes:
        rows_run: The number of rows requested, which a budget counts whether or not they had to be run.
        non_answers: The language model outputs that may not be real answers, keyed by the input's digest.
    """

    def __init__(self, subject: Subject, inputs: Rows, first: Prediction, workers: OnWorkers | None = None) -> None:
        self.subject = subject
        self.rows_run = len(first)
        self.non_answers: dict[bytes, NonAnswer] = {}
        self._control = inputs.copied(inputs.rows[:CONTROL_ROWS])
        self._workers = workers
        self._decides = first.decisions is not None
        interface = subject.interface
        key = key_of([__version__, subject.name, first.scores, first.decisions, interface.truncate, interface.generate])
        self._journal = Journal(Path(interface.cache) / key) if interface.cache else None
        self._memo = Memo()
        self._memo.add(keys_of(inputs, ()), first)

    def __call__(self, inputs: Rows) -> Prediction:
        self.rows_run += len(inputs)
        prediction = self._run_cached(inputs) if self.subject.interface.is_noisy else self._run_distinct(inputs)
        if prediction.non_answers:
            digests = inputs.digests()
            self.non_answers |= {digests[row]: non_answer for row, non_answer in prediction.non_answers.items()}
        return prediction

    def close(self) -> None:
        if self._journal:
            self._journal.write()

    def _run_distinct(self, inputs: Rows) -> Prediction:
        keys = keys_of(inputs, ())
        if len(missing := self._memo.missing(keys)):
            self._memo.add([keys[item] for item in missing], self._run_cached(inputs.copied(missing)))
        found = self._memo.find(keys)
        joined = Prediction.joined([part[rows] for part, rows, _ in found])
        non_answers = {
            item: part.non_answers[row]
            for part, rows, items in found
            for row, item in zip(rows.tolist(), items.tolist(), strict=True)
            if row in part.non_answers
        }
        return replace(joined[np.concatenate([each.items for each in found]).argsort()], non_answers=non_answers)

    def _run_cached(self, inputs: Rows) -> Prediction:
        if (journal := self._journal) is None:
            return self._run_with_retry(inputs)
        key = key_of(keys_of(inputs, ()))
        if cached := journal.get(key):
            scores, *decisions = cached[0]
            non_answers = {row: NonAnswer(*fields) for row, fields in cached[1]}
            return Prediction(scores, None, decisions[0] > 0 if decisions else None, non_answers)
        prediction = self._run_with_retry(inputs)
        stacked = np.stack(
            [prediction.scores] if prediction.decisions is None else [prediction.scores, prediction.decisions]
        )
        journal.put(key, stacked, list(prediction.non_answers.items()))
        return prediction

    def _run_with_retry(self, inputs: Rows) -> Prediction:
        """Run the model, retrying once. If it also fails on the control rows, the modified inputs are not the cause."""
        try:
            return self._run(inputs)
        except UnavailableError:
            raise
        except InputError:
            self._run(self._control)
        try:
            return self._run(inputs)  # The failure may have been transient.
        except UnavailableError:
            raise
        except InputError as error:
            self._run(self._control)
            raise RejectedInputsError(str(error)) from error

    def _run(self, inputs: Rows) -> Prediction:
        with progress.stage("One batch", silent=True):
            if self._workers is not None:
                tasks = min(self._workers.count, math.ceil(len(inputs) / MIN_ROWS_PER_TASK))
                batches = (inputs.copied(rows) for rows in np.array_split(inputs.rows, tasks))
                parts = list(
                    self._workers(partial(_predict_on_worker, batch, self.subject.output) for batch in batches)
                )
                if not self._decides:
                    return replace(Prediction.joined(parts), decisions=None).checked()
                if all(part.decisions is not None for part in parts):  # Otherwise the local call reports the cause.
                    return Prediction.joined(parts).checked()
            return model_of(self.subject, "required" if self._decides else "skipped").predict(inputs).checked()


def _predict_on_worker(inputs: Rows, output: str | None, interface: Interface) -> Prediction:
    subject = Subject(interface.module)
    subject.interface, subject.output = interface, output
    return model_of(subject).predict(inputs)


def as_noisy(subject: Subject) -> Subject:
    """Return the network marked as noisy, so that only its outputs are audited. Caching is disabled for it."""
    noisy = copy.copy(subject)
    noisy.interface = replace(subject.interface, is_noisy=True, cache=None)
    return noisy


def as_second_call(subject: Subject, inputs: Rows) -> Rows:
    """Mark inputs that are run again to measure noise, so that an endpoint does not answer them from its cache."""
    if not endpoint_of(subject.interface):
        return inputs
    return replace(inputs, marks=[replace(marks, draw=(1,)) for marks in inputs.marks or [Marks()] * len(inputs)])


def repeats_differ(subject: Subject, inputs: Rows, first: Prediction, sensitive_rows: Indices | None = None) -> bool:
    """Whether an endpoint answers a sample of the inputs differently when it is called again."""
    rows = fixed_row_sample(len(first), PREDICTOR_SAMPLE_ROWS)
    rows = rows if sensitive_rows is None else np.union1d(rows, sensitive_rows)
    with progress.stage("Checking that replies repeat"):
        repeated = model_of(subject).predict(as_second_call(subject, inputs.copied(rows))).restricted_to(first.names)
    # A server's log-probabilities vary a little with its batches. That is not worth twice the calls.
    return _differ(repeated, first[rows], PREDICTOR_BATCH_TOLERANCE * first.scores.std(0).max())


def repeat_if_noisy(
    subject: Subject, inputs: Rows, first: Prediction, sensitive_rows: Indices | None = None
) -> Prediction | None:
    """Return a second prediction for all the inputs if the model is noisy, and otherwise None.

    Noise is detected by re-evaluating a sample of the rows, and the `sensitive_rows`, where rare noise is most likely
    to show.

    Raises:
        NoisyModelError: If a network turns out to be noisy. Call again with `as_noisy`.
        InputError: If a predictor's output depends on the other inputs in its batch.
    """
    predict = model_of(subject).predict
    if endpoint_of(subject.interface):
        if not repeats_differ(subject, inputs, first, sensitive_rows):
            return None
        with progress.stage("Repeating every call, since the replies vary"):
            return predict(as_second_call(subject, inputs)).restricted_to(first.names)
    is_network = not subject.is_predictor
    rounding = ROUNDING_TOLERANCE * abs(first.scores).max()
    depends_on_batch = False
    with progress.stage("Checking that outputs repeat", silent=True):
        if not subject.interface.is_noisy:
            if subject.interface.judge:  # Replies are greedy, or sampled with claimcard's seeded random numbers.
                return None
            rows = fixed_row_sample(len(first), NETWORK_SAMPLE_ROWS if is_network else PREDICTOR_SAMPLE_ROWS)
            if sensitive_rows is not None:
                rows = np.unique(sensitive_rows) if is_network else np.union1d(rows, sensitive_rows)
            rows = rows[::-1].copy()

            def repeat() -> Prediction:
                found = predict(inputs.copied(rows))
                if not inputs.has_answers:
                    return found
                # Rows whose answers all have one token get logits, and otherwise log-probabilities. A shift that
                # applies to all of a row's answers changes nothing.
                return replace(found, scores=found.scores + (first.scores[rows, :1] - found.scores[:, :1]))

            repeated = repeat()
            if not _differ(repeated, first[rows], rounding):
                return None
            tolerance = max(
                (NETWORK_BATCH_TOLERANCE if is_network else PREDICTOR_BATCH_TOLERANCE) * first.scores.std(), rounding
            )
            depends_on_batch = _differ(replace(repeated, decisions=None), first[rows], tolerance)
            if not (depends_on_batch or _differ(repeat(), repeated, rounding)):
                return None
            if is_network:
                raise NoisyModelError
        second = predict(inputs)
    # The original batches reproduce their outputs, so the difference came from rebatching.
    if depends_on_batch and not _differ(second, first, rounding):
        raise InputError(
            "The model returned different outputs when some of the inputs were evaluated again in another batch. Each "
            "output must depend only on its own input: do not fit a scaler or a ranking on the batch, or reseed noise "
            "per call."
        )
    return second


def _differ(first: Prediction, second: Prediction, tolerance: float) -> bool:
    if first.scores.shape != second.scores.shape or not (abs(first.scores - second.scores) <= tolerance).all():
        return True
    if first.decisions is None or second.decisions is None:
        return False
    return not np.array_equal(first.decisions, second.decisions)
