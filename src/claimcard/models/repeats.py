"""Noisy models, which give different outputs for the same input: with dropout left on, by sampling, or as a service."""

import copy
from dataclasses import replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.prediction import Prediction
from claimcard.data.rows import Rows
from claimcard.models.predictors.runner import spread_rows
from claimcard.models.protocol import model_of
from claimcard.models.subject import Subject, is_predictor

SAMPLED_ROWS = 64
ROUNDING = 1e-5  # Of the largest output.
BATCH_EFFECT = 0.02  # Of the outputs' spread. Padding, or 16 bits, may change an output by less.


def as_noisy(subject: Subject) -> Subject:
    """The same network, to be judged by its outputs alone. Nothing is cached, since no output would be given again."""
    noisy = copy.copy(subject)
    noisy.interface = replace(subject.interface, is_noisy=True, cache=None)
    return noisy


def second_call(subject: Subject, inputs: Rows, first: Prediction, also: Indices | None = None) -> Prediction | None:
    """A second prediction for all the inputs if the model is noisy, and otherwise None.

    A predictor is tried on a sample of the rows, and on those in `also`. A network's noise is found when it is traced.

    Raises:
        InputError: If an output depends on the other inputs in its batch.
    """
    predict = model_of(subject).predict
    rounding = ROUNDING * abs(first.scores).max()
    depends_on_batch = False
    with progress.stage("Checking that outputs repeat", silent=True):
        if not subject.interface.is_noisy:
            if not is_predictor(subject):
                return None
            rows = np.union1d(spread_rows(len(first), SAMPLED_ROWS), [] if also is None else also).astype(np.intp)[::-1]
            sample = inputs.copied(rows.copy())
            again = predict(sample)
            if not _differ(again, first[rows], rounding):
                return None
            tolerance = max(BATCH_EFFECT * first.scores.std(), rounding)
            depends_on_batch = _differ(replace(again, decisions=None), first[rows], tolerance)
            if not (depends_on_batch or _differ(predict(sample), again, rounding)):
                return None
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
