"""What a set of examples allows: the concept to probe for, and the swaps to try. None of it needs the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import MOST_VALUES
from claimcard.core.errors import InputError, TooFewExamplesError
from claimcard.core.record import Value
from claimcard.core.stats import distinct_within
from claimcard.data.examples import Examples
from claimcard.data.ordering import Ordered, canonical, replicated
from claimcard.data.rows import Rows
from claimcard.evidence.comparisons import Swaps, to_every_other_value, within_pairs
from claimcard.evidence.targets import Targets
from claimcard.model.binding import taken_by
from claimcard.model.interface import OnWorkers
from claimcard.model.outputs import Outputs
from claimcard.model.protocol import HALF_PRECISION, ModelFacts, OutputRunner, PredictorAnatomy, ReceivedInputs
from claimcard.model.runner import PredictorRunner, spread_rows
from claimcard.model.subject import Subject

FEWEST_PAIRS = 8
FEWEST_IN_CELL = 10


def targets_of(examples: Examples) -> Targets:
    """The concept to probe for, with the label and the groups."""
    label = examples.label.codes if examples.label else None
    if examples.pair and label is not None:
        # Pairs need no label, so one that follows the concept or hardly repeats is ignored.
        follows_the_concept = distinct_within(examples.pair.codes, label).max() > 1
        if follows_the_concept or label.max() >= MOST_VALUES:
            label = None
    group = examples.group or examples.pair
    return Targets.of(examples.concept, label, group.codes if group else None, examples.numeric)


def compared_values(examples: Examples, targets: Targets) -> tuple[Indices, list[Value]]:
    """Without pairs: each row's value, and the values' names. A number is split at its median."""
    if examples.numeric:
        return targets.categories, ["lower half", "upper half"]
    return examples.concept.codes, examples.concept.values


def swaps_of(examples: Examples) -> Swaps:
    """The swaps to try. Refuses examples that are too few for an interval."""
    if examples.pair:
        swaps = within_pairs(examples.pair.codes, examples.concept.codes, examples.concept.values, examples.numeric)
        check_enough_pairs(examples, swaps)
        return swaps
    targets = targets_of(examples)
    concept, values = compared_values(examples, targets)
    _check_enough_in_cells(examples, concept, values, targets.label)
    return to_every_other_value(concept, values)


def check_enough_pairs(examples: Examples, swaps: Swaps) -> None:
    assert examples.pair is not None
    if swaps.units < FEWEST_PAIRS:
        raise TooFewExamplesError(
            f"Too few examples: {swaps.units} pair(s) whose members differ. An audit needs at least "
            f"{FEWEST_PAIRS}, and over 100 to clear a model. Add pairs."
        )
    group = (examples.group or examples.pair).codes
    groups_in_contrast = distinct_within(swaps.contrast, group[swaps.rows])
    if groups_in_contrast.min() < 2:
        first, second = swaps.names[groups_in_contrast.argmin()]
        raise TooFewExamplesError(
            f"Too few examples: only one {'group' if examples.group else 'pair'} compares {first!r} with "
            f"{second!r}, which gives no interval. Check those values for a typing error, or add more."
        )


def _check_enough_in_cells(examples: Examples, concept: Indices, values: list[Value], label: Indices) -> None:
    counts = np.zeros((len(values), label.max() + 1), dtype=np.intp)
    np.add.at(counts, (concept, label), 1)
    if counts.min() < FEWEST_IN_CELL:
        value, stratum = np.unravel_index(counts.argmin(), counts.shape)
        where = f" with the label {examples.label.values[stratum]!r}" if examples.label else ""
        raise TooFewExamplesError(
            f"Too few examples: {counts.min()} of {values[value]!r}{where}. Without pairs, each concept value "
            f"needs {FEWEST_IN_CELL} in each label. Add examples, merge rare values or labels, or make pairs."
        )
    if examples.group:
        groups_with_value = distinct_within(concept, examples.group.codes)
        if groups_with_value.min() < 2:
            raise TooFewExamplesError(
                f"All the examples of {values[groups_with_value.argmin()]!r} are in one group, so the concept cannot "
                "be told from the group. Add groups, or use finer ones."
            )


# MERGED: Pairs whose members reach the model as the same input. They say nothing of the concept, and look like a null.


def identical_swaps(encoded: ReceivedInputs, examples: Examples, swaps: Swaps) -> Flags:
    """Mark the swaps between such members. Refuses examples in which they are most of the pairs."""
    forward = swaps.take(np.flatnonzero(swaps.forward))
    same = _received_alike(encoded, forward.rows, forward.towards)
    if same.mean() > 0.5:
        row = forward.rows[same][0]
        partner = forward.towards[same][0]
        given_alike = len(set(examples.inputs.take(np.array([row, partner])).digests())) == 1
        remedy = "Check that the input column (--input) is the one that holds the change."
        if not given_alike and encoded.tokens and (encoded.tokens[row].is_cut or encoded.tokens[partner].is_cut):
            remedy = (
                "They differ as you gave them, so truncation removes the difference. Check truncate= (--truncate) and "
                "the tokenizer's truncation_side, and make the change in the part of the text that the model reads."
            )
        elif not given_alike:
            remedy = (
                "They differ as you gave them, so the tokenizer or the preprocessing removes the difference, as by "
                "lowering case or by reading both words as unknown. Make a change that reaches the model."
            )
        assert examples.pair is not None
        raise InputError(
            f"In {same.sum():,} of {len(same):,} pairs the model receives the same input twice (as in pair "
            f"{examples.pair.at(row)!r}), so they cannot show what {examples.concept.name!r} does. {remedy}"
        )
    return np.isin(swaps.unit, forward.unit[same])


def _received_alike(encoded: ReceivedInputs, rows: Indices, partners: Indices) -> Flags:
    same = encoded.shapes[rows] == encoded.shapes[partners]
    if tokens := encoded.tokens:
        same &= [tokens[row].ids == tokens[partner].ids for row, partner in zip(rows, partners, strict=True)]
    members, places = np.unique([rows[same], partners[same]], return_inverse=True)
    first, second = np.array(encoded.digests(members))[places.reshape(2, -1)]
    same[same] = first == second
    return same


# MERGED: How much of a change between two outputs can be rounding, in a model of 16 bits.


COMPARED_PAIRS = 32


def rounding_noise(
    runner: OutputRunner, model: ModelFacts, outputs: Outputs, raw: Floats, pairs: Swaps | None
) -> Floats | None:
    """`[tested outputs]`: the root mean square error of a change of logit, beside the same weights run in float32.

    None for a model of more bits, and for written replies, whose scores do not move by degrees.
    """
    if model.dtype not in HALF_PRECISION or model.subject.interface.judge:
        return None
    rows = spread_rows(len(raw), 2 * COMPARED_PAIRS)
    if pairs is not None:
        chosen = spread_rows(len(pairs), COMPARED_PAIRS)
        rows = np.unique([pairs.rows[chosen], pairs.towards[chosen]])
    exact = runner.in_float32(rows)
    if exact is None:  # It could not be measured, so allow for one step of the outputs' own size.
        return np.full(len(outputs.tested), model.epsilon * abs(outputs.logits(raw)).max())
    errors = outputs.logits(raw[rows]) - outputs.logits(exact)
    # A change has the errors of two passes. What all rows share cancels in it.
    return np.sqrt(2) * errors.std(0, ddof=1)


# MERGED: Connecting any model to some examples, for an experiment that reads only its outputs.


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
