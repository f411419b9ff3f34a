"""What a set of examples allows: the concept to probe for, and the swaps to try. None of it needs the model."""

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.errors import TooFewExamplesError
from claimcard.core.record import Value
from claimcard.core.stats import distinct_within
from claimcard.data.examples import Examples
from claimcard.data.limits import MOST_VALUES
from claimcard.geometry.targets import Targets
from claimcard.measure.swaps import Swaps, to_every_other_value, within_pairs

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
