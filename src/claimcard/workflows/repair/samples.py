"""The data of a repair: rows with the original model's outputs, and their split into fitting, validation and test."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.stats import codes, means_by, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.data.units import independent_units, resampled_groups
from claimcard.data.words import words_in
from claimcard.evidence.comparisons import Swaps, paired_swaps
from claimcard.evidence.error_rates import true_values
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.model.subject import Subject

UNUSED, FIT, VALIDATION, TEST = -1, 0, 1, 2
PAIR_SHARES = (0.42, 0.14, 0.44)
MANY_PAIRS_SHARES = (0.25, 0.11, 0.64)
ENOUGH_TO_FIT = 500  # Groups. Further ones are of more use to the test, whose bounds must hold in every class.
GUARD_SHARES = (0.0, 0.2, 0.8)  # Nothing is fitted on a guard.
KEEP_SHARES = (0.4, 0.1, 0.5)
MAX_CLUSTER_SHARE = 0.2
MIN_SHARE = 0.02
SAME_TEXT = 0.75  # The cosine similarity of two texts' sets of words.
CHUNK_ROWS = 500


@dataclass(frozen=True, eq=False)
class Sample:
    """Pairs, or ordinary rows, each of which is treated as a pair with one member.

    Attributes:
        raw: The original model's outputs.
        truth: Each row's true class, or a regressor's true value, if the labels provide it.
        value: Each row's concept value, if it has one.
        by: The named groups.
    """

    inputs: Rows
    pair: Indices
    group: Indices
    value: Indices | None
    truth: Floats | None
    raw: Floats
    by: Sequence[Column] = ()

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Indices) -> "Sample":
        value = None if self.value is None else self.value[rows]
        truth = None if self.truth is None else self.truth[rows]
        by = [column.take(rows) for column in self.by]
        inputs = self.inputs.take(rows)
        return Sample(inputs, codes(self.pair[rows]), self.group[rows], value, truth, self.raw[rows], by)

    def at_most(self, rows: int, rng: np.random.Generator) -> "Sample":
        """Return a random sample of whole pairs, with about `rows` rows at most."""
        return self.take(whole_pairs(self.pair, rows, rng))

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


def whole_pairs(pair: Indices, rows: int, rng: np.random.Generator) -> Indices:
    """Return the positions in `pair` of a random sample of whole pairs, with about `rows` rows at most."""
    pair = codes(pair)
    count = max(rows * (pair.max() + 1) // len(pair), 2)
    return np.flatnonzero(rng.permutation(pair.max() + 1)[pair] < count)


@dataclass(eq=False)
class InputSet:
    """One of the user's sets of inputs. The original model is run on a row only when its output is first needed.

    Attributes:
        group: Each row's independent unit, once `merge_duplicates` has run.
        part: Each row's split, once it is assigned.
    """

    original: Subject
    inputs: Rows
    pair: Indices
    group: Indices
    value: Indices | None
    label: Column | None
    by: Sequence[Column]
    part: Indices = field(init=False)
    _raw: Floats | None = field(default=None, init=False)

    @classmethod
    def of(cls, original: Subject, examples: Examples) -> "InputSet":
        assert examples.pair is not None
        pair, group = examples.pair.codes, (examples.group or examples.pair).codes
        return cls(original, examples.inputs, pair, group, examples.concept.codes, examples.label, examples.by)

    def remember(self, rows: Indices, raw: Floats) -> None:
        if self._raw is None:
            self._raw = np.full((len(self.inputs), raw.shape[1]), np.nan)
        self._raw[rows] = raw

    def raw(self, rows: Indices, multiple: float = 0) -> Floats:
        """Return the original's outputs. `multiple` is the length of the whole repair, relative to this pass."""
        missing = rows if self._raw is None else rows[np.isnan(self._raw[rows, 0])]
        if len(missing):
            with progress.stage("Running the original model"), progress.forecast("This repair", multiple):
                self.remember(missing, to_floats(self.original.predict(self.inputs.take(missing))))
        assert self._raw is not None
        return self._raw[rows]

    def rows_in(self, *parts: int) -> Indices:
        return np.flatnonzero(np.isin(self.part, parts))

    def sample(self, rows: Indices, outputs: Outputs) -> Sample:
        truth = true_values(outputs, self.label)
        return Sample(
            self.inputs.take(rows),
            codes(self.pair[rows]),
            self.group[rows],
            None if self.value is None else self.value[rows],
            None if truth is None else truth[rows],
            self.raw(rows),
            [column.take(rows) for column in self.by],
        )

    @property
    def representatives(self) -> Indices:
        """For each row, the row whose output is used to detect duplicates: itself in a table, else its pair's first."""
        return (
            self.inputs.rows if self.inputs.kind == "table" else np.unique(self.pair, return_index=True)[1][self.pair]
        )

    def merge_duplicates(self, by_outputs: bool = True) -> Indices:
        """Merge the groups of near-duplicates, such as augmented copies of one input. Return the groups to split by.

        Without `by_outputs` the model is not run, so inputs that are close are merged even if it tells them apart.
        """
        rows, positions = np.unique(self.representatives, return_inverse=True)
        scores = self.raw(rows)[positions] if by_outputs else np.zeros((len(positions), 1))
        given, self.group = self.group, independent_units(self.inputs, self.pair, self.group, scores)
        return resampled_groups(self.group, given, self.inputs.rows, 0 * given)


