"""Collecting a site's states batch by batch, to hand them to the user or to patch them into other rows.

Texts differ in length, so the states lie end to end in one `[positions of all rows, d]` store, with an index by row.
"""

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.models.inputs.encoding import Batch, Encoded
from claimcard.models.inputs.positions import Selection, select
from claimcard.models.inputs.tokens import align
from claimcard.models.running.state_store import DiskStateStore, StateStore
from claimcard.models.tracing.hook_points import HookPoint


class States:
    """A site's states for some rows, each of which may have its own number of positions."""

    def __init__(self, encoded: Encoded, point: HookPoint, pool: bool, on_disk: bool = False) -> None:
        self.encoded = encoded
        self.point = point
        self.pool = pool
        self._store = DiskStateStore() if on_disk else StateStore()
        self._stored = 0
        self.is_whole = pool  # Whether the states are one to a row and lost nothing to pooling, so they can be donors.
        # For each row: where its states begin in the store, how many there are, and the position of the first.
        self._offset, self._count, self._start = np.zeros((3, len(encoded)), dtype=np.intp)

    def add(self, batch: Batch, activation: Tensor) -> None:
        """Keep a copy, since the model may go on to overwrite the activation."""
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
        """`[rows, d]`, as another process has read them."""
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
        """`[positions, d]` for each row."""
        return [self._store.at(self._offset[row] + np.arange(self._count[row])) for row in rows]

    def stacked(self, rows: Indices) -> Tensor:
        """`[rows, positions, d]`."""
        if self.is_ragged(rows):
            raise InputError(
                f"The inputs have different numbers of positions at {str(self.point.site)!r}. "
                "Pool them, name one position, or capture inputs of one length at a time."
            )
        return self._store.at(self._offset[rows, None] + np.arange(self._count[rows[0]]))

    def aligned(self, donors: Indices, rows: Indices, selection: Selection) -> Tensor:
        """`[rows, window, d]`: the donors' states, laid over the positions that `selection` gives the rows."""
        own_count = selection.stop - selection.start
        donor_count = self._count[donors]
        # [rows, window]: the donor's state that each position takes. Those outside a row's range are never written.
        places = selection.places()
        if self.point.site.part == "pattern" and (self.encoded.lengths[rows] != self.encoded.lengths[donors]).any():
            raise InputError(
                f"{str(self.point.site)!r} has a weight for each token, so it cannot be patched between texts of "
                "different lengths. Use pairs of one length, or patch the head's query or key."
            )

        # Where the two differ in length, their tokens say which positions correspond.
        for item in np.flatnonzero(own_count != donor_count):
            row = rows[item]
            donor = donors[item]
            if not (selection.is_text and (tokens := self.encoded.tokens)):
                raise InputError(
                    f"Inputs {row} and {donor} differ in size at {str(self.point.site)!r}, so one cannot "
                    "be patched into the other. Resize them alike."
                )
            virtual = (-1,) * selection.virtual
            own_ids = (virtual + tokens[row].ids)[selection.start[item] - selection.origin[item] :][: own_count[item]]
            donor_ids = (virtual + tokens[donor].ids)[self._start[donor] :][: donor_count[item]]
            places[item] = align(own_ids, donor_ids)[places[item]]
        return self._store.at(self._offset[donors, None] + places)
