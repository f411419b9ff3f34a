"""Connecting any model to some examples, for an experiment that reads only its outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.data.examples import Examples
from claimcard.data.order import Ordered, canonical
from claimcard.data.replicates import replicated
from claimcard.data.rows import Rows
from claimcard.measure.design import swaps_of
from claimcard.measure.swaps import Swaps
from claimcard.models.interface import OnWorkers
from claimcard.models.observation import ModelFacts, OutputRunner
from claimcard.models.predictor_anatomy import PredictorAnatomy
from claimcard.models.predictors.runner import PredictorRunner
from claimcard.models.subject import Subject
from claimcard.models.taking.binding import taken_by


@dataclass(frozen=True, eq=False)
class Setup:
    """What is settled before any example is run. `data` is in an order that does not depend on the user's."""

    model: ModelFacts
    data: Ordered
    swaps: Swaps


@contextmanager
def connect_without_sites(
    subject: Subject, examples: Examples, seed: int = 0, workers: OnWorkers | None = None
) -> Iterator[tuple[OutputRunner, Setup]]:
    """A runner whose inputs are the examples, followed by their placebo twins if they have any.

    Args:
        seed: Sets the random numbers of sampled replies.
        workers: Those that share the first pass.
    """
    data, swaps = ordered_examples(subject, examples, seed)
    inputs, pair = inputs_and_twins(data.examples)
    if subject.is_predictor:
        runner = PredictorRunner(subject.interface, inputs, subject.output, workers)
        # Pairs differ as the user gave them, even if the model takes none of the columns that change.
        given = data.examples.whole_rows or inputs
        yield runner, Setup(PredictorAnatomy(subject, runner, given), data, swaps)
        return
    with optional.network_backend().connected(subject, inputs, pair, data.fingerprint, workers) as (network, facts):
        yield network, Setup(facts, data, swaps)


def ordered_examples(subject: Subject, examples: Examples, seed: int) -> tuple[Ordered, Swaps]:
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    data = canonical(taken_by(subject.interface, examples.before_sampling or examples))
    swaps = swaps_of(data.examples)
    if (samples := subject.interface.replies_per_input) > 1:
        rows = len(data.examples)
        data = replicated(data, samples, seed)
        swaps = swaps.repeated(samples, rows, is_paired=examples.pair is not None)
    return data, swaps


def inputs_and_twins(examples: Examples) -> tuple[Rows, Indices | None]:
    """The examples' inputs and then their placebo twins, with each one's pair."""
    if examples.pair is None:
        return examples.inputs, None
    pair = examples.pair.codes
    if examples.placebo is None:
        return examples.inputs, pair
    alone = len(pair) + np.arange(len(pair))  # A twin is in no pair.
    return examples.inputs.followed_by(examples.placebo), np.append(pair, alone)
