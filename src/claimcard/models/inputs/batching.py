"""Which rows share a pass.

Rows of one shape always may. Texts of different lengths may too where padding is allowed, and do wherever a pass of
their own would cost more than the padding.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from claimcard.core.arrays import Indices

# What one more pass costs, in tokens: on a CPU it reads every weight, and on an accelerator it leaves it idle.
PASS_COST = {"cpu": 32}
PASS_COST_ELSEWHERE = 2048
FULL_BATCH = 32  # Rows. Fewer than this are padded to up to twice their length.


def by_shape(shapes: Indices, lengths: Indices) -> list[Indices]:
    """The places of the rows of each shape, the longest first."""
    order = np.argsort(shapes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
    return sorted(groups, key=lambda items: -lengths[items[0]])


def merged(
    groups: list[Indices], lengths: Indices, kinds: Indices, most_rows: Callable[[int], int], device: str
) -> list[Indices]:
    """Join small groups of neighbouring lengths. `most_rows` is how many of a length fit, and `kinds` must agree."""
    pass_cost = PASS_COST.get(device, PASS_COST_ELSEWHERE)
    joined: list[Indices] = []
    filling: dict[int, int] = {}  # For each kind, the place in `joined` of its latest batch.
    for items in groups:
        kind = int(kinds[items[0]])
        if kind in filling:
            batch = joined[filling[kind]]
            width = int(lengths[batch[0]])
            padding = width - lengths[items[0]]
            fits = len(batch) + len(items) <= most_rows(width)
            is_cheap = padding * len(items) <= pass_cost
            fills_up = len(batch) + len(items) <= FULL_BATCH and padding <= width / 2
            if padding and fits and (is_cheap or fills_up):  # Without any, the two differ in some other shape.
                joined[filling[kind]] = np.append(batch, items)
                continue
        filling[kind] = len(joined)
        joined.append(items)
    return joined


def in_equal_parts(items: Indices, most: int) -> Iterator[Indices]:
    yield from np.array_split(items, math.ceil(len(items) / most))
