"""Fast paths for causal language models, which cache the keys and values of the tokens before an edit.

An edit at one token cannot change the tokens before it, the *prefix*. So only the rest, the *suffix*, is run again.
`SharedPrefix` packs the suffixes of many edits into one pass over a single cache. `OwnCache` copies the cache for each
edit, for models that do not support such packing.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.network import huggingface
from claimcard.network.edits import Edit, Run
from claimcard.network.engine.fast.partial_layers import has_token_axis
from claimcard.network.engine.fast.resume import Recording, Resume
from claimcard.network.forward import Call, check_answers, tag_tuple_result, wrap_model_errors
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.precision import linear_in_float32
from claimcard.network.state_guard import override_forward
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import hook_sites
from claimcard.network.tracing.trace import ModuleCall, Trace

CACHE_ARGUMENTS = ("cache", "past_key_values")
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
CACHE_TOKEN_RATIO = 8  # A cached token takes about this many times less memory than a token in a pass.
LANE_TOKENS = 32
# Offsets that `Lanes.size` adds for the harder kinds of layout. Each exceeds the length of any lane.
LONG_SUFFIX = 2**20
SHARED_LANE = 2 * LONG_SUFFIX
WITH_PREFIX = 4 * LONG_SUFFIX


@dataclass(frozen=True)
class Lanes:
    """The layout of one pass, whose activations are `[lanes × rows, edits_per_lane × suffix_length, d]`.

    Suffixes are concatenated along the sequence axis, with a mask that lets each attend to the prefix and to itself.
    The cost of attention is quadratic in that axis, so beyond `LANE_TOKENS` tokens, further edits go into additional
    *lanes* along the batch axis. For example, four edits of one text in two lanes:

        lane 0:  prefix (from the cache) | suffix of edit 0 | suffix of edit 1
        lane 1:  prefix (from the cache) | suffix of edit 2 | suffix of edit 3
    """

    lanes: int
    edits_per_lane: int
    rows: int
    prefix_length: int
    suffix_length: int

    @property
    def edits(self) -> int:
        return self.lanes * self.edits_per_lane

    @property
    def size(self) -> int:
        """The rank of this layout for verification against plain hooks: by kind, hardest highest, then by length."""
        length = self.prefix_length + self.edits_per_lane * self.suffix_length
        harder = LONG_SUFFIX * (self.suffix_length > 1) + SHARED_LANE * (self.edits_per_lane > 1)
        return length + harder + WITH_PREFIX * (self.prefix_length > 0)

    def copy_for_each_edit(self, tensor: Tensor) -> Tensor:
        """Convert `[rows, tokens, ...]` to the pass's layout. A tensor without a token axis is only cloned."""
        if tensor.shape[:2] != (self.rows, self.prefix_length + self.suffix_length):
            return tensor.clone()
        suffixes = tensor[:, self.prefix_length :]
        return suffixes.repeat(self.lanes, self.edits_per_lane, *[1] * (tensor.ndim - 2))

    def by_edit(self, tensor: Tensor) -> Tensor:
        """Convert the pass's layout to `[edits, rows, suffix, d]`."""
        tensor = tensor.unflatten(1, (self.edits_per_lane, -1))  # [lanes × rows, edits_per_lane, suffix, d]
        tensor = tensor.unflatten(0, (self.lanes, self.rows))  # [lanes, rows, edits_per_lane, suffix, d]
        return tensor.transpose(1, 2).flatten(0, 1)

    def in_lanes(self, tensor: Tensor) -> Tensor:
        """The inverse of `by_edit`."""
        tensor = tensor.unflatten(0, (self.lanes, self.edits_per_lane))  # [lanes, edits_per_lane, rows, suffix, d]
        return tensor.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def position_ids(self, device: torch.device) -> Tensor:
        """Return each token's position in its original text, so that every suffix continues from the prefix."""
        suffix = torch.arange(self.prefix_length, self.prefix_length + self.suffix_length, device=device)
        return suffix.repeat(self.edits_per_lane)

    def visibility(self, left_padding: Tensor) -> tuple[Tensor, Tensor]:
        """Return `same_text` and `distance` for `attention_masks`. `left_padding` is each row's amount of padding."""
        device = left_padding.device
        queries = self.position_ids(device)
        keys = torch.cat([torch.arange(self.prefix_length, device=device), queries])
        distance = queries[:, None] - keys

        edit_of_token = torch.arange(self.edits_per_lane, device=device).repeat_interleave(self.suffix_length)
        same_edit = edit_of_token[:, None] == edit_of_token
        # Every token attends to the prefix.
        same_text = nn.functional.pad(same_edit, (self.prefix_length, 0), value=True)
        is_real = keys >= left_padding[:, None, None]  # [rows or 1, 1, keys]
        return same_text & is_real, distance[None]