def rule_and_logits(outputs: Outputs, point: OperatingPoint, raw: Floats) -> tuple[Outputs, Floats]:
    """Return one model's decision rule and logits. With `top`, each model has its own cut-off."""
    rule = outputs.at(point, raw)
    return rule, rule.logits(raw)


@dataclass(frozen=True, eq=False)
class SplitRequest:
    """A set of inputs to split: their groups, and the share of groups for fitting, validation and test.

    `earliest` is the first split that each row may be in. A row is unused if its group falls in an earlier one.
    """

    inputs: Rows
    group: Indices
    shares: tuple[float, float, float]
    earliest: Indices | None = None


def pair_shares(groups: int) -> tuple[float, float, float]:
    fit, validation, test = (
        float(np.interp(ENOUGH_TO_FIT / groups, (MANY_PAIRS_SHARES[FIT], PAIR_SHARES[FIT]), ends))
        for ends in zip(MANY_PAIRS_SHARES, PAIR_SHARES, strict=True)
    )
    return fit, validation, test


def assign_splits(sets: Sequence[SplitRequest], seed: int) -> list[Indices]:
    """Assign each row of each set to a split. Groups that share an input, within or across sets, stay together."""
    rng = stream(seed, "repair parts")
    clusters = _clusters(sets)
    part_of_cluster = np.full(max(cluster.max() for cluster in clusters) + 1, UNUSED)
    parts = []
    for division, cluster in zip(sets, clusters, strict=True):
        earliest = 0 * cluster if division.earliest is None else division.earliest
        unassigned = np.unique(cluster[part_of_cluster[cluster] == UNUSED])
        # A group with no row for fitting goes straight to the first split that can use it.
        first_possible = np.full(len(part_of_cluster), TEST)
        np.minimum.at(first_possible, cluster, earliest)
        reserved = unassigned[first_possible[unassigned] > FIT]
        part_of_cluster[reserved] = first_possible[reserved]
        taken = np.bincount(first_possible[reserved], minlength=3) / max(len(unassigned), 1)
        shares = np.maximum(division.shares - taken, MIN_SHARE * (taken > 0))
        free = rng.permutation(unassigned[first_possible[unassigned] == FIT])
        quantiles = (np.arange(len(free)) + 0.5) / max(len(free), 1)
        part_of_cluster[free] = np.searchsorted(np.cumsum(shares / shares.sum()), quantiles).clip(max=TEST)
        parts.append(np.where(part_of_cluster[cluster] >= earliest, part_of_cluster[cluster], UNUSED))
    return parts


def follow_similar_texts(keep: InputSet, pairs: Sequence[InputSet]) -> None:
    """Move each ordinary text to the split of the pair that was made from it, which need not contain it unchanged."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts, parts = [], []
    for each in pairs:
        rows = np.intersect1d(each.representatives, each.rows_in(FIT, VALIDATION, TEST))
        texts += [" ".join(each.inputs.parts(row)) for row in rows.tolist()]
        parts += each.part[rows].tolist()
    count = len(texts)
    texts += [" ".join(keep.inputs.parts(row)) for row in range(len(keep.inputs))]
    vectors = TfidfVectorizer(analyzer=lambda text: words_in(text.casefold()) or [text], binary=True).fit_transform(
        texts
    )
    moved = np.full(keep.group.max() + 1, UNUSED)
    for start in range(0, len(keep.inputs), CHUNK_ROWS):
        similarity = vectors[count + start :][:CHUNK_ROWS] @ vectors[:count].T
        is_copy: Flags = similarity.max(1).toarray().ravel() >= SAME_TEXT
        nearest = np.asarray(similarity.argmax(1)).ravel()
        moved[keep.group[start : start + CHUNK_ROWS][is_copy]] = np.array(parts)[nearest[is_copy]]
    keep.part = np.where(moved[keep.group] == UNUSED, keep.part, moved[keep.group])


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
