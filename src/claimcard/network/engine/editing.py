"""The arithmetic of an edit on one batch, shared by all engine paths, and the memory planning for its donors."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.network.devices import upload
from claimcard.network.edits import PER_ROW_AXES, Add, Edit, Read, Run, needs_donor
from claimcard.network.engine.capture import States
from claimcard.network.inputs.encoding import Batch, Encoded
from claimcard.network.inputs.positions import Selection
from claimcard.network.inputs.tokens import common_affixes
from claimcard.network.subspace import Subspace
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import FLOAT_BYTES, Trace


def _signature(edit: Edit) -> Hashable:
    """Return a key that is equal for edits that differ only in their values, and can therefore be stacked."""
    parts = (edit.subspace.read if edit.subspace else None, edit.values, edit.dose)
    return (
        isinstance(edit, Add),
        isinstance(edit, Read),
        edit.site,
        *(None if part is None else part.shape for part in parts),
    )


def group_by_signature(runs: Sequence[Run]) -> list[list[int]]:
    """Group the indices of runs whose edits have the same signatures."""
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[tuple(map(_signature, run))].append(index)
    return list(groups.values())


def check_edit(edit: Edit, point: HookPoint, rows: int, inputs: int) -> None:
    """Raise an error if an edit's shapes do not match its site or the number of rows."""
    name = f"{type(edit).__name__} at {str(edit.site)!r}"
    centre = edit.subspace.centre if edit.subspace else None
    for part in (centre, edit.values):
        if part is not None and (part.shape[-1:] != (point.width,) or part.ndim > 3):
            raise InputError(f"{name} has shape {list(part.shape)}, but the site has {point.width} features.")

    for field_name, per_row_axes in PER_ROW_AXES.items():
        argument = getattr(edit, field_name)
        if argument is not None and argument.ndim >= per_row_axes and len(argument) != rows:
            raise InputError(f"{name} has values for {len(argument)} rows, and {rows} are being run. Give one per row.")
    if edit.donors is not None and edit.donors.max() >= inputs:
        raise InputError(f"{name} has donor {edit.donors.max()}, but there are {inputs} inputs. Indices start at 0.")


