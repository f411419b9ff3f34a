"""Borrowing a model for an experiment on some examples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.data.order import Ordered, canonical
from claimcard.data.replicates import replicated
from claimcard.data.rows import Rows
from claimcard.measure.design import swaps_of
from claimcard.measure.swaps import Swaps
from claimcard.models.anatomy import Anatomy
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.predictor_anatomy import PredictorAnatomy
from claimcard.models.predictors.runner import PredictorRunner
from claimcard.models.runner import ModuleRunner, Runner
from claimcard.models.running.replies import samples_of
from claimcard.models.running.shares import OnWorkers
from claimcard.models.subject import Subject, as_subject, is_predictor, opened
from claimcard.models.taking.binding import taken_by


@dataclass(frozen=True, eq=False)
class Setup:
    """What is settled before any example is run. `data` is in an order that does not depend on the user's."""

    model: Anatomy
    data: Ordered
    swaps: Swaps
    sites: tuple[Site, ...]


@contextmanager
def connect(
    subject: Subject,
    examples: Examples,
    sites: Sequence[Site] | None,
    also: Sequence[Site] = (),
    needs_later_sites: bool = False,
    seed: int = 0,
    workers: OnWorkers | None = None,
) -> Iterator[tuple[Runner, Setup]]:
    """A runner whose inputs are the examples, followed by their placebo twins if they have any.

    Args:
        sites: Those to study, or None for the model's default sites. Those in `also` join them.
        needs_later_sites: Whether to find the default sites in any case, as places to look downstream.
        seed: Sets the random numbers of sampled replies.
        workers: Those that share the first pass.
    """
    data, swaps = _in_order(as_subject(subject), examples, seed)
    with opened(subject, *_fed(data.examples)) as session:
        usual = default_sites(session) if sites is None or needs_later_sites else []
        chosen = tuple(dict.fromkeys([*(usual if sites is None else sites), *also]))
        if not chosen:
            raise InputError("sites is empty. Name at least one, or leave it out for the default sites.")
        yield (
            ModuleRunner(session, data.fingerprint, workers),
            Setup(Anatomy(subject, session, usual), data, swaps, chosen),
        )


@contextmanager
def connect_without_sites(
    subject: Subject, examples: Examples, seed: int = 0, workers: OnWorkers | None = None
) -> Iterator[tuple[Runner, Setup]]:
    """The same, for an experiment that reads only the outputs."""
    data, swaps = _in_order(subject, examples, seed)
    inputs, pair = _fed(data.examples)
    if is_predictor(subject):
        runner = PredictorRunner(subject.interface, inputs, subject.output, workers)
        # Pairs differ as the user gave them, even if the model takes none of the columns that change.
        given = data.examples.whole_rows or inputs
        yield runner, Setup(PredictorAnatomy(subject, runner, given), data, swaps, ())
        return
    with opened(subject, inputs, pair) as session:
        yield ModuleRunner(session, data.fingerprint, workers), Setup(Anatomy(subject, session, ()), data, swaps, ())


def check_sites(subject: Subject, examples: Examples, sites: Sequence[Site]) -> None:
    """Refuse a site that the model lacks, from a few rows alone."""
    with opened(subject, taken_by(subject.interface, examples).inputs.take(np.arange(3))) as session:
        for site in sites:
            session.hook_point(site)


def _in_order(subject: Subject, examples: Examples, seed: int) -> tuple[Ordered, Swaps]:
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    data = canonical(taken_by(subject.interface, examples.before_sampling or examples))
    swaps = swaps_of(data.examples)
    if (samples := samples_of(subject.interface)) > 1:
        rows = len(data.examples)
        data = replicated(data, samples, seed)
        swaps = swaps.repeated(samples, rows, is_paired=examples.pair is not None)
    return data, swaps


def _fed(examples: Examples) -> tuple[Rows, Indices | None]:
    """The examples' inputs and then their placebo twins, with each one's pair."""
    if examples.pair is None:
        return examples.inputs, None
    pair = examples.pair.codes
    if examples.placebo is None:
        return examples.inputs, pair
    alone = len(pair) + np.arange(len(pair))  # A twin is in no pair.
    return examples.inputs.followed_by(examples.placebo), np.append(pair, alone)