def choose_lanes(edits_left: int, max_edits: int, suffix_length: int) -> tuple[int, int]:
    """Return the number of lanes for the next pass, and the number of edits per lane."""
    passes_left = math.ceil(edits_left / max_edits)
    edits = math.ceil(edits_left / passes_left)
    max_per_lane = max(LANE_TOKENS // suffix_length, 1)
    min_lanes = math.ceil(edits / max_per_lane)
    # A few more lanes are worth it if they divide the edits evenly, since a remainder needs a pass of its own.
    for lanes in range(min_lanes, min(2 * min_lanes, edits) + 1):
        if edits % lanes == 0:
            return lanes, edits // lanes
    return min_lanes, edits // min_lanes


def attention_masks(trace: Trace, rows: int, same_text: Tensor, distance: Tensor) -> Any:
    """Build an additive `[rows, 1, queries, keys]` mask, or one per layer type if only some use a sliding window.

    Args:
        same_text: `[rows or 1, queries, keys]`: whether the key belongs to the query's version of the text.
        distance: The same shape: the number of positions by which the key precedes the query.
    """
    dtype = trace.encoded.dtype or torch.float32
    config = huggingface.config_of(trace.module).get_text_config()

    def mask(window: int | None) -> Tensor:
        is_causal = distance >= 0
        in_window = distance < (window or same_text.shape[-1])
        hidden = ~(same_text & is_causal & in_window)
        additive = hidden.to(dtype) * torch.finfo(dtype).min
        return additive[:, None].expand(rows, -1, -1, -1)

    window = getattr(config, "sliding_window", None)
    layer_types = set(getattr(config, "layer_types", None) or ())
    if len(layer_types) > 1:
        windows = {"sliding_attention": window}
        return {layer_type: mask(windows.get(layer_type)) for layer_type in layer_types}
    if "full_attention" in layer_types:
        return mask(None)
    return mask(window)


def scores_at(trace: Trace, call: Call, pick: Callable[[Tensor], Tensor], kwargs: dict[str, Any]) -> Tensor:
    """Run one pass, applying the unembedding only to the `[call.size, tokens, d]` activations that `pick` selects.

    For a plain linear unembedding, only the answers' logits are computed. This is valid because any later operation on
    the logits is elementwise.
    """
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    # A log-probability needs the whole vocabulary, and an offloaded weight cannot be indexed.
    is_narrowed = type(head) is nn.Linear and not (call.by_log_probability or head.weight.is_meta)
    if not is_narrowed or call.answers is None:
        forward = {head: lambda original, states: original(pick(states))}
    else:
        check_answers(call.answers, len(head.weight))
        tokens, columns = np.unique(call.answers, return_inverse=True)
        forward = {head: lambda _, states: _selected_logits(head, tokens, pick(states))}
        call = replace(call, answers=columns.reshape(call.answers.shape))  # The logits contain only those tokens.

    with override_forward(forward), wrap_model_errors():
        result = tag_tuple_result(trace.module, trace.module(**kwargs))
    return call.scores(result, None)


def _selected_logits(head: nn.Linear, tokens: Indices, states: Tensor) -> Tensor:
    return linear_in_float32(states, head.weight[tokens], None if head.bias is None else head.bias[tokens])


@cache
def _cache_class() -> Any:
    """Define the cache class on first use, because transformers is slow to import."""
    from transformers import DynamicCache

    class PrefixCache(DynamicCache):  # type: ignore[misc]
        """Records each layer's keys and values if it has no layout. With a layout, it is a read-only prefix."""

        def __init__(self, stored: dict[int, tuple[Tensor, Tensor]], layout: Lanes | None = None) -> None:
            super().__init__()
            self.stored = stored
            self.layout = layout

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            if self.layout is None:
                self.stored[layer_idx] = keys, values
                return keys, values
            stored_keys, stored_values = self.stored[layer_idx]
            return _after_prefix(self.layout, stored_keys, keys), _after_prefix(self.layout, stored_values, values)

        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            return self.layout.prefix_length if self.layout else 0

    return PrefixCache


def _after_prefix(layout: Lanes, stored: Tensor, suffixes: Tensor) -> Tensor:
    """Prepend the stored prefix to every lane of the `[lanes × rows, heads, tokens, d]` keys or values."""
    prefix = stored[:, :, : layout.prefix_length].expand(layout.lanes, -1, -1, -1, -1)
    suffixes = suffixes.unflatten(0, (layout.lanes, -1))  # [lanes, rows, heads, tokens, d], like the prefix
    return torch.cat([prefix, suffixes], 3).flatten(0, 1)


def _unembedding_call(trace: Trace) -> ModuleCall | None:
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    return next(iter(trace.calls_of(head)), None)


def can_share_prefix(trace: Trace, points: Sequence[HookPoint]) -> bool:
    """Return whether the model is a causal language model with a cache, and all sites are per-token activations."""
    module = trace.module
    encoded = trace.encoded
    if not (encoded.tokens and huggingface.is_causal_lm(module)):
        return False
    has_images = trace.joined or any(tokens.image_shape for tokens in encoded.tokens)
    if has_images or encoded.virtual or encoded.interface.score or encoded.one_at_a_time:
        return False
    if encoded.parameters.keys().isdisjoint(CACHE_ARGUMENTS):
        return False
    # A user's hook may index positions, which would be wrong in a pass that contains only suffixes.
    if any(map(huggingface.has_user_hooks, module.modules())):
        return False

    unembedding = _unembedding_call(trace)
    for point in points:
        is_before_logits = unembedding and point.time < unembedding.start
        is_per_token = has_token_axis(point.info, trace.tokens) and point.is_sequence and point.site.part != "pattern"
        if point.layout.joined or not (is_before_logits and is_per_token):
            return False
    return True


def _accepts_any_mask(trace: Trace) -> bool:
    """Return whether tokens interact only through attention that accepts any mask. FlashAttention does not."""
    inner = huggingface.pretrained_part(trace.module)
    config = inner.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()
    is_recurrent = getattr(inner, "_is_stateful", False) or not set(layer_types) <= set(ATTENTION_LAYERS)
    is_flash = "flash" in str(config._attn_implementation)
    return "position_ids" in trace.encoded.parameters and not (is_recurrent or is_flash)


class SharedPrefix(Resume):
    """Skips the layers before the edit, as `Resume` does, and also the tokens before it."""

    name = "a shared prefix"
    keeps_token_order = False

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        return can_share_prefix(trace, points) and _accepts_any_mask(trace)

    def replayable(self, module_call: ModuleCall) -> bool:
        return has_token_axis(module_call.output, self.trace.tokens)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        """Record a pass up to the unembedding, since every layer's keys and values are needed."""
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        unembedding = _unembedding_call(self.trace)
        assert unembedding is not None
        earlier = [traced for traced in self.trace.module_calls if traced.end < unembedding.start]
        last_to_finish = max(earlier, key=lambda traced: traced.end)
        call = replace(self.call, kwargs=self.call.kwargs | self._cache_arguments(None))
        return Recording(self.trace.module, call, [*module_calls, last_to_finish])

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        call = self.call
        binding = self.binding
        tokens = call.tokens or 0
        # Runs with the same signature edit the same sites, so the first is representative.
        selections = [select(edit.site, binding.encoded, binding.batch.rows, tokens, tokens) for edit in runs[0]]

        # The suffix begins at the first token that is edited or scored.
        prefix_length = tokens + (call.read_at or -1)
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            prefix_length = min(prefix_length, *(int(binding.first_changed(edit, selection).min()) for edit in edits))
        suffix_length = tokens - prefix_length

        token_budget = self.trace.tokens_per_batch(after=self.first_edit_time(runs[0]))
        while runs:
            layout = self._layout(len(runs), token_budget, prefix_length, suffix_length)
            yield self._one_pass(layout, runs[: layout.edits], selections), layout.size
            runs = runs[layout.edits :]

    def _layout(self, edits_left: int, token_budget: int, prefix_length: int, suffix_length: int) -> Lanes:
        max_edits = max(token_budget // (suffix_length * self.call.size), 1)
        lanes, edits_per_lane = choose_lanes(edits_left, max_edits, suffix_length)
        return Lanes(lanes, edits_per_lane, self.call.size, prefix_length, suffix_length)

    def _one_pass(self, layout: Lanes, runs: Sequence[Run], selections: Sequence[Selection]) -> Tensor:
        """Return the `[runs, rows, outputs]` scores of one pass."""
        visits = []
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            visits.append((self.points[edits[0].site], partial(self._apply, layout, edits, selection)))

        scored_tokens = -(self.call.read_at or -1)

        def pick(states: Tensor) -> Tensor:
            return layout.by_edit(states)[:, :, -scored_tokens:].flatten(0, 1)  # [edits × rows, scored tokens, d]

        arguments = self._arguments(layout)
        call = self.call.repeated(len(runs))
        skipped = self.skipped[self.first_edit_time(runs[0])]
        with self.recording.replaying(skipped, layout.copy_for_each_edit), hook_sites(self.trace.module, visits):
            scores = scores_at(self.trace, call, pick, arguments)
        return scores.unflatten(0, (len(runs), -1))

    def _arguments(self, layout: Lanes) -> dict[str, Any]:
        device = self.binding.encoded.device
        arguments: dict[str, Any] = {}
        for name, value in self.call.kwargs.items():
            if isinstance(value, Tensor):
                arguments[name] = layout.copy_for_each_edit(value)
        padding = self.binding.encoded.front(self.binding.batch.rows)
        front = torch.from_numpy(np.tile(padding, layout.lanes) if padding.any() else padding[:1]).to(device)
        same_text, distance = layout.visibility(front)
        arguments |= self._cache_arguments(layout)
        arguments["attention_mask"] = attention_masks(self.trace, layout.lanes * layout.rows, same_text, distance)
        arguments["position_ids"] = (layout.position_ids(device) - front[:, None]).clamp_min(0)
        return arguments

    def _apply(self, layout: Lanes, edits: Sequence[Edit], selection: Selection, activation: Tensor) -> Tensor:
        point = self.points[edits[0].site]
        states = layout.by_edit(point.layout.read(activation)).clone()  # [edits, rows, suffix, d]
        # The selection is indexed from the start of the text, and `states` from the start of the suffix. The dose is
        # zero at any selected position in the prefix, so those activations can be filled with zeros.
        in_prefix = max(layout.prefix_length - selection.window.start, 0)
        start = max(selection.window.start - layout.prefix_length, 0)
        window = slice(start, selection.window.stop - layout.prefix_length)
        covered = nn.functional.pad(states[:, :, window], (0, 0, in_prefix, 0)).clone()
        states[:, :, window] = self.binding.apply(edits, point, selection, covered)[:, :, in_prefix:]
        return point.layout.write(activation, slice(None), layout.in_lanes(states))

    def _cache_arguments(self, layout: Lanes | None) -> dict[str, Any]:
        return {self._cache_name: _cache_class()(self.keys_and_values, layout), "use_cache": True}

    @property
    def _cache_name(self) -> str:
        return next(name for name in CACHE_ARGUMENTS if name in self.trace.encoded.parameters)


class OwnCache(SharedPrefix):
    """For causal models whose suffixes cannot be packed: recurrent or convolutional hybrids, and FlashAttention.

    The prefix is run into the model's own cache, as in generation. Each edit then gets a copy of that cache, and its
    own batch row for its suffix.
    """

    name = "a copied cache"

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        has_a_prefix = all(point.site.position not in (None, "all", "first", 0) for point in points)
        has_attention = "position_ids" in trace.encoded.parameters  # Without it, a mask covers only the new tokens.
        return has_a_prefix and has_attention and can_share_prefix(trace, points) and not _accepts_any_mask(trace)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        self._caches: dict[int, Any] = {}  # Keyed by prefix length.
        return Resume.record(self, module_calls)

    def _layout(self, edits_left: int, token_budget: int, prefix_length: int, suffix_length: int) -> Lanes:
        rows = self.call.size
        tokens_per_edit = rows * max(suffix_length, prefix_length // CACHE_TOKEN_RATIO)
        return Lanes(min(max(token_budget // tokens_per_edit, 1), edits_left), 1, rows, prefix_length, suffix_length)

    def _arguments(self, layout: Lanes) -> dict[str, Any]:
        tensors = {name: value for name, value in self.call.kwargs.items() if isinstance(value, Tensor)}
        arguments: dict[str, Any] = {name: layout.copy_for_each_edit(value) for name, value in tensors.items()}
        if not layout.prefix_length:
            return arguments | {"use_cache": False}
        arguments.pop("attention_mask", None)
        if "attention_mask" in tensors and not tensors["attention_mask"].all():
            arguments["attention_mask"] = tensors["attention_mask"].repeat(layout.lanes, 1)  # It covers the prefix too.

        if layout.prefix_length not in self._caches:
            self._caches[layout.prefix_length] = self._prefix_cache(tensors, layout.prefix_length)
        cache = copy.deepcopy(self._caches[layout.prefix_length])
        cache.reorder_cache(torch.arange(layout.rows, device=self.trace.encoded.device).repeat(layout.lanes))
        return arguments | {self._cache_name: cache, "use_cache": True}

    def _prefix_cache(self, tensors: dict[str, Tensor], length: int) -> Any:
        arguments: dict[str, Any] = {name: value[:, :length] for name, value in tensors.items()}
        if "logits_to_keep" in self.trace.encoded.parameters:
            arguments["logits_to_keep"] = 1
        with wrap_model_errors():
            result = self.trace.module(**arguments, use_cache=True)
        (cache,) = [value for value in result.values() if hasattr(value, "reorder_cache")]
        return cache
