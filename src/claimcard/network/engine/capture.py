"""Storage for the activations and outputs that are collected batch by batch.

Activations are returned to the user or patched into other rows. Texts differ in length, so a site's activations are
concatenated into one `[positions of all rows, d]` store and indexed by row.
"""

import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.network.inputs.encoding import Batch, Encoded
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.inputs.tokens import align
from claimcard.network.tracing.hook_points import HookPoint


class StateStore:
    """A growing `[rows, d]` tensor, held in memory on the model's device."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def append(self, states: Tensor) -> None:
        self._parts.append(states)

    def at(self, index: Indices) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return self._parts[0][torch.from_numpy(index).to(self._parts[0].device)]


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

    def add(self, batch: Batch, activation: Tensor) -> None:
        """Store a copy of one batch's activations, since the model may later overwrite them in place."""
        states = self.point.layout.read(activation, len(batch.rows))  # [rows, positions, d]
        selection = select(self.point.site, self.encoded, batch.rows, states.shape[1], batch.calls[0].tokens)
        states = states[:, selection.window].to(torch.promote_types(states.dtype, torch.float32), copy=True)
        count = selection.stop - selection.start
        if self.pool and states.shape[1] > 1:
            states = selection.weights(self.encoded, batch.rows).to(states).mT @ states  # [rows, 1, d]
            count = np.ones_like(count)
            self.is_whole = False
        elif (mask := selection.mask()) is not None:
            states = states[mask.to(states.device)]
        self._store.append(states.reshape(-1, states.shape[-1]))
        self._offset[batch.rows] = self._stored + np.cumsum(count) - count
        self._count[batch.rows] = count
        self._start[batch.rows] = selection.start - selection.origin
        self._stored += int(count.sum())

    def add_pooled(self, rows: Indices, states: Tensor, is_whole: bool) -> None:
        """Store `[rows, d]` activations that a worker process has captured and pooled."""
        self._store.append(states)
        self._offset[rows] = self._stored + np.arange(len(rows))
        self._count[rows] = 1
        self._stored += len(rows)
        self.is_whole &= is_whole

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
    """A `[runs, rows, outputs]` tensor that is filled batch by batch, in any order."""

    scores: Tensor

    def __init__(self, runs: int, rows: int) -> None:
        self._runs = runs
        self._rows = rows
        self._filled = 0

    def fill(self, run_indices: Sequence[int], items: Indices, scores: Tensor) -> None:
        if not self._filled:  # The first batch determines the number of outputs and the dtype.
            self.scores = scores.new_empty(self._runs, self._rows, scores.shape[2], device="cpu")
        self.scores[np.ix_(np.array(run_indices), items)] = scores.cpu()
        self._filled += len(run_indices) * len(items)

    @property
    def fraction_filled(self) -> float:
        # Capped at 1, because a batch that ran out of memory is counted again when it is retried.
        return min(self._filled / (self._runs * self._rows), 1)
