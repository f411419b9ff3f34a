"""Rows with the original model's outputs on them, as a repair is fitted and judged on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.core.stats import codes, distinct_within
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.measure.labels import class_of_each_label
from claimcard.measure.swaps import Swaps, within_pairs
from claimcard.models.subject import Subject


@dataclass(frozen=True, eq=False)
class Sample:
    """Pairs, or ordinary rows, which are then each a pair of one.

    Attributes:
        raw: The original's outputs.
        truth: Each row's right class, or a regressor's right value, where the labels tell it.
        value: Each row's concept value, if it has one.
    """

    inputs: Rows
    pair: Indices
    group: Indices
    value: Indices | None
    truth: Floats | None
    raw: Floats

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Indices) -> "Sample":
        value = None if self.value is None else self.value[rows]
        truth = None if self.truth is None else self.truth[rows]
        return Sample(self.inputs.take(rows), codes(self.pair[rows]), self.group[rows], value, truth, self.raw[rows])

    def at_most(self, rows: int, rng: np.random.Generator) -> "Sample":
        """Whole pairs, drawn at random."""
        pairs = self.pair.max() + 1
        count = max(rows * pairs // len(self), 2)
        return self.take(np.flatnonzero(rng.permutation(pairs)[self.pair] < count))

    @cached_property
    def couples(self) -> Swaps:
        """Every two members of a pair, once."""
        assert self.value is not None
        swaps = within_pairs(self.pair, self.value, list(range(self.value.max() + 1)), numeric=True)
        return swaps.take(swaps.forward)

    def outputs_of(self, subject: Subject) -> Floats:
        return to_floats(subject.predict(self.inputs))


def truth_of(outputs: Outputs, label: Column | None) -> Floats | None:
    if label is None or outputs.kind != "value":
        classes = class_of_each_label(outputs, label)
        return None if classes is None else classes.astype(float)
    try:
        return np.array(label.values, dtype=float)[label.codes] if len(outputs.names) == 1 else None
    except ValueError:  # A regressor's labels may be names of something else.
        return None


def sample_of(examples: Examples, outputs: Outputs, raw: Floats) -> Sample:
    """A label that changes with the concept tells nothing of the task that is left without it."""
    assert examples.pair is not None
    pair = examples.pair.codes
    label = examples.label
    if label and distinct_within(pair, label.codes).max() > 1:
        label = None
    group = (examples.group or examples.pair).codes
    return Sample(examples.inputs, pair, group, examples.concept.codes, truth_of(outputs, label), raw)


def reading(outputs: Outputs, point: OperatingPoint, raw: Floats) -> tuple[Outputs, Floats]:
    """How one model's outputs are read, and their logits. A top share has its own cut-off for each model."""
    own = outputs.at(point, raw)
    return own, own.logits(raw)
