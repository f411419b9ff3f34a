"""The design of an audit: the probe targets and the swaps that a set of examples supports.

This module also binds the examples to a model, detects pairs whose members reach the model as identical inputs, and
measures the rounding noise of a 16-bit model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import DEFAULT_GIGABYTES, MAX_DISTINCT_VALUES, MAX_INPUT_ROWS
from claimcard.core.errors import InputError, TooFewExamplesError
from claimcard.core.record import Value
from claimcard.core.stats import codes, distinct, distinct_within
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.ordering import Ordered, canonical_order, repeat_for_sampling
from claimcard.data.rows import Rows
from claimcard.evidence.comparisons import Swaps, paired_swaps, unpaired_swaps
from claimcard.evidence.targets import Targets
from claimcard.model.binding import bind_examples
from claimcard.model.interface import OnWorkers
from claimcard.model.outputs import Outputs
from claimcard.model.protocol import HALF_PRECISION, ModelFacts, OutputRunner, PredictorFacts, ReceivedInputs
from claimcard.model.runner import PredictorRunner, fixed_row_sample
from claimcard.model.subject import Subject

MIN_PAIRS = 8
MIN_CELL_SIZE = 10
FLOAT32_CHECK_PAIRS = 32
# The peak memory of a binary classifier's audit, with labels, groups and subgroups.
BYTES_PER_PAIRED_ROW, BYTES_PER_UNPAIRED_ROW, BYTES_PER_SWAP = 140, 230, 60


def targets_of(examples: Examples) -> Targets:
    """Return the concept as a probe target, with the labels and groups."""
    label = stratifying_label(examples)
    return Targets.of(examples.concept, label.codes if label else None, groups_of(examples), examples.numeric)


def stratifying_label(examples: Examples) -> Column | None:
    """Return the label. Pairs need none, so ignore one that varies within a pair or has too many distinct values."""
    label, pair = examples.label, examples.pair
    if not (label and pair):
        return label
    has_too_many = label.narrow_codes.max() >= MAX_DISTINCT_VALUES
    return None if has_too_many or distinct_within(pair.narrow_codes, label.narrow_codes).max() > 1 else label


def groups_of(examples: Examples) -> Indices:
    """Return each row's group as the user gave it: its group, or else its pair, or else the row itself."""
    group = examples.group or examples.pair
    return group.codes if group else np.arange(len(examples))


def compared_values(examples: Examples, targets: Targets) -> tuple[Indices, list[Value]]:
    """Return each unpaired row's value code, and the values' names. A numeric concept is split at its median."""
    if examples.numeric:
        return targets.categories, ["lower half", "upper half"]
    return examples.concept.codes, examples.concept.values


def swaps_of(examples: Examples) -> Swaps:
    """Return the swaps to test, or raise an error if there are too few examples for an interval."""
    if examples.pair:
        column = examples.concept
        swaps = paired_swaps(examples.pair.narrow_codes, column.narrow_codes, column.values, examples.numeric)
        check_enough_pairs(examples, swaps)
        return swaps
    targets = targets_of(examples)
    concept, values = compared_values(examples, targets)
    _check_cell_sizes(examples, concept, values, targets.label)
    return unpaired_swaps(concept, values)


def check_enough_pairs(examples: Examples, swaps: Swaps) -> None:
    assert examples.pair is not None
    if swaps.units < MIN_PAIRS:
        raise TooFewExamplesError(
            f"Too few examples: {swaps.units} pair(s) whose members differ. An audit needs at least "
            f"{MIN_PAIRS}, and over 100 to clear a model. Add pairs."
        )
    group = (examples.group or examples.pair).narrow_codes
    groups_in_contrast = distinct_within(swaps.contrast, group[swaps.rows])
    if groups_in_contrast.min() < 2:
        first, second = swaps.names[groups_in_contrast.argmin()]
        raise TooFewExamplesError(
            f"Too few examples: only one {'group' if examples.group else 'pair'} compares {first!r} with "
            f"{second!r}, which gives no interval. Check those values for a typing error, or add more."
        )


