"""The data of a repair: rows with the original model's outputs, and their split into fitting, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.stats import codes, distinct_within, means_by, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.data.units import independent_units, resampled_groups
from claimcard.evidence.comparisons import Swaps, paired_swaps
from claimcard.evidence.error_rates import true_classes
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.model.subject import Subject

FIT, VALIDATION, TEST = 0, 1, 2
PAIR_SHARES = (0.42, 0.14, 0.44)
GUARD_SHARES = (0.0, 0.2, 0.8)  # Nothing is fitted on a guard.
KEEP_SHARES = (0.6, 0.1, 0.3)
MAX_CLUSTER_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Sample:
    """Pairs, or ordinary rows, each of which is treated as a pair with one member.

    Attributes:
        raw: The original model's outputs.
        truth: Each row's true class, or a regressor's true value, if the labels provide it.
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
        """Return a random sample of whole pairs, with about `rows` rows at most."""
        pairs = self.pair.max() + 1
        count = max(rows * pairs // len(self), 2)
        return self.take(np.flatnonzero(rng.permutation(pairs)[self.pair] < count))

    @cached_property
    def couples(self) -> Swaps:
        """Each combination of two members of a pair, in one direction only."""
        assert self.value is not None
        swaps = paired_swaps(self.pair, self.value, list(range(self.value.max() + 1)), numeric=True)
        return swaps.take(swaps.forward)

    def pair_means(self, values: Floats) -> Floats:
        """Replace each row of `values` by the mean over its pair, which averages the concept out."""
        return means_by(self.pair, values, self.pair.max() + 1)[self.pair]

    def outputs_of(self, subject: Subject) -> Floats:
        return to_floats(subject.predict(self.inputs))


def truth_of(outputs: Outputs, label: Column | None) -> Floats | None:
    if label is None or outputs.kind != "value":
        classes = true_classes(outputs, label)
        return None if classes is None else classes.astype(float)
    try:
        return np.array(label.values, dtype=float)[label.codes] if len(outputs.names) == 1 else None
    except ValueError:  # A regressor's labels may not be numeric.
        return None


def sample_of(examples: Examples, outputs: Outputs, raw: Floats) -> Sample:
    """Build a sample. Labels that vary within a pair are dropped, since they depend on the concept being removed."""
    assert examples.pair is not None
    pair = examples.pair.codes
    label = examples.label
    if label and distinct_within(pair, label.codes).max() > 1:
        label = None
    group = (examples.group or examples.pair).codes
    return Sample(examples.inputs, pair, group, examples.concept.codes, truth_of(outputs, label), raw)


def rule_and_logits(outputs: Outputs, point: OperatingPoint, raw: Floats) -> tuple[Outputs, Floats]:
    """Return one model's decision rule and logits. With `top`, each model has its own cut-off."""
    rule = outputs.at(point, raw)
    return rule, rule.logits(raw)


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """A set of inputs to split: their groups, and the share of groups for fitting, validation and test."""

    inputs: Rows
    group: Indices
    shares: tuple[float, float, float]

    @classmethod
    def of(cls, examples: Examples, scores: Floats, shares: tuple[float, float, float]) -> "SplitRequest":
        """Group the examples so that near-duplicates, such as augmented copies of one input, stay together."""
        assert examples.pair is not None
        group = (examples.group or examples.pair).codes
        units = independent_units(examples.inputs, examples.pair.codes, group, scores)
        return cls(examples.inputs, resampled_groups(units, group, examples.inputs.rows, 0 * group), shares)


def assign_splits(sets: Sequence[SplitRequest], seed: int) -> list[Indices]:
    """Assign each row of each set to a split. Groups that share an input, within or across sets, stay together."""
    rng = stream(seed, "repair parts")
    clusters = _clusters(sets)
    part_of_cluster = np.full(max(cluster.max() for cluster in clusters) + 1, -1)
    for division, cluster in zip(sets, clusters, strict=True):
        unassigned = rng.permutation(np.unique(cluster[part_of_cluster[cluster] < 0]))
        quantiles = (np.arange(len(unassigned)) + 0.5) / max(len(unassigned), 1)
        part_of_cluster[unassigned] = np.searchsorted(np.cumsum(division.shares), quantiles).clip(max=TEST)
    return [part_of_cluster[cluster] for cluster in clusters]


def _clusters(sets: Sequence[SplitRequest]) -> list[Indices]:
    starts = np.cumsum([0, *(codes(division.group).max() + 1 for division in sets)])
    groups = [codes(division.group) + start for division, start in zip(sets, starts, strict=False)]
    group = np.concatenate(groups)
    content = codes(np.array([digest for division in sets for digest in division.inputs.digests()])) + starts[-1]
    links = sparse.coo_array((np.ones(len(group)), (group, content)), shape=(content.max() + 1,) * 2)
    cluster = connected_components(links, directed=False)[1][: starts[-1]]
    # In a table with few categories, most rows have duplicates by chance. They are separate cases, so link none.
    if np.bincount(cluster).max() > max(MAX_CLUSTER_SHARE * starts[-1], len(sets)):
        return groups
    return [cluster[ids] for ids in groups]
