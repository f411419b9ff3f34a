"""The arithmetic of an edit on one batch. Every way of running a model shares it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.network.edits import Add, Edit, Read, Run, takes_a_donor
from claimcard.network.engine.capture import States
from claimcard.network.inputs.encoding import Batch, Encoded
from claimcard.network.inputs.positions import Selection
from claimcard.network.subspace import Subspace
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import FLOAT_BYTES, Trace


def form(edit: Edit) -> Hashable:
    """Edits of one form differ only in their numbers, so they can be stacked."""
    parts = (edit.subspace.read if edit.subspace else None, edit.values, edit.dose)
    return (
        isinstance(edit, Add),
        isinstance(edit, Read),
        edit.site,
        *(None if part is None else part.shape for part in parts),
    )


def by_form(runs: Sequence[Run]) -> list[list[int]]:
    """The places of the runs of each form."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[tuple(map(form, run))].append(index)
    return list(groups.values())


def check_edit(edit: Edit, point: HookPoint, rows: int, inputs: int) -> None:
    """Refuse an edit whose sizes do not fit its site or the rows."""
    name = f"{type(edit).__name__} at {str(edit.site)!r}"
    centre = edit.subspace.centre if edit.subspace else None
    for part in (centre, edit.values):
        if part is not None and (part.shape[-1:] != (point.width,) or part.ndim > 3):
            raise InputError(f"{name} has states of shape {list(part.shape)}. The site has {point.width} features.")

    # With fewer axes than these, one value serves every row.
    for given, per_row_axes in ((edit.donors, 1), (edit.values, 2), (edit.dose, 1)):
        if given is not None and given.ndim >= per_row_axes and len(given) != rows:
            raise InputError(f"{name} has values for {len(given)} rows, and {rows} are run. Give one for each row.")
    if edit.donors is not None and edit.donors.max() >= inputs:
        raise InputError(f"{name} names donor {edit.donors.max()}, and there are {inputs} inputs. Count from 0.")