def _check_cell_sizes(examples: Examples, concept: Indices, values: list[Value], label: Indices) -> None:
    counts = np.zeros((len(values), label.max() + 1), dtype=np.intp)
    np.add.at(counts, (concept, label), 1)
    if counts.min() < MIN_CELL_SIZE:
        value, stratum = np.unravel_index(counts.argmin(), counts.shape)
        where = f" with the label {examples.label.values[stratum]!r}" if examples.label else ""
        raise TooFewExamplesError(
            f"Too few examples: {counts.min()} of {values[value]!r}{where}. Without pairs, each concept value "
            f"needs {MIN_CELL_SIZE} in each label. Add examples, merge rare values or labels, or make pairs."
        )
    if examples.group:
        groups_with_value = distinct_within(concept, examples.group.codes)
        if groups_with_value.min() < 2:
            raise TooFewExamplesError(
                f"All the examples of {values[groups_with_value.argmin()]!r} are in one group, so the concept is "
                "confounded with the group. Add groups, or use finer ones."
            )


def identical_swaps(encoded: ReceivedInputs, examples: Examples, swaps: Swaps) -> Flags:
    """Mark the swaps whose two members reach the model as the same input.

    Such pairs carry no information about the concept, but look like a null result. If they are the majority, raise an
    error.
    """
    forward = swaps.pairs()
    same = _same_model_input(encoded, forward.rows, forward.towards)
    if same.mean() > 0.5:
        row = forward.rows[same][0]
        partner = forward.towards[same][0]
        identical_as_given = len(set(examples.inputs.take(np.array([row, partner])).digests())) == 1
        remedy = "Check that the input column (--input) is the one that holds the change."
        if not identical_as_given and encoded.tokens and (encoded.tokens[row].is_cut or encoded.tokens[partner].is_cut):
            remedy = (
                "They differ as you gave them, so truncation removes the difference. Check truncate= (--truncate) and "
                "the tokenizer's truncation_side, and make the change in the part of the text that the model reads."
            )
        elif not identical_as_given:
            remedy = (
                "They differ as you gave them, so the tokenizer or the preprocessing removes the difference, such "
                "as by lowercasing or by mapping both words to the unknown token. Make a change that reaches the "
                "model."
            )
        assert examples.pair is not None
        raise InputError(
            f"In {same.sum():,} of {len(same):,} pairs the model receives the same input twice (as in pair "
            f"{examples.pair.at(row)!r}), so they cannot show what {examples.concept.name!r} does. {remedy}"
        )
    return np.isin(swaps.unit, forward.unit[same])


def _same_model_input(encoded: ReceivedInputs, rows: Indices, partners: Indices) -> Flags:
    same = encoded.shapes[rows] == encoded.shapes[partners]
    if tokens := encoded.tokens:
        same &= [tokens[row].ids == tokens[partner].ids for row, partner in zip(rows, partners, strict=True)]
    compared = np.stack([rows[same], partners[same]])
    first, second = np.asarray(encoded.digests(distinct(compared)))[codes(compared)]
    same[same] = first == second
    return same


def rounding_noise(
    runner: OutputRunner, model: ModelFacts, outputs: Outputs, raw: Floats, pairs: Swaps | None
) -> Floats | None:
    """Estimate the root mean square rounding error in a logit change, `[tested outputs]`, against a float32 run.

    Returns None for a model with more than 16 bits, and for generated replies, whose scores are not continuous.
    """
    if model.dtype not in HALF_PRECISION or model.subject.interface.judge:
        return None
    rows = fixed_row_sample(len(raw), 2 * FLOAT32_CHECK_PAIRS)
    if pairs is not None:
        chosen = fixed_row_sample(len(pairs), FLOAT32_CHECK_PAIRS)
        rows = np.unique([pairs.rows[chosen], pairs.towards[chosen]])
    exact = runner.in_float32(rows)
    if exact is None:  # The error cannot be measured, so assume one rounding step of the largest output.
        return np.full(len(outputs.tested), model.epsilon * abs(outputs.logits(raw)).max())
    errors = outputs.logits(raw[rows]) - outputs.logits(exact)
    # A change combines the errors of two forward passes. An error common to all rows cancels.
    return np.sqrt(2) * errors.std(0, ddof=1)


