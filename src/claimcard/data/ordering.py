"""Sort examples into a canonical order, select subsets, and repeat examples for models that sample their replies."""

import hashlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_rows
from claimcard.data.annotations import Marks
from claimcard.data.columns import Column
from claimcard.data.examples import Examples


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
    digests = examples.inputs.digests()
    columns = list(filter(None, (examples.pair, examples.group, examples.concept, examples.label, *examples.by)))
    content = np.frombuffer(b"".join(digests), dtype=np.uint64)[::4]  # The first 8 of each digest's 32 bytes.
    # lexsort sorts by its last key first. Pairs stay together, and unpaired rows are sorted by content.
    keys: list[Any] = [column.codes for column in reversed(columns)]
    if examples.recorded:  # The inputs may be equal, so the outputs break ties.
        keys = [*examples.recorded.scores.reshape(len(examples), -1).T, *keys]
    order = np.lexsort([content, *keys] if examples.pair else [*keys, content])

    ordered = select_examples(examples, order)
    fingerprint = hashlib.sha256(json.dumps([column.cells(order) for column in columns]).encode())
    for row in order:
        fingerprint.update(digests[row])
    for marks in ordered.inputs.marks or ():
        fingerprint.update(ascii((marks.answers, sorted(marks.spans.items()))).encode())
    if ordered.placebo:
        fingerprint.update(b"".join(ordered.placebo.digests()))
    return Ordered(ordered, order, fingerprint.hexdigest()[:16])


def select_examples(examples: Examples, rows: Indices) -> Examples:
    """Select these rows, in this order. They must consist of complete pairs."""

    def cells(column: Column | None) -> Any:
        return column and column.cells(rows)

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