@dataclass(frozen=True, eq=False)
class Binding:
    """One batch, bound to the data that is needed to apply edits to it.

    Attributes:
        items: The indices of the batch's rows in an edit's per-row values.
        donors: The donors' activations at each site.
        subspace_cache: Stacked subspaces that are already on the device. All batches of one call share it.
        is_for_tree: Whether the batch was formed for sharing prefixes. It may be too large or ragged for other paths.
        by_token: Whether each token is edited as if it were alone, as in generation, and never through a mean.
    """

    encoded: Encoded
    batch: Batch
    items: Indices
    donors: Mapping[Site, States]
    subspace_cache: dict[Hashable, tuple[Tensor, Tensor]] = field(default_factory=dict)
    is_for_tree: bool = False
    by_token: bool = False

    def part(self, rows: slice | Indices) -> "Binding":
        """Return the binding for a subset of the batch's rows."""
        batch = Batch(self.batch.items[rows], self.batch.rows[rows], self.encoded)
        return replace(self, batch=batch, items=self.items[rows])

    def apply(self, edits: Sequence[Edit], point: HookPoint, selection: Selection, states: Tensor) -> Tensor:
        """Apply edits that have the same signature. `states` and the result are `[edits, rows, window, d]`.

        An edit computes `state + dose × project(target − state)`. `Add` computes `state + dose × target`.
        """
        first = edits[0]
        window = states.shape[2]
        if isinstance(first, Read):
            self._read(edits, selection, states)
            return states
        # Compute in at least float32, because a small change would be rounded away in 16 bits.
        upcast = states.to(torch.promote_types(states.dtype, torch.float32))
        target = _like(upcast, self._targets(edits, selection))

        if isinstance(first, Add):
            change = target
        elif first.subspace is None and first.dose is None and target.shape[2] == window:
            # A full patch copies the target, since `state + (target − state)` would add rounding error.
            return self._masked(selection, target.expand_as(states).to(states.dtype), states)
        else:
            change = target - upcast
            if window > 1 and not self.by_token and self._edits_the_mean(first, point):
                weights = _like(upcast, selection.weights(self.encoded, self.batch.rows))  # [rows, window, 1]
                change = weights.mT @ change  # [edits, rows, 1, d]

        if subspaces := [edit.subspace for edit in edits if edit.subspace]:
            read, write = self._stack_subspaces(subspaces, like=upcast)  # Each is [edits, d, k].
            change = (change.flatten(1, 2) @ read @ write.mT).view(change.shape)
        if first.dose is not None:
            change = change * self._doses(edits, selection, like=upcast)
        return self._masked(selection, (upcast + change).to(states.dtype), states)

    def first_changed(self, edit: Edit, selection: Selection) -> Indices:
        """Return, per row, the first position that the edit can change or whose activation it needs."""
        first = selection.start
        # A trainable dose needs a gradient even where it is zero, and a mean needs every position.
        if edit.dose is not None and edit.dose.ndim == 2 and not edit.dose.requires_grad and edit.values is None:
            is_dosed = (edit.dose.cpu()[self.items] != 0).numpy()
            first = np.where(is_dosed.any(1), selection.origin + is_dosed.argmax(1), selection.stop)
        # In a causal model, a row and its donor have the same activations until their tokens first differ.
        if needs_donor(edit) and edit.site.position in (None, "all"):
            first = np.maximum(first, selection.origin + self._common_lengths(self._donors_of(edit)))
        return np.clip(first, selection.start, selection.stop - 1)

    def _donors_of(self, edit: Edit) -> Indices:
        return self.batch.rows if edit.donors is None else edit.donors[self.items]

    def _common_lengths(self, donors: Indices) -> Indices:
        tokens = self.encoded.tokens or []
        if (key := donors.tobytes()) not in self._cache:
            pairs = zip(self.batch.rows.tolist(), donors.tolist(), strict=True)
            self._cache[key] = np.array([common_affixes([tokens[a].ids, tokens[b].ids])[0] for a, b in pairs])
        return self._cache[key]

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def _own(self, values: Tensor) -> Tensor:
        """Select the batch's rows from an edit's per-row values, on whichever device those are."""
        if values.device not in self._cache:
            self._cache[values.device] = upload(self.items, values.device)
        return values[self._cache[values.device]]

    def _stack_subspaces(self, subspaces: Sequence[Subspace], like: Tensor) -> tuple[Tensor, Tensor]:
        # The key includes the gradient mode: a tensor cached under `no_grad` cannot be reused for training.
        key = like.device, like.dtype, torch.is_grad_enabled(), *map(id, subspaces)
        if key not in self.subspace_cache:
            device = subspaces[0].read.device
            matrices = [upload(torch.stack([subspace.read, subspace.write]), device) for subspace in subspaces]
            read, write = _like(like, torch.stack(matrices, 1))
            self.subspace_cache[key] = read, write
        return self.subspace_cache[key]

    def _read(self, edits: Sequence[Edit], selection: Selection, states: Tensor) -> None:
        starts = selection.start - selection.window.start
        stops = selection.stop - selection.window.start
        for edit, edit_states in zip(
            edits, states.to(torch.promote_types(states.dtype, torch.float32), copy=True), strict=True
        ):
            assert isinstance(edit, Read)
            for item, row, start, stop in zip(self.items.tolist(), edit_states, starts, stops, strict=True):
                edit.found[item] = row[start:stop]

    def _doses(self, edits: Sequence[Edit], selection: Selection, like: Tensor) -> Tensor:
        """Stack the doses as `[edits, rows or 1, window or 1, 1]`."""
        doses = []
        for edit in edits:
            assert edit.dose is not None
            by_row = self._own(edit.dose) if edit.dose.ndim else edit.dose[None]
            doses.append(by_row)
        dose = _like(like, torch.stack([upload(edit_dose, doses[0].device) for edit_dose in doses]))
        if dose.ndim == 2:  # One dose for all positions of a row.
            return dose[:, :, None, None]
        # Like a site's positions, a dose's positions exclude padding and virtual tokens.
        first_token = selection.origin + selection.virtual
        if dose.shape[2] < (selection.stop - first_token).max():
            raise InputError(f"The dose for {str(edits[0].site)!r} has {dose.shape[2]} positions. Give one per token.")
        token = np.arange(selection.window.start, selection.window.stop) - first_token[:, None]  # [rows, window]
        index = upload(token, dose.device).expand(len(dose), -1, -1)
        return (dose.gather(2, index.clamp(0, dose.shape[2] - 1)) * (index >= 0))[..., None]

    def _targets(self, edits: Sequence[Edit], selection: Selection) -> Tensor:
        """Stack the target activations as `[edits, rows or 1, window or 1, d]`."""
        targets = []
        gathered: dict[bytes, Tensor] = {}
        for edit in edits:
            if edit.values is None:
                donors = self._donors_of(edit)
                if (key := donors.tobytes()) not in gathered:
                    gathered[key] = self.donors[edit.site].aligned(donors, self.batch.rows, selection)
                targets.append(gathered[key])
            else:
                values = edit.values[None] if edit.values.ndim == 1 else self._own(edit.values)
                targets.append(self._aligned_values(edit, values, selection) if values.ndim == 3 else values[:, None])
        device = next((target.device for target in targets if not target.is_cpu), targets[0].device)
        return torch.stack(torch.broadcast_tensors(*(upload(target, device) for target in targets)))

    def _aligned_values(self, edit: Edit, values: Tensor, selection: Selection) -> Tensor:
        """Align per-position values with the selected window, and return `[rows, window or 1, d]`."""
        needed = selection.stop - selection.start
        counts = np.full_like(needed, values.shape[1]) if edit.counts is None else edit.counts[self.items]
        if (counts == 1).all() and selection.mask() is None:
            return values[:, :1]
        for item in np.flatnonzero((counts != needed) & (counts > 1)):
            raise InputError(f"The states for {str(edit.site)!r} have {counts[item]} positions, not {needed[item]}.")
        positions = np.minimum(selection.places(), counts[:, None] - 1)
        return values[upload(np.arange(len(needed))[:, None], values.device), upload(positions, values.device)]

    @staticmethod
    def _edits_the_mean(edit: Edit, point: HookPoint) -> bool:
        """Return whether the edit shifts all positions equally, based on their mean.

        This applies to pooled targets, and to a subspace of a whole feature map.
        """
        if edit.values is not None and edit.values.ndim < 3 and (edit.subspace is None or edit.values.ndim == 2):
            return True
        return edit.subspace is not None and point.layout.is_map and point.site.position is None

    @staticmethod
    def _masked(selection: Selection, edited: Tensor, states: Tensor) -> Tensor:
        mask = selection.mask()
        return edited if mask is None else torch.where(upload(mask, states.device)[..., None], edited, states)


