"""For causal language models: keep the keys and values of earlier tokens, and recompute only what follows the edit.

An edit at one token cannot change the tokens before it, the *prefix*. So only the rest, the *ending*, is run again.
`lanes.py` lays the endings of many edits out in one pass.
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
from claimcard.network.engine.fast.resume import Recording, Resume
from claimcard.network.forward import Call, blamed_on_the_model, check_answers, marked
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.precision import linear_in_float32
from claimcard.network.state_guard import overriding
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import visiting
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace

# MERGED: How the endings of many edited texts share one pass over a cached prefix.
# MERGED: The endings are laid one after another along the sequence axis, under a mask that lets each see the prefix and itself.
# MERGED: Attention grows with the square of that axis, so past `LANE_TOKENS` tokens further edits go in further *lanes*, along
# MERGED: the batch axis. Here are four edits on one text, in two lanes:
# MERGED:     lane 0:  prefix (from the cache) | ending under edit 0 | ending under edit 1
# MERGED:     lane 1:  prefix (from the cache) | ending under edit 2 | ending under edit 3


LANE_TOKENS = 32
LONG_ENDING = 2**20  # Longer than any lane.
SHARED_LANE = 2 * LONG_ENDING
WITH_PREFIX = 4 * LONG_ENDING


@dataclass(frozen=True)
class Lanes:
    """The layout of one pass, whose activations are `[lanes × rows, edits_per_lane × ending_length, d]`."""

    lanes: int
    edits_per_lane: int
    rows: int
    prefix_length: int
    ending_length: int

    @property
    def edits(self) -> int:
        return self.lanes * self.edits_per_lane

    @property
    def size(self) -> int:
        """Ranks layouts for the check against plain hooks: by length, with the harder kinds above all the others."""
        length = self.prefix_length + self.edits_per_lane * self.ending_length
        harder = LONG_ENDING * (self.ending_length > 1) + SHARED_LANE * (self.edits_per_lane > 1)
        return length + harder + WITH_PREFIX * (self.prefix_length > 0)

    def copy_for_each_edit(self, tensor: Tensor) -> Tensor:
        """From `[rows, tokens, ...]` to the pass's layout. A tensor that is not per token is only cloned."""
        if tensor.shape[:2] != (self.rows, self.prefix_length + self.ending_length):
            return tensor.clone()
        endings = tensor[:, self.prefix_length :]
        return endings.repeat(self.lanes, self.edits_per_lane, *[1] * (tensor.ndim - 2))

    def by_edit(self, tensor: Tensor) -> Tensor:
        """From the pass's layout to `[edits, rows, ending, d]`."""
        tensor = tensor.unflatten(1, (self.edits_per_lane, -1))  # [lanes × rows, edits_per_lane, ending, d]
        tensor = tensor.unflatten(0, (self.lanes, self.rows))  # [lanes, rows, edits_per_lane, ending, d]
        return tensor.transpose(1, 2).flatten(0, 1)

    def in_lanes(self, tensor: Tensor) -> Tensor:
        """The inverse of `by_edit`."""
        tensor = tensor.unflatten(0, (self.lanes, self.edits_per_lane))  # [lanes, edits_per_lane, rows, ending, d]
        return tensor.transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def position_ids(self, device: torch.device) -> Tensor:
        """Each token of a lane has the position that it had in the text, so every ending counts on from the prefix."""
        ending = torch.arange(self.prefix_length, self.prefix_length + self.ending_length, device=device)
        return ending.repeat(self.edits_per_lane)

    def visibility(self, front: Tensor) -> tuple[Tensor, Tensor]:
        """`same_text` and `distance` for `attention_masks`. `front` is the padding before each row's first token."""
        device = front.device
        queries = self.position_ids(device)
        keys = torch.cat([torch.arange(self.prefix_length, device=device), queries])
        distance = queries[:, None] - keys

        edit_of_token = torch.arange(self.edits_per_lane, device=device).repeat_interleave(self.ending_length)
        same_edit = edit_of_token[:, None] == edit_of_token
        same_text = nn.functional.pad(same_edit, (self.prefix_length, 0), value=True)  # All see the prefix.
        is_real = keys >= front[:, None, None]  # [rows or 1, 1, keys]
        return same_text & is_real, distance[None]


