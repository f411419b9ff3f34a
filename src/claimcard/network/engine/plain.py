"""The reference way to run edits: a whole forward pass for each run, with plain hooks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.network.edits import Edit, Run
from claimcard.network.engine.editing import Binding
from claimcard.network.forward import Call
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.positions import select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import Visit, visiting
from claimcard.network.tracing.trace import Trace


def edit_visits(binding: Binding, call: Call, runs: Sequence[Run], points: Mapping[Site, HookPoint]) -> list[Visit]:
    """Hooks for runs of one form, on a pass that holds a copy of the batch for each run."""

    def apply(edits: Sequence[Edit], point: HookPoint, activation: Tensor) -> Tensor:
        states = point.layout.read(activation, len(edits) * call.size)
        selection = select(point.site, binding.encoded, binding.batch.rows, states.shape[1], call.tokens)
        window = states[:, selection.window].unflatten(0, (len(edits), call.size))  # [edits, rows, window, d]
        edited = binding.apply(edits, point, selection, window)
        return point.layout.write(activation, selection.window, edited.flatten(0, 1))

    visits: list[Visit] = []
    for edits in zip(*runs, strict=True):  # Every run's first edit, then every run's second, and so on.
        point = points[edits[0].site]
        visits.append((point, partial(apply, edits, point)))
    return visits


def run_plain(binding: Binding, run: Run, points: Mapping[Site, HookPoint]) -> Tensor:
    """`[rows, outputs]` under one run's edits."""
    interface = binding.encoded.interface
    scores = []
    for call in binding.batch.calls:
        with visiting(interface.module, edit_visits(binding, call, [run], points)):
            scores.append(call.scores(call.forward(interface.module), interface.score))
    return torch.cat(scores, 1)


# MERGED: Whether texts of different lengths may share a pass.
# MERGED: A model may ignore its mask, or count positions from the padding. So the shortest text is run beside the longest and
# MERGED: then alone, and nothing is padded unless the two agree.


def are_per_token(trace: Trace, points: Iterable[HookPoint]) -> bool:
    """Whether these sites' padding can be told: each has a state for every token, or none that grows with them."""
    for point in points:
        is_fixed = point.positions == 1 or point.site.path in trace.encoded.decoder_paths
        if point.site.part == "pattern" or not (is_fixed or point.positions == trace.tokens):
            return False
        if not is_fixed and not _grows_by_one_axis(point, trace):
            return False
    return True


def _grows_by_one_axis(point: HookPoint, trace: Trace) -> bool:
    """Weights of attention have a position for each query, and also a feature for each key."""
    sizes = [size for axis, size in enumerate(point.info.shape) if axis != point.layout.batch_axis]
    return len(sizes) == 2 or sizes.count(trace.tokens or 0) == 1


def padding_is_harmless(trace: Trace, agree: Callable[[Tensor, Tensor], bool]) -> bool:
    encoded = trace.encoded
    if not _takes_a_mask(encoded):
        return False
    ends = np.array([encoded.lengths.argmin(), encoded.lengths.argmax()])
    try:
        with torch.no_grad():
            alone, together = (_result(trace, rows) for rows in (ends[:1], ends))
    except Exception:  # Whatever stops a padded pass, unpadded ones will do, or will show the model's own fault.
        return False
    if alone is None or together is None:
        return False
    found = together[:1]
    if found.ndim == 3 and found.shape != alone.shape:  # A model without a head gives a state for each token.
        found = found[:, encoded.front(ends)[0] :][:, : alone.shape[1]]
    return found.shape == alone.shape and agree(found, alone)


def _result(trace: Trace, rows: Indices) -> Tensor | None:
    call = trace.encoded.calls(rows)[0]
    return trace.comparable(call, call.forward(trace.module))


def _takes_a_mask(encoded: Encoded) -> bool:
    interface = encoded.interface
    if not (encoded.tokens and "attention_mask" in encoded.parameters and "input_ids" in encoded.parameters):
        return False
    # A `score` function was written for outputs without padding.
    if interface.engine == "plain" or interface.score or encoded.one_at_a_time or encoded.virtual:
        return False
    for tokens in encoded.tokens:
        has_other_arguments = any(np.shape(value) != (len(tokens.ids),) for value in tokens.extras.values())
        if tokens.image_shape or has_other_arguments:
            return False
    return True
