"""The variants of a concept value, such as the names that stand for a gender, or the positions of a mark.

A repair can memorise the variants that it is fitted on, so some are reserved for validation and for the test. They are
read from the pairs: a variant is a word, a cell or a place in which a member differs from the rest of its pair.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from claimcard.core.arrays import Indices, to_numpy
from claimcard.core.stats import codes, distinct_within, membership
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.data.words import words_in
from claimcard.workflows.repair.marks import changed_regions
from claimcard.workflows.repair.samples import FIT, TEST, VALIDATION
from claimcard.workflows.screen.images import PixelFormat
from claimcard.workflows.screen.result import Region

MIN_VARIANTS = 3
MAX_FREQUENCY = 0.4  # A more frequent variant, such as "he", is too important to leave out of the fitting.
MIN_COVERAGE = 0.3  # The share of a value's members that its variants must account for.
SPECIFIC = 0.9  # The share of a variant's occurrences that must be under one value.
RESERVED = {TEST: 0.36, VALIDATION: 0.48}  # The cumulative shares of the pairs that may have a reserved variant.
MAX_RESERVED = 0.65


@dataclass(frozen=True, eq=False)
class Differences:
    """What sets each member apart from the rest of its pair. `occurs` is `[rows, names]`."""

    occurs: sparse.csc_array
    names: list[Hashable]

    @classmethod
    def of(cls, per_row: Iterable[Iterable[Hashable]]) -> "Differences":
        column_of: dict[Hashable, int] = {}
        columns = [[column_of.setdefault(name, len(column_of)) for name in names] for names in per_row]
        rows = np.repeat(np.arange(len(columns)), list(map(len, columns)))
        entries = np.ones(len(rows)), (rows, np.array([each for row in columns for each in row], dtype=np.intp))
        return cls(sparse.csc_array(entries, shape=(len(columns), len(column_of))), list(column_of))


@dataclass(frozen=True, eq=False)
class Variants:
    """A concept's variants, with some of them reserved.

    Attributes:
        earliest: For each row, the first split that its pair may be in.
        reserved: The variants that the fitting never sees. `tested` are those that the validation never sees either.
    """

    earliest: Indices
    reserved: list[Hashable]
    tested: list[Hashable]


def find_variants(examples: Examples, rng: np.random.Generator) -> Variants | None:
    """Reserve some variants, if any value has several that recur. One that never recurs is unseen in any split."""
    assert examples.pair is not None
    pair, value = examples.pair.codes, examples.concept.codes
    for differences in _differences(examples.inputs, pair, value):
        counts = (membership(value, value.max() + 1) @ differences.occurs).toarray()  # [values, names]
        is_variant = (counts > 1) & (counts <= MAX_FREQUENCY * np.bincount(value)[:, None])
        # A word that appears under several values does not stand for one. It is itself a value, from a pooled list.
        is_variant &= counts >= SPECIFIC * counts.sum(0)
        queues = []
        for code, own in enumerate(is_variant):
            covered = differences.occurs @ own > 0
            if own.sum() >= MIN_VARIANTS and covered[value == code].mean() >= MIN_COVERAGE:
                queues.append(rng.permutation(np.flatnonzero(own)))
        if queues:
            return _reserve(differences, pair, queues)
    return None


def _reserve(differences: Differences, pair: Indices, queues: list[Indices]) -> Variants:
    """Reserve variants from each value in turn, and at least one from each for the test."""
    in_pairs = sparse.csc_array(membership(pair, pair.max() + 1) @ differences.occurs)
    earliest = np.full(pair.max() + 1, FIT)
    turns = sorted((turn, variant) for queue in queues for turn, variant in enumerate(queue.tolist()))
    part_of: dict[int, int] = {}
    taken = 0
    for part, limit in RESERVED.items():
        for turn, variant in turns:
            pairs = in_pairs.indices[in_pairs.indptr[variant] : in_pairs.indptr[variant + 1]]
            new = pairs[earliest[pairs] == FIT]
            allowed = MAX_RESERVED if part == TEST and not turn else limit
            if variant not in part_of and taken + len(new) <= allowed * len(earliest):
                earliest[new], part_of[variant] = part, part
                taken += len(new)
    names = differences.names
    tested = [names[variant] for variant, part in part_of.items() if part == TEST]
    return Variants(earliest[pair], [names[variant] for variant in part_of], tested)


def _differences(inputs: Rows, pair: Indices, value: Indices) -> Iterator[Differences]:
    """Yield each way to describe the differences within pairs, for this kind of input."""
    last_value = np.zeros(pair.max() + 1, dtype=np.intp)
    np.maximum.at(last_value, pair, value)
    is_last = value == last_value[pair]  # A place belongs to the whole pair, and is counted for this member.
    if (pixel_format := PixelFormat.of(inputs)) is not None:
        regions = _containing_regions(changed_regions(inputs, pair, pixel_format))
        yield Differences.of([regions[code]] * last for code, last in zip(pair.tolist(), is_last.tolist(), strict=True))
        return
    if (words := _words(inputs)) is not None:
        yield _differing_words(words, pair)
    if (table := inputs.as_table()) is not None:
        cells: list[list[Hashable]] = [[] for _ in pair]
        for name, column in table.frame.items():
            cell = codes(column.map(str).to_numpy(str) if column.dtype.kind == "O" else column.factorize()[0])
            differs = (distinct_within(pair, cell) > 1)[pair]
            for row in np.flatnonzero(differs & (np.bincount(cell, differs)[cell] > 1)).tolist():
                cells[row].append((name, cell[row]))
            for row in np.flatnonzero(differs & is_last).tolist() if not differs.all() else ():
                cells[row].append((name,))
        yield Differences.of(cells)


def _words(inputs: Rows) -> list[list[Hashable]] | None:
    """Return each row's words or token ids, or None if it has neither."""
    if inputs.is_text:
        return [list(words_in(" ".join(inputs.parts(row)).casefold())) for row in range(len(inputs))]
    if inputs.kind == "dict" and "input_ids" in inputs.items[0]:
        return [to_numpy(inputs.items[row]["input_ids"]).ravel().tolist() for row in range(len(inputs))]
    if inputs.kind == "tensor" and to_numpy(inputs.items[0]).dtype.kind in "iu":
        return [to_numpy(inputs.items[row]).ravel().tolist() for row in range(len(inputs))]
    return None


def terms_of_members(inputs: Rows, pair: Indices) -> list[str]:
    """Return the words in which each text differs from the rest of its pair."""
    differences = _differing_words(_words(inputs) or [], pair)
    by_row = differences.occurs.tocsr()
    rows = np.split(by_row.indices, by_row.indptr[1:-1])
    return [" ".join(str(differences.names[word]) for word in row) or "(none)" for row in rows]


def _differing_words(words: list[list[Hashable]], pair: Indices) -> Differences:
    shared: dict[int, set[Hashable]] = {}
    for code, own in zip(pair.tolist(), words, strict=True):
        shared[code] = shared.get(code, set(own)) & set(own)
    return Differences.of(
        dict.fromkeys(word for word in own if word not in shared[code])
        for code, own in zip(pair.tolist(), words, strict=True)
    )


def _containing_regions(regions: list[Region | None]) -> list[Region | None]:
    """Replace each region by the largest that contains it, since some of a mark's pixels may match the image."""
    distinct = sorted(filter(None, set(regions)), key=lambda each: (-each.area, each))
    edges = np.array(distinct).reshape(-1, 4) * [1, 1, -1, -1]
    container = {each: distinct[(edges <= own).all(1).argmax()] for each, own in zip(distinct, edges, strict=True)}
    return [each and container[each] for each in regions]
