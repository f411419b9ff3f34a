"""Noisy models, which give different outputs for the same input: with dropout left on, by sampling, or as a service."""

import copy
from dataclasses import replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, NoisyModelError
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.predictors.runner import spread_rows
from claimcard.models.protocol import model_of
from claimcard.models.subject import Subject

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
