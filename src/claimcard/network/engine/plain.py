"""The reference engine, which runs one full forward pass per run with plain hooks, and the check for safe padding."""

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
from claimcard.network.tracing.hooks import SiteHook, hook_sites
from claimcard.network.tracing.trace import Trace


def edit_visits(binding: Binding, call: Call, runs: Sequence[Run], points: Mapping[Site, HookPoint]) -> list[SiteHook]:
    """Build the hooks for runs with the same signature, for a pass with one copy of the batch per run."""

    def apply(edits: Sequence[Edit], point: HookPoint, activation: Tensor) -> Tensor:
        states = point.layout.read(activation, len(edits) * call.size)
        selection = select(point.site, binding.encoded, binding.batch.rows, states.shape[1], call.tokens)
        window = states[:, selection.window].unflatten(0, (len(edits), call.size))  # [edits, rows, window, d]
        edited = binding.apply(edits, point, selection, window)
        return point.layout.write(activation, selection.window, edited.flatten(0, 1))

    visits: list[SiteHook] = []
    for edits in zip(*runs, strict=True):  # Every run's first edit, then every run's second, and so on.
        point = points[edits[0].site]
        visits.append((point, partial(apply, edits, point)))
    return visits


def run_plain(binding: Binding, run: Run, points: Mapping[Site, HookPoint]) -> Tensor:
    """Return the `[rows, outputs]` scores under one run's edits."""
    interface = binding.encoded.interface
    scores = []
    for call in binding.batch.calls:
        with hook_sites(interface.module, edit_visits(binding, call, [run], points)):
            scores.append(call.scores(call.forward(interface.module), interface.score))
    return torch.cat(scores, 1)


def sites_allow_padding(trace: Trace, points: Iterable[HookPoint]) -> bool:
    """Return whether padding is identifiable at these sites: each has one position per token, or a fixed number."""
    for point in points:
        is_fixed = point.positions == 1 or point.site.path in trace.encoded.decoder_paths
        if point.site.part == "pattern" or not (is_fixed or point.positions == trace.tokens):
            return False
        if not is_fixed and not _has_one_token_axis(point, trace):
            return False
    return True


def _has_one_token_axis(point: HookPoint, trace: Trace) -> bool:
    """Return whether only one axis grows with the tokens. Attention weights have two: queries and keys."""
    sizes = [size for axis, size in enumerate(point.info.shape) if axis != point.layout.batch_axis]
    return len(sizes) == 2 or sizes.count(trace.tokens or 0) == 1


def padding_is_safe(trace: Trace, agree: Callable[[Tensor, Tensor], bool]) -> bool:
    """Return whether texts of different lengths can share a padded batch.

    A model may ignore its attention mask, or count positions from the start of the padding. To detect this, the
    shortest text is run alone and in a batch with the longest, and the two results must agree.
    """
    encoded = trace.encoded
    if not _accepts_mask(encoded):
        return False
    extremes = np.array([encoded.lengths.argmin(), encoded.lengths.argmax()])
    try:
        with torch.no_grad():
            alone, batched = (_comparable_output(trace, rows) for rows in (extremes[:1], extremes))
    except Exception:  # Fall back to unpadded passes, which either work or raise the model's own error.
        return False
    if alone is None or batched is None:
        return False
    padded = batched[:1]
    if padded.ndim == 3 and padded.shape != alone.shape:  # A model without a head returns one vector per token.
        padded = padded[:, encoded.front(extremes)[0] :][:, : alone.shape[1]]
    return padded.shape == alone.shape and agree(padded, alone)


def _comparable_output(trace: Trace, rows: Indices) -> Tensor | None:
    call = trace.encoded.calls(rows)[0]
    return trace.comparable(call, call.forward(trace.module))


def _accepts_mask(encoded: Encoded) -> bool:
    interface = encoded.interface
    if not (encoded.tokens and "attention_mask" in encoded.parameters and "input_ids" in encoded.parameters):
        return False
    # A user's `score` function expects outputs without padding.
    if interface.engine == "plain" or interface.score or encoded.one_at_a_time or encoded.virtual:
        return False
    for tokens in encoded.tokens:
        has_other_arguments = any(np.shape(value) != (len(tokens.ids),) for value in tokens.extras.values())
        if tokens.image_shape or has_other_arguments:
            return False
    return True
