"""An order of examples that does not depend on the user's."""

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
    """Examples, the row that each had in the user's data, and a fingerprint of them all.

    With several `samples`, the examples are repeated so many times.
    """

    examples: Examples
    given_rows: Indices
    fingerprint: str
    samples: int = 1


def canonical(examples: Examples) -> Ordered:
    """The examples in an order that does not depend on the given one, so that shuffling a file changes no card."""
    digests = examples.inputs.digests()
    columns = list(filter(None, (examples.pair, examples.group, examples.concept, examples.label, *examples.by)))
    content = np.frombuffer(b"".join(digests), dtype=np.uint64)[::4]  # The first 8 of each digest's 32 bytes.
    # lexsort sorts by its last key first. Pairs are kept together, and other rows go by their content.
    keys = [column.codes for column in reversed(columns)]
    order = np.lexsort([content, *keys] if examples.pair else [*keys, content])

    def cells(column: Column | None) -> Any:
        return column and column.cells(order)

    ordered = part_of(examples, order)
    fingerprint = hashlib.sha256(json.dumps(list(map(cells, columns))).encode())
    for row in order:
        fingerprint.update(digests[row])
    for marks in ordered.inputs.marks or ():
        fingerprint.update(ascii((marks.answers, sorted(marks.spans.items()))).encode())
    if ordered.placebo:
        fingerprint.update(b"".join(ordered.placebo.digests()))
    return Ordered(ordered, order, fingerprint.hexdigest()[:16])


def part_of(examples: Examples, rows: Indices) -> Examples:
    """These rows, in this order. They must hold whole pairs."""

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
    return part


# MERGED: Repeating examples, so that a model which samples its replies writes several for each.


def replicated(data: Ordered, samples: int, seed: int) -> Ordered:
    """All the rows once for each sample, one copy after another. The copies of a pair are one group."""
    once = data.examples
    count = len(once)
    check_rows(count * samples, f"{samples:,} samples of each input")
    rows = np.tile(np.arange(count), samples)
    sample = np.repeat(np.arange(samples), count)
    unit = once.pair.codes if once.pair else np.arange(count)

    examples = part_of(once, np.arange(count))
    examples.before_sampling = once
    examples.concept = once.concept.taken(rows)
    examples.label = once.label and once.label.taken(rows)
    examples.by = [column.taken(rows) for column in once.by]
    examples.group = (once.group or once.pair or Column.of("group", unit, count)).taken(rows)
    if once.pair:
        ids = [f"{pair}, sample {index + 1}" for pair, index in zip(once.pair.cells(rows), sample, strict=True)]
        examples.pair = Column.of("pair", ids, len(rows))

    # Common random numbers: replies then differ within a pair only where the model's probabilities do.
    draws = [(seed, int(unit[row]), int(index)) for row, index in zip(rows, sample, strict=True)]
    for name in ("inputs", "placebo"):
        if (inputs := getattr(once, name)) is not None:
            copies = inputs.take(rows)
            marks = copies.marks or [Marks()] * len(rows)
            drawn = [replace(own, draw=draw) for own, draw in zip(marks, draws, strict=True)]
            setattr(examples, name, replace(copies, marks=drawn))
    return Ordered(examples, data.given_rows[rows], data.fingerprint, samples)