def choose_lanes(edits_left: int, most_edits: int, ending_length: int) -> tuple[int, int]:
    """The number of lanes in the next pass, and of edits in each."""
    passes_left = math.ceil(edits_left / most_edits)
    edits = math.ceil(edits_left / passes_left)
    most_per_lane = max(LANE_TOKENS // ending_length, 1)
    fewest_lanes = math.ceil(edits / most_per_lane)
    # A few more lanes are worth it if they divide the edits evenly, since a remainder needs a pass of its own.
    for lanes in range(fewest_lanes, min(2 * fewest_lanes, edits) + 1):
        if edits % lanes == 0:
            return lanes, edits // lanes
    return fewest_lanes, edits // fewest_lanes


CACHE_ARGUMENTS = ("cache", "past_key_values")
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")


def attention_masks(trace: Trace, rows: int, same_text: Tensor, distance: Tensor) -> Any:
    """An additive mask, `[rows, 1, queries, keys]`, or one for each type of layer if only some have a sliding window.

    Args:
        same_text: `[rows or 1, queries, keys]`: whether the key belongs to the query's version of the text.
        distance: Of the same shape: by how many positions the key precedes the query.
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
    """One pass, in which the unembedding gets only the states that `pick` takes, as `[call.size, tokens, d]`.

    Only the answers' rows of a plain linear unembedding are computed. What follows it in a model is elementwise.
    """
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    # A log-probability needs the whole vocabulary, and an offloaded weight is not there to be indexed.
    is_narrowed = type(head) is nn.Linear and not (call.by_log_probability or head.weight.is_meta)
    if not is_narrowed or call.answers is None:
        forward = {head: lambda own, states: own(pick(states))}
    else:
        check_answers(call.answers, len(head.weight))
        tokens, columns = np.unique(call.answers, return_inverse=True)
        forward = {head: lambda _, states: _some_logits(head, tokens, pick(states))}
        call = replace(call, answers=columns.reshape(call.answers.shape))  # The logits hold those tokens alone.

    with overriding(forward), blamed_on_the_model():
        result = marked(trace.module, trace.module(**kwargs))
    return call.scores(result, None)


def _some_logits(head: nn.Linear, tokens: Indices, states: Tensor) -> Tensor:
    return linear_in_float32(states, head.weight[tokens], None if head.bias is None else head.bias[tokens])


@cache
def _cache_class() -> Any:
    """The class is made on first use, because transformers is slow to import."""
    from transformers import DynamicCache

    class PrefixCache(DynamicCache):  # type: ignore[misc]
        """Without a layout, records each layer's keys and values. With one, serves the prefix and stores nothing."""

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


def _after_prefix(layout: Lanes, stored: Tensor, endings: Tensor) -> Tensor:
    """Keys or values, `[lanes × rows, heads, tokens, d]`, with the stored prefix put in front of every lane."""
    prefix = stored[:, :, : layout.prefix_length].expand(layout.lanes, -1, -1, -1, -1)
    endings = endings.unflatten(0, (layout.lanes, -1))  # [lanes, rows, heads, tokens, d], as the prefix now is
    return torch.cat([prefix, endings], 3).flatten(0, 1)


def _is_per_token(trace: Trace, info: TensorInfo | None) -> bool:
    return bool(info and info.batch_axis == 0 and len(info.shape) == 3 and info.shape[1] == trace.tokens)


def _unembedding_call(trace: Trace) -> ModuleCall | None:
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    return next(iter(trace.calls_of(head)), None)


def has_a_prefix_to_share(trace: Trace, points: Sequence[HookPoint]) -> bool:
    """Whether this is a causal language model with a cache, and these are its states of tokens."""
    module = trace.module
    encoded = trace.encoded
    if not (encoded.tokens and huggingface.is_causal_lm(module)):
        return False
    has_images = trace.joined or any(tokens.image_shape for tokens in encoded.tokens)
    if has_images or encoded.virtual or encoded.interface.score or encoded.one_at_a_time:
        return False
    if encoded.parameters.keys().isdisjoint(CACHE_ARGUMENTS):
        return False
    # A user's hook may count positions, and would miscount in a pass that holds only endings.
    if any(map(huggingface.users_hooks, module.modules())):
        return False

    unembedding = _unembedding_call(trace)
    for point in points:
        is_before_logits = unembedding and point.time < unembedding.start
        is_a_state = _is_per_token(trace, point.info) and point.is_sequence and point.site.part != "pattern"
        if not (is_before_logits and is_a_state):
            return False
    return True


def takes_any_mask(trace: Trace) -> bool:
    """Whether tokens meet through attention alone, under a mask that we may write. FlashAttention takes none."""
    inner = huggingface.pretrained_part(trace.module)
    config = inner.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()
    is_recurrent = getattr(inner, "_is_stateful", False) or not set(layer_types) <= set(ATTENTION_LAYERS)
    is_flash = "flash" in str(config._attn_implementation)
    return "position_ids" in trace.encoded.parameters and not (is_recurrent or is_flash)


class SharedPrefix(Resume):
    """Skips the layers before the edit, as `Resume` does, and the tokens before it too."""

    name = "a shared prefix"
    keeps_token_order = False

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        return has_a_prefix_to_share(trace, points) and takes_any_mask(trace)

    def replayable(self, module_call: ModuleCall) -> bool:
        return _is_per_token(self.trace, module_call.output)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        """The pass goes on as far as the unembedding, since every layer's keys and values are needed."""
        self.keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}
        unembedding = _unembedding_call(self.trace)
        assert unembedding is not None
        earlier = [each for each in self.trace.module_calls if each.end < unembedding.start]
        last_to_finish = max(earlier, key=lambda each: each.end)
        call = replace(self.call, kwargs=self.call.kwargs | self._cache_arguments(None))
        return Recording(self.trace.module, call, [*module_calls, last_to_finish])

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        call = self.call
        binding = self.binding
        tokens = call.tokens or 0
        # Runs of one form edit the same sites, so the first stands for all.
        selections = [select(edit.site, binding.encoded, binding.batch.rows, tokens, tokens) for edit in runs[0]]

        # The ending begins at the first token that is edited or scored.
        prefix_length = tokens + (call.read_at or -1)
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            prefix_length = min(prefix_length, *(int(binding.first_changed(edit, selection).min()) for edit in edits))
        ending_length = tokens - prefix_length

        token_budget = self.trace.tokens_per_batch(after=self.first_edit_time(runs[0]))
        while runs:
            layout = self._layout(len(runs), token_budget, prefix_length, ending_length)
            yield self._one_pass(layout, runs[: layout.edits], selections), layout.size
            runs = runs[layout.edits :]

    def _layout(self, edits_left: int, token_budget: int, prefix_length: int, ending_length: int) -> Lanes:
        most_edits = max(token_budget // (ending_length * self.call.size), 1)
        lanes, edits_per_lane = choose_lanes(edits_left, most_edits, ending_length)
        return Lanes(lanes, edits_per_lane, self.call.size, prefix_length, ending_length)

    def _one_pass(self, layout: Lanes, runs: Sequence[Run], selections: Sequence[Selection]) -> Tensor:
        """`[runs, rows, outputs]`."""
        visits = []
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            visits.append((self.points[edits[0].site], partial(self._apply, layout, edits, selection)))

        scored_tokens = -(self.call.read_at or -1)

        def pick(states: Tensor) -> Tensor:
            return layout.by_edit(states)[:, :, -scored_tokens:].flatten(0, 1)  # [edits × rows, scored tokens, d]

        arguments = self._arguments(layout)
        call = self.call.repeated(len(runs))
        skipped = self.skipped[self.first_edit_time(runs[0])]
        with self.recording.replaying(skipped, layout.copy_for_each_edit), visiting(self.trace.module, visits):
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
        states = layout.by_edit(point.layout.read(activation)).clone()  # [edits, rows, ending, d]
        # The selection counts from the start of the text, and the states from the start of the ending. Whatever it
        # covers of the prefix has no dose, so zeros can stand in for those states.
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


# MERGED: For causal models whose endings cannot lie side by side: hybrids with recurrent or convolutional layers, and any
# MERGED: under FlashAttention.
# MERGED: The prefix is run into the model's own cache, as generation would run it. Each edit then gets a copy of that cache, and
# MERGED: a row of the batch for its ending.


CACHES_TIMES = 8  # A token in a cache takes less room than one in a pass.


class OwnCache(SharedPrefix):
    name = "a copied cache"

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        has_a_prefix = all(point.site.position not in (None, "all", "first", 0) for point in points)
        has_attention = "position_ids" in trace.encoded.parameters  # Without it, a mask covers only the new tokens.
        return has_a_prefix and has_attention and has_a_prefix_to_share(trace, points) and not takes_any_mask(trace)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        self._caches: dict[int, Any] = {}  # By the length of the prefix.
        return Resume.record(self, module_calls)

    def _layout(self, edits_left: int, token_budget: int, prefix_length: int, ending_length: int) -> Lanes:
        rows = self.call.size
        tokens_each = rows * max(ending_length, prefix_length // CACHES_TIMES)
        return Lanes(min(max(token_budget // tokens_each, 1), edits_left), 1, rows, prefix_length, ending_length)

    def _arguments(self, layout: Lanes) -> dict[str, Any]:
        given = {name: value for name, value in self.call.kwargs.items() if isinstance(value, Tensor)}
        arguments: dict[str, Any] = {name: layout.copy_for_each_edit(value) for name, value in given.items()}
        if not layout.prefix_length:
            return arguments | {"use_cache": False}
        arguments.pop("attention_mask", None)
        if "attention_mask" in given and not given["attention_mask"].all():
            arguments["attention_mask"] = given["attention_mask"].repeat(layout.lanes, 1)  # It covers the prefix too.

        if layout.prefix_length not in self._caches:
            self._caches[layout.prefix_length] = self._prefix_cache(given, layout.prefix_length)
        cache = copy.deepcopy(self._caches[layout.prefix_length])
        cache.reorder_cache(torch.arange(layout.rows, device=self.trace.encoded.device).repeat(layout.lanes))
        return arguments | {self._cache_name: cache, "use_cache": True}

    def _prefix_cache(self, given: dict[str, Tensor], length: int) -> Any:
        arguments: dict[str, Any] = {name: value[:, :length] for name, value in given.items()}
        if "logits_to_keep" in self.trace.encoded.parameters:
            arguments["logits_to_keep"] = 1
        with blamed_on_the_model():
            result = self.trace.module(**arguments, use_cache=True)
        (cache,) = [value for value in result.values() if hasattr(value, "reorder_cache")]
        return cache
