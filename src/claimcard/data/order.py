"""An order of examples that does not depend on the user's."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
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