@dataclass(frozen=True, eq=False)
class Setup:
    """Everything that is fixed before the model is run. `data` is in a canonical order, independent of the user's."""

    model: ModelFacts
    data: Ordered
    swaps: Swaps


@contextmanager
def connect_without_sites(
    subject: Subject, examples: Examples, seed: int = 0, workers: OnWorkers | None = None
) -> Iterator[tuple[OutputRunner, Setup]]:
    """Bind a model to the examples, for an experiment that needs only its outputs.

    The runner's inputs are the examples, followed by their placebos if there are any.

    Args:
        seed: The seed for sampled replies.
        workers: The workers that share the first pass.
    """
    data, swaps = ordered_examples(subject, examples, seed)
    if subject.is_predictor:
        inputs = inputs_and_placebos(data.examples)[0]
        recorded = data.examples.recorded
        runner = PredictorRunner(subject.interface, inputs, subject.output, workers, recorded, keeps_all_outcomes=False)
        # Compare pair members on the user's whole rows, even if the model accepts none of the changed columns.
        whole_rows = data.examples.whole_rows or inputs
        yield runner, Setup(PredictorFacts(subject, runner, whole_rows), data, swaps)
        return
    inputs, pair = inputs_and_placebos(data.examples)
    with optional.network_backend().connected(subject, inputs, pair, data.fingerprint, workers) as (network, facts):
        yield network, Setup(facts, data, swaps)


def ordered_examples(subject: Subject, examples: Examples, seed: int) -> tuple[Ordered, Swaps]:
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    _check_memory(subject, examples)
    data = canonical_order(bind_examples(subject.interface, examples.before_sampling or examples))
    swaps = swaps_of(data.examples)
    if (samples := subject.interface.replies_per_input) > 1:
        rows = len(data.examples)
        data = repeat_for_sampling(data, samples, seed)
        swaps = swaps.repeated(samples, rows, is_paired=examples.pair is not None)
    return data, swaps


def _check_memory(subject: Subject, examples: Examples) -> None:
    """Refuse a table beyond the usual limit on rows, if its per-row arrays would exceed the memory budget."""
    rows = len(examples)
    if rows <= MAX_INPUT_ROWS or not subject.is_predictor:
        return
    swaps = rows * (1 if examples.numeric else examples.concept.count - 1)
    if examples.pair:
        swaps = int(np.square(np.bincount(examples.pair.narrow_codes)).sum()) - rows
    row_bytes = BYTES_PER_PAIRED_ROW if examples.pair else BYTES_PER_UNPAIRED_ROW
    needed = (row_bytes * rows + BYTES_PER_SWAP * swaps) / 2**30
    if needed > (budget := subject.interface.memory or DEFAULT_GIGABYTES):
        raise InputError(
            f"An audit of these {rows:,} rows needs about {math.ceil(10 * needed) / 10:g} GB, and the memory budget is "
            f"{budget:g} GB. Raise it with memory= (--memory), or use a sample of the rows."
        )


def inputs_and_placebos(examples: Examples) -> tuple[Rows, Indices | None]:
    """Return the examples' inputs followed by their placebos, and each input's pair code."""
    if examples.pair is None:
        return examples.inputs, None
    pair = examples.pair.codes
    if examples.placebo is None:
        return examples.inputs, pair
    placebo_codes = len(pair) + np.arange(len(pair))  # A placebo belongs to no pair.
    return examples.inputs.followed_by(examples.placebo), np.append(pair, placebo_codes)