@dataclass(frozen=True, eq=False)
class Binding:
    """What edits need to know about one batch. `items` index their per-row values.

    `placed` holds the subspaces that are already on a device. The batches of one call share it.
    """

    encoded: Encoded
    batch: Batch
    items: Indices
    donors: Mapping[Site, States]
    placed: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def part(self, rows: slice | Indices) -> "Binding":
        """The same for some of the batch's rows."""
        taken = self.batch.rows[rows]
        batch = Batch(self.batch.items[rows], taken, self.encoded.calls(taken))
        return Binding(self.encoded, batch, self.items[rows], self.donors, self.placed)

    def apply(self, edits: Sequence[Edit], point: HookPoint, selection: Selection, states: Tensor) -> Tensor:
        """Carry out edits of one form: `state + dose × project(target − state)`, or for `Add`, `state + dose × target`.

        `states` and the result are `[edits, rows, window, d]`.
        """
        first = edits[0]
        window = states.shape[2]
        if isinstance(first, Read):
            self._read(edits, selection, states)
            return states
        # In 16 bits a small change would be lost to rounding.
        exact = states.to(torch.promote_types(states.dtype, torch.float32))
        target = self._targets(edits, selection).to(exact)

        if isinstance(first, Add):
            change = target
        elif first.subspace is None and first.dose is None and target.shape[2] == window:
            # A whole patch copies the target, since `state + (target − state)` would round.
            return self._within(selection, target.expand_as(states).to(states.dtype), states)
        else:
            change = target - exact
            if window > 1 and self._shifts_alike(first, point):
                weights = selection.weights(self.encoded, self.batch.rows).to(exact)  # [rows, window, 1]
                change = weights.mT @ change  # [edits, rows, 1, d]

        if subspaces := [edit.subspace for edit in edits if edit.subspace]:
            read, write = self._stacked(subspaces, like=exact)  # Each is [edits, d, k].
            change = (change.flatten(1, 2) @ read @ write.mT).view(change.shape)
        if first.dose is not None:
            change = change * self._doses(edits, selection, like=exact)
        return self._within(selection, (exact + change).to(states.dtype), states)

    def first_changed(self, edit: Edit, selection: Selection) -> Indices:
        """`[rows]`: the first position that an edit can change, and whose state it needs."""
        # A dose that is being learned needs a gradient even where it is zero, and a mean needs every position.
        if edit.dose is None or edit.dose.ndim < 2 or edit.dose.requires_grad or edit.values is not None:
            return selection.start
        is_dosed = (edit.dose[self.items] != 0).cpu().numpy()
        first_dosed = np.where(is_dosed.any(1), selection.origin + is_dosed.argmax(1), selection.stop)
        return np.clip(first_dosed, selection.start, selection.stop - 1)

    def _stacked(self, subspaces: Sequence[Subspace], like: Tensor) -> tuple[Tensor, Tensor]:
        # What a check has stacked without gradients must not serve a pass that needs them.
        key = like.device, like.dtype, torch.is_grad_enabled(), *map(id, subspaces)
        if key not in self.placed:
            home = subspaces[0].read.device
            both = [torch.stack([each.read, each.write]).to(home) for each in subspaces]
            read, write = torch.stack(both, 1).to(like)
            self.placed[key] = read, write
        return self.placed[key]

    def _read(self, edits: Sequence[Edit], selection: Selection, states: Tensor) -> None:
        starts = selection.start - selection.window.start
        stops = selection.stop - selection.window.start
        for edit, own in zip(
            edits, states.to(torch.promote_types(states.dtype, torch.float32), copy=True), strict=True
        ):
            assert isinstance(edit, Read)
            for item, row, start, stop in zip(self.items.tolist(), own, starts, stops, strict=True):
                edit.found[item] = row[start:stop]

    def _doses(self, edits: Sequence[Edit], selection: Selection, like: Tensor) -> Tensor:
        """`[edits, rows or 1, window or 1, 1]`."""
        doses = []
        for edit in edits:
            assert edit.dose is not None
            by_row = edit.dose[self.items] if edit.dose.ndim else edit.dose[None]
            doses.append(by_row)
        dose = torch.stack([each.to(doses[0].device) for each in doses]).to(like)
        if dose.ndim == 2:  # One for all of a row's positions.
            return dose[:, :, None, None]
        # A dose's positions count the text's own tokens, as a site's do.
        first_token = selection.origin + selection.virtual
        if dose.shape[2] < (selection.stop - first_token).max():
            raise InputError(f"The dose for {str(edits[0].site)!r} has {dose.shape[2]} positions. Give one for each.")
        token = np.arange(selection.window.start, selection.window.stop) - first_token[:, None]  # [rows, window]
        index = torch.from_numpy(token).to(dose.device).expand(len(dose), -1, -1)
        return (dose.gather(2, index.clamp(0, dose.shape[2] - 1)) * (index >= 0))[..., None]

    def _targets(self, edits: Sequence[Edit], selection: Selection) -> Tensor:
        """`[edits, rows or 1, window or 1, d]`."""
        targets = []
        gathered: dict[bytes, Tensor] = {}
        for edit in edits:
            if edit.values is None:
                donors = self.batch.rows if edit.donors is None else edit.donors[self.items]
                if (key := donors.tobytes()) not in gathered:
                    gathered[key] = self.donors[edit.site].aligned(donors, self.batch.rows, selection)
                targets.append(gathered[key])
            else:
                values = edit.values[None] if edit.values.ndim == 1 else edit.values[self.items]
                targets.append(self._laid_over(edit, values, selection) if values.ndim == 3 else values[:, None])
        return torch.stack(torch.broadcast_tensors(*(target.to(targets[0].device) for target in targets)))

    def _laid_over(self, edit: Edit, values: Tensor, selection: Selection) -> Tensor:
        """`[rows, window or 1, d]`, from states for each of a row's own positions."""
        own = selection.stop - selection.start
        given = np.full_like(own, values.shape[1]) if edit.counts is None else edit.counts[self.items]
        if (given == 1).all() and selection.mask() is None:
            return values[:, :1]
        for item in np.flatnonzero((given != own) & (given > 1)):
            raise InputError(f"The states for {str(edit.site)!r} have {given[item]} positions, not {own[item]}.")
        places = np.minimum(selection.places(), given[:, None] - 1)
        return values[np.arange(len(own))[:, None], places]

    @staticmethod
    def _shifts_alike(edit: Edit, point: HookPoint) -> bool:
        """Whether to work on the mean over positions: for pooled states, and for subspaces of a whole feature map."""
        if edit.values is not None and edit.values.ndim < 3 and (edit.subspace is None or edit.values.ndim == 2):
            return True
        return edit.subspace is not None and point.layout.is_map and point.site.position is None

    @staticmethod
    def _within(selection: Selection, edited: Tensor, states: Tensor) -> Tensor:
        mask = selection.mask()
        return edited if mask is None else torch.where(mask.to(states.device)[..., None], edited, states)


# MERGED: Which rows' states some edits will take, and how much room those need.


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
