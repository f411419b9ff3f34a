"""Which rows' states some edits will take, and how much room those need."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

from claimcard.core.arrays import Indices
from claimcard.core.edits import Run, takes_a_donor
from claimcard.core.site import Site, is_span
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.trace import FLOAT_BYTES, Trace


def donors_needed(runs: Sequence[Run], rows: Indices) -> tuple[list[Site], list[Indices]]:
    """The sites at which edits take a donor's state, and each different list of donors, `[rows]`."""
    edits = list(filter(takes_a_donor, chain(*runs)))
    donor_lists = {}
    for edit in edits:
        donors = rows if edit.donors is None else edit.donors  # In a rescue, each row is its own donor.
        donor_lists[donors.tobytes()] = donors
    return list(dict.fromkeys(edit.site for edit in edits)), list(donor_lists.values())


def unpooled_row_bytes(trace: Trace, point: HookPoint) -> float:
    """The most that one row's states take."""
    if point.site.position not in (None, "all") and not is_span(point.site):
        return FLOAT_BYTES * point.width
    # The positions were counted on the traced rows, and other texts may be longer.
    longest = trace.encoded.longest + trace.encoded.virtual
    positions = point.positions * longest / trace.length
    return FLOAT_BYTES * point.width * positions


def block_count(trace: Trace, points: Iterable[HookPoint], donors_each: int, rows: int, room: float) -> int:
    """Into how many blocks the rows must go for their donors' states to fit in `room` bytes."""
    row_bytes = sum(unpooled_row_bytes(trace, point) for point in points)
    if row_bytes * len(trace.encoded) <= room:
        return 1
    return min(math.ceil(row_bytes * donors_each * rows / room), rows)
