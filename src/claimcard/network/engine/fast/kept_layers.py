"""The unedited layers of the rows that an audit will edit, kept from its first pass so that no edit reruns them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from claimcard.core.arrays import Flags, Indices
from claimcard.core.site import Site
from claimcard.network.devices import upload
from claimcard.network.engine.fast.partial_layers import first_readers, has_token_axis
from claimcard.network.engine.fast.resume import Recording, is_replayable, skippable_calls
from claimcard.network.forward import map_tensors
from claimcard.network.tensors import with_first_tensor
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import ModuleCall, Trace


def _replayed_calls(trace: Trace, points: Iterable[HookPoint]) -> list[ModuleCall]:
    calls = {}
    for point in points:
        for call in (*skippable_calls(trace, point.time, is_replayable), *first_readers(trace, point)):
            calls[id(call)] = call
    return list(calls.values())


def _activations(recording: Recording, module_calls: Sequence[ModuleCall], shape: tuple[int, ...]) -> list[Tensor]:
    """Return each call's output, or none unless every call returns only one tensor, with these rows and tokens."""
    found = [list(filter(torch.is_tensor, tree_leaves(recording.result_of(call)))) for call in module_calls]
    is_simple = all(len(tensors) == 1 and tensors[0].shape[:2] == shape for tensors in found)
    return [tensor for (tensor,) in found] if is_simple else []


def bytes_per_token(trace: Trace, points: Iterable[HookPoint]) -> int:
    """Return the size of what a resumed pass replays at these sites, or 0 if that cannot be kept by token."""
    calls = _replayed_calls(trace, points)
    if trace.encoded.has_long_answers or not all(has_token_axis(call.output, trace.tokens) for call in calls):
        return 0
    sample = trace.sample
    activations = _activations(Recording.of(trace.module, sample, calls), calls, (sample.size, sample.tokens or 0))
    return sum(activation[0, 0].nbytes for activation in activations)


class KeptLayers:
    """What a resumed pass replays at some sites, for the rows of some `batches`.

    A row is always computed in its own one of those batches, here or in a worker, so its values never depend on which
    calls came before.
    """

    def __init__(self, trace: Trace, points: Sequence[HookPoint], batches: Sequence[Indices]) -> None:
        self.sites = tuple(point.site for point in points)
        self._trace = trace
        self._module_calls = _replayed_calls(trace, points)
        self._missing = {rows.tobytes(): rows for rows in batches}
        rows = np.concatenate([np.zeros(0, np.intp), *batches])
        lengths = trace.encoded.lengths[rows]
        self._is_kept = np.isin(np.arange(len(trace.encoded)), rows)
        self._first_token = np.zeros(len(trace.encoded), dtype=np.intp)
        self._first_token[rows] = lengths.cumsum() - lengths
        self._tokens = int(lengths.sum())
        self._results: dict[Any, Any] = {}  # Each call's result, whose activation is `[tokens of all rows, d]`.

    def holds(self, sites: Iterable[Site], rows: Indices) -> Flags:
        return self._is_kept[rows] & (set(sites) <= set(self.sites))

    @contextmanager
    def watching(self, sites: Sequence[Site], rows: Indices) -> Iterator[None]:
        """Keep the layers of the unedited pass inside this block, if it is one of the batches."""
        if tuple(sites) != self.sites or rows.tobytes() not in self._missing:
            yield
            return
        recording = Recording()
        with recording.recording(self._module_calls):
            yield
        self._add(rows, recording)

    def _add(self, rows: Indices, recording: Recording) -> None:
        encoded = self._trace.encoded
        lengths = encoded.lengths[rows]
        positions = np.arange(lengths.max()) - encoded.front(rows)[:, None]
        is_token = (positions >= 0) & (positions < lengths[:, None])
        activations = _activations(recording, self._module_calls, is_token.shape)
        if not activations:  # At this length the model pads its input, for example.
            self._is_kept[rows] = False
        for call, tensor in zip(self._module_calls, activations, strict=False):
            if (key := (call.module, call.call)) not in self._results:
                empty = tensor.new_empty(self._tokens, *tensor.shape[2:])
                self._results[key] = with_first_tensor(recording.result_of(call), empty)
            (kept,) = filter(torch.is_tensor, tree_leaves(self._results[key]))
            tokens = upload(np.flatnonzero(is_token), tensor.device)
            kept[self._first_token[rows[0]] :][: len(tokens)] = tensor.flatten(0, 1)[tokens]
        del self._missing[rows.tobytes()]

    def compute(self, rows: Indices) -> None:
        """Run any batch with one of these rows that has not been seen, as happens in a worker."""
        for batch in [batch for batch in self._missing.values() if np.isin(batch, rows).any()]:
            (call,) = self._trace.encoded.calls(batch)
            self._add(batch, Recording.of(self._trace.module, call, self._module_calls))

    def recording(self, rows: Indices, module_calls: Iterable[ModuleCall]) -> Recording:
        """Return the recording of a batch of these rows. Its padding repeats a token, and is masked."""
        encoded = self._trace.encoded
        lengths = encoded.lengths[rows, None]
        positions = np.clip(np.arange(lengths.max()) - encoded.front(rows)[:, None], 0, lengths - 1)

        def gathered(kept: Tensor) -> Tensor:
            return kept[upload(self._first_token[rows, None] + positions, kept.device)]

        keys = {(call.module, call.call) for call in module_calls}
        return Recording({key: map_tensors(gathered, self._results[key]) for key in keys})
