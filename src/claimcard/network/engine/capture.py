"""Storage for the activations and outputs that are collected batch by batch.

Activations are returned to the user or patched into other rows. Texts differ in length, so a site's activations are
concatenated into one `[positions of all rows, d]` store and indexed by row.
"""

import tempfile
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.network.devices import upload
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.positions import Selection
from claimcard.network.inputs.tokens import align
from claimcard.network.tracing.hook_points import HookPoint

MAX_DEVICE_TABLE_BYTES = 2**28


class StateStore:
    """A growing `[rows, d]` tensor, held in memory on the model's device."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def append(self, states: Tensor) -> None:
        self._parts.append(states)

    def at(self, index: Indices) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return self._parts[0][upload(index, self._parts[0].device)]


class DiskStateStore(StateStore):
    """A store backed by a temporary file, which is deleted when the process ends.

    The file is memory-mapped only during a read, so its pages do not stay resident.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="claimcard-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, states: Tensor) -> None:
        values = states.cpu().numpy()
        self._row_dtype = np.dtype((values.dtype, values.shape[1:]))
        try:
            values.tofile(self._file)
        except OSError as error:
            raise InputError(
                f"Cannot store activations in {tempfile.gettempdir()!r} ({error}). Free some space there, "
                "set TMPDIR to another folder, or raise the memory budget (--memory)."
            ) from error

    def at(self, index: Indices) -> Tensor:
        return torch.from_numpy(np.asarray(np.memmap(self._file, self._row_dtype, "r")[index]))


class BatchStates(NamedTuple):
    """A site's activations for some rows, concatenated as `[positions of all rows, d]`.

    Attributes:
        counts: Each row's number of positions.
        start: The index of each row's first position.
        is_pooled: Whether several positions were averaged.
    """

    rows: Indices
    states: Tensor
    counts: Indices
    start: Indices
    is_pooled: bool

    @classmethod
    def of(cls, encoded: Encoded, rows: Indices, selection: Selection, window: Tensor, pool: bool) -> "BatchStates":
        """Copy the selected positions of `[rows, window, d]`, which the model may later overwrite in place."""
        states = window.to(torch.promote_types(window.dtype, torch.float32), copy=True)
        count = selection.stop - selection.start
        is_pooled = pool and states.shape[1] > 1 and bool(count.max() > 1)
        if is_pooled:
            states = upload(selection.weights(encoded, rows).to(states.dtype), states.device).mT @ states
            count = np.ones_like(count)
        elif (mask := selection.mask()) is not None:
            states = states.flatten(0, 1)[upload(np.flatnonzero(mask), states.device)]
        return cls(rows, states.reshape(-1, states.shape[-1]), count, selection.start - selection.origin, is_pooled)


