"""Repeating examples, so that a model which samples its replies writes several for each."""

from dataclasses import replace

import numpy as np

from claimcard.data.columns import Column
from claimcard.data.limits import check_rows
from claimcard.data.marks import Marks
from claimcard.data.order import Ordered, part_of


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