def _like(model: Tensor, values: Tensor) -> Tensor:
    """Give `values` the dtype and the device of `model`."""
    return upload(values.to(model.dtype), model.device)


def donors_needed(runs: Sequence[Run], rows: Indices) -> tuple[list[Site], list[Indices]]:
    """Return the sites whose edits need donor activations, and each distinct `[rows]` array of donors."""
    edits = list(filter(needs_donor, chain(*runs)))
    donor_lists = {}
    for edit in edits:
        donors = rows if edit.donors is None else edit.donors  # In a rescue, each row is its own donor.
        donor_lists[donors.tobytes()] = donors
    return list(dict.fromkeys(edit.site for edit in edits)), list(donor_lists.values())


def unpooled_row_bytes(trace: Trace, point: HookPoint) -> float:
    """Return an upper bound on the size of one row's unpooled activations."""
    if point.site.position not in (None, "all") and not is_span(point.site):
        return FLOAT_BYTES * point.width
    # The positions were counted on the traced rows, and other texts may be longer.
    longest = trace.encoded.longest + trace.encoded.virtual
    positions = point.positions * longest / trace.length
    return FLOAT_BYTES * point.width * positions


def block_count(trace: Trace, points: Iterable[HookPoint], donors_per_row: int, rows: int, budget: float) -> int:
    """Return how many blocks to split the rows into, so that each block's donors fit in `budget` bytes."""
    row_bytes = sum(unpooled_row_bytes(trace, point) for point in points)
    if row_bytes * len(trace.encoded) <= budget:
        return 1
    return min(math.ceil(row_bytes * donors_per_row * rows / budget), rows)
