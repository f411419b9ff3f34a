"""Sort examples into a canonical order, select subsets, and repeat examples for models that sample their replies."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_rows
from claimcard.data.annotations import Marks
from claimcard.data.coded import Coded
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.tables import keys_of


class Ordered(NamedTuple):
    """Examples in canonical order, with each one's row number in the user's data and a fingerprint of the data.

    The examples are repeated `samples` times.
    """

    examples: Examples
    given_rows: Indices
    fingerprint: str
    samples: int = 1


def canonical_order(examples: Examples) -> Ordered:
    """Sort examples independently of their original order, so that shuffling a file does not change the card."""
    columns = list(filter(None, (examples.pair, examples.group, examples.concept, examples.label, *examples.by)))
    if examples.pair:  # Pairs stay together. No two members have the same concept value.
        order = np.argsort(examples.pair.codes * examples.concept.count + examples.concept.narrow_codes)
        ordered = select_examples(examples, order)
        digests = ordered.inputs.digest_array()
    else:  # Rows are sorted by content. lexsort sorts by its last key first.
        digests = examples.inputs.digest_array()
        keys: list[Any] = [column.narrow_codes for column in reversed(columns)]
        if examples.recorded:  # The inputs may be equal, so the outputs break ties.
            keys = [*examples.recorded.scores.reshape(len(examples), -1).T, *keys]
        order = np.lexsort([*keys, keys_of(digests).view(np.uint64)])
        ordered, digests = select_examples(examples, order), digests[order]

    fingerprint = hashlib.sha256()
    for text in _as_json([column.coded.take(order) for column in columns]):
        fingerprint.update(text.encode())
    fingerprint.update(digests.data)
    for marks in ordered.inputs.marks or ():
        fingerprint.update(ascii((marks.answers, sorted(marks.spans.items()))).encode())
    if ordered.placebo:
        fingerprint.update(ordered.placebo.digest_array().data)
    return Ordered(ordered, order, fingerprint.hexdigest()[:16])


def _as_json(columns: list[Coded]) -> Iterator[str]:
    """Yield the text of `json.dumps` for a list of columns, in pieces."""
    for position, column in enumerate(columns):
        for number, cells in enumerate(column.batches()):
            yield (", " if number else "], [" if position else "[[") + json.dumps(cells)[1:-1]
    yield "]]"


def select_examples(examples: Examples, rows: Indices) -> Examples:
    """Select these rows, in this order. They must consist of complete pairs."""

    def cells(column: Column | None) -> Any:
        return column and column.take(rows)

    part = Examples(
        examples.inputs.take(rows),
        cells(examples.concept),
        cells(examples.label),
        cells(examples.pair),
        cells(examples.group),
        placebo=examples.placebo and examples.placebo.take(rows),
        by={column.name: cells(column) for column in examples.by},
        numeric=examples.numeric,
        name=examples.concept.name,
    )
    part.notes = examples.notes
    part.merged = examples.merged
    part.concept_columns = examples.concept_columns
    part.original_values = examples.original_values
    part.whole_rows = examples.whole_rows and examples.whole_rows.take(rows)
    part.recorded = examples.recorded and examples.recorded.take(rows)
    part.candidates = examples.candidates and examples.candidates.take(rows)
    return part


def repeat_for_sampling(data: Ordered, samples: int, seed: int) -> Ordered:
    """Repeat all rows `samples` times, to sample several replies to each. The copies of a pair form one group."""
    original = data.examples
    count = len(original)
    check_rows(count * samples, f"{samples:,} samples of each input")
    rows = np.tile(np.arange(count), samples)
    sample = np.repeat(np.arange(samples), count)
    unit = original.pair.codes if original.pair else np.arange(count)

    examples = select_examples(original, np.arange(count))
    examples.before_sampling = original
    examples.concept = original.concept.take(rows)
    examples.label = original.label and original.label.take(rows)
    examples.by = [column.take(rows) for column in original.by]
    examples.group = (original.group or original.pair or Column.of("group", unit, count)).take(rows)
    if original.pair:
        ids = [f"{pair}, sample {index + 1}" for pair, index in zip(original.pair.cells(rows), sample, strict=True)]
        examples.pair = Column.of("pair", ids, len(rows))

    # Common random numbers: replies then differ within a pair only where the model's probabilities do.
    draws = [(seed, int(unit[row]), int(index)) for row, index in zip(rows, sample, strict=True)]
    for name in ("inputs", "placebo"):
        if (inputs := getattr(original, name)) is not None:
            copies = inputs.take(rows)
            marks = copies.marks or [Marks()] * len(rows)
            seeded = [replace(row_marks, draw=draw) for row_marks, draw in zip(marks, draws, strict=True)]
            setattr(examples, name, replace(copies, marks=seeded))
    return Ordered(examples, data.given_rows[rows], data.fingerprint, samples)