class States:
    """A site's activations for a set of rows, which may differ in their number of positions."""

    def __init__(self, encoded: Encoded, point: HookPoint, pool: bool, on_disk: bool = False) -> None:
        self.encoded = encoded
        self.point = point
        self.pool = pool
        self._store = DiskStateStore() if on_disk else StateStore()
        self._stored = 0
        # True if pooling lost nothing (one position per row), so the activations can be used as donors.
        self.is_whole = pool
        # Per row: its offset in the store, its number of positions, and the index of its first position.
        self._offset, self._count, self._start = np.zeros((3, len(encoded)), dtype=np.intp)

    def add(self, part: BatchStates) -> None:
        self._store.append(part.states)
        self._offset[part.rows] = self._stored + np.cumsum(part.counts) - part.counts
        self._count[part.rows] = part.counts
        self._start[part.rows] = part.start
        self._stored += int(part.counts.sum())
        self.is_whole &= not part.is_pooled

    def part(self, rows: Indices) -> BatchStates:
        """Return the activations of those of the rows that are held."""
        rows = rows[self._count[rows] > 0]
        count = self._count[rows]
        index = np.repeat(self._offset[rows] - np.cumsum(count) + count, count) + np.arange(count.sum())
        return BatchStates(rows, self._store.at(index), count, self._start[rows], self.pool and not self.is_whole)

    def holds(self, rows: Indices) -> bool:
        return bool(self._count[rows].all())

    def is_ragged(self, rows: Indices) -> bool:
        return bool(np.ptp(self._count[rows]))

    def each(self, rows: Indices) -> list[Tensor]:
        """Return one `[positions, d]` tensor per row."""
        return [self._store.at(self._offset[row] + np.arange(self._count[row])) for row in rows]

    def stacked(self, rows: Indices) -> Tensor:
        """Return the activations as one `[rows, positions, d]` tensor."""
        if self.is_ragged(rows):
            raise InputError(
                f"The inputs have different numbers of positions at {str(self.point.site)!r}. "
                "Pool them, select one position, or capture inputs of the same length together."
            )
        return self._store.at(self._offset[rows, None] + np.arange(self._count[rows[0]]))

    def aligned(self, donors: Indices, rows: Indices, selection: Selection) -> Tensor:
        """Return the donors' activations, `[rows, window, d]`, aligned with the selected positions of `rows`."""
        own_count = selection.stop - selection.start
        donor_count = self._count[donors]
        # [rows, window]: the donor position for each position. Entries outside a row's range are never written.
        donor_positions = selection.places()
        if self.point.site.part == "pattern" and (self.encoded.lengths[rows] != self.encoded.lengths[donors]).any():
            raise InputError(
                f"{str(self.point.site)!r} has one weight per token, so it cannot be patched between texts of "
                "different lengths. Use pairs of equal length, or patch the head's query or key."
            )

        # If a row and its donor differ in length, match their positions by aligning their tokens.
        for item in np.flatnonzero(own_count != donor_count):
            row = rows[item]
            donor = donors[item]
            if not (selection.is_text and (tokens := self.encoded.tokens)):
                raise InputError(
                    f"Inputs {row} and {donor} differ in size at {str(self.point.site)!r}, so one cannot "
                    "be patched into the other. Resize them to the same size."
                )
            virtual = (-1,) * selection.virtual
            own_ids = (virtual + tokens[row].ids)[selection.start[item] - selection.origin[item] :][: own_count[item]]
            donor_ids = (virtual + tokens[donor].ids)[self._start[donor] :][: donor_count[item]]
            donor_positions[item] = align(own_ids, donor_ids)[donor_positions[item]]
        return self._store.at(self._offset[donors, None] + donor_positions)


class ScoreTable:
    """A `[runs, rows, outputs]` tensor that is filled batch by batch, in any order.

    Unless it is large, it stays on the scores' device until it is read, so that filling it never waits for the device.
    """

    _scores: Tensor

    def __init__(self, runs: int, rows: int) -> None:
        self._runs = runs
        self._rows = rows
        self._filled = 0

    def fill(self, run_indices: Sequence[int], items: Indices, scores: Tensor) -> None:
        if not self._filled:  # The first batch determines the number of outputs and the dtype.
            is_large = self._runs * self._rows * scores[0, 0].nbytes > MAX_DEVICE_TABLE_BYTES
            shape = self._runs, self._rows, scores.shape[2]
            self._scores = scores.new_empty(shape, device="cpu" if is_large else scores.device)
        device = self._scores.device
        self._scores[upload(np.array(run_indices)[:, None], device), upload(items, device)] = scores.to(device)
        self._filled += len(run_indices) * len(items)

    def of_items(self, items: Indices) -> Tensor:
        return self._scores[:, upload(items, self._scores.device)]

    @property
    def scores(self) -> Tensor:
        return self._scores.cpu()

    @property
    def fraction_filled(self) -> float:
        # Capped at 1, because a batch that ran out of memory is counted again when it is retried.
        return min(self._filled / (self._runs * self._rows), 1)
