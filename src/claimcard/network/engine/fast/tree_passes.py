"""Forward passes of a causal language model over the nodes of a token tree, with a cache of their keys and values.

The model is called as usual, with position ids, an attention mask that shows each node only its ancestors, and a cache
object that supplies their keys and values.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.network import huggingface
from claimcard.network.devices import upload
from claimcard.network.engine.fast.token_tree import NONE, Growth, KeptPrefixes, Lanes, Texts, grow
from claimcard.network.forward import Call, StopPass, check_answers, tag_tuple_result, wrap_model_errors
from claimcard.network.precision import linear_in_float32
from claimcard.network.state_guard import override_forward
from claimcard.network.tracing.trace import Trace

CACHE_ARGUMENTS = ("cache", "past_key_values")
# The cost of fetching a key, in uses of it by a query. An accelerator computes far faster than it reads memory.
KEY_COST = {"cpu": 12}
DEFAULT_KEY_COST = 256
EXTRA_KEYS = 512  # A lane may have this many more keys than the longest text has tokens.
GROWTH_FACTOR = 1.5
MIN_QUERIES = 256


def cache_argument(trace: Trace) -> str | None:
    return next((name for name in CACHE_ARGUMENTS if name in trace.encoded.parameters), None)


def unembedding_of(trace: Trace) -> Any:
    return huggingface.pretrained_part(trace.module).get_output_embeddings()


def result_at(trace: Trace, pick: Callable[[Tensor], Tensor], kwargs: dict[str, Any]) -> Any:
    """Run one pass, applying the unembedding only to the `[texts, tokens, d]` activations that `pick` selects."""
    return _forward(trace, kwargs, lambda original, states: original(pick(states)))


def scores_at(trace: Trace, call: Call, pick: Callable[[Tensor], Tensor], kwargs: dict[str, Any]) -> Tensor:
    """Return the scores of `result_at`.

    For a plain linear unembedding, only the answers' logits are computed. This is valid because any later operation on
    the logits is elementwise.
    """
    head = unembedding_of(trace)
    # A log-probability needs the whole vocabulary, and an offloaded weight cannot be indexed.
    if type(head) is not nn.Linear or call.by_log_probability or head.weight.is_meta or call.answers is None:
        return call.scores(result_at(trace, pick, kwargs), None)
    check_answers(call.answers, len(head.weight))
    tokens, columns = np.unique(call.answers, return_inverse=True)
    index = upload(tokens, head.weight.device)
    bias = None if head.bias is None else head.bias[index]
    result = _forward(trace, kwargs, lambda _, states: linear_in_float32(pick(states), head.weight[index], bias))
    return replace(call, answers=columns.reshape(call.answers.shape)).scores(result, None)


def _forward(trace: Trace, kwargs: dict[str, Any], unembed: Callable[..., Tensor]) -> Any:
    with override_forward({unembedding_of(trace): unembed}), wrap_model_errors():
        return tag_tuple_result(trace.module, trace.module(**kwargs))


class Tree:
    """The keys and values of a tree's nodes, held as a stack on the model's device.

    The kept prefixes are at the bottom. Each batch starts again above them, so only the latest batch is valid.

    Attributes:
        constants: The model's other per-token arguments, each with the one value that it has for every token.
        max_keys: The maximum number of keys in a lane.
        spreads_keys: Whether to lay the keys out further apart than any other pass does, as a test of the model.
        top: The number of nodes in use.
    """

    def __init__(self, trace: Trace, constants: dict[str, int], longest: int) -> None:
        self.trace = trace
        self.constants = constants
        self.max_keys = longest + EXTRA_KEYS
        self.spreads_keys = False
        self.top = 0
        self.kept = KeptPrefixes([])
        self._computed: KeptPrefixes | None = None
        self._buffers: dict[tuple[int, int], Tensor] = {}  # `[nodes, heads, d]` keys (0) and values (1) by layer.
        self._last_layer: int | None = None

    @property
    def node_bytes(self) -> int:
        return sum(buffer[0].nbytes for buffer in self._buffers.values())

    def max_queries(self, after: int = 0) -> int:
        """Return how many nodes a pass may have, if it starts at this time. Its mask has a cell for each key too."""
        within_mask = max(self.trace.budget // (self.max_keys * (3 if self.spreads_keys else 1)), MIN_QUERIES)
        return min(self.trace.tokens_per_batch(after), within_mask)

    def compute_kept(self, report: Callable[[float], None] = lambda fraction: None) -> None:
        """Discard all nodes but the kept prefixes, and compute those if necessary."""
        self.top = len(self.kept.growth)
        if self._computed is not self.kept:
            self._prefill(self.kept.growth, report)
            self._computed = self.kept

    def start(self, texts: Texts, stops: Indices) -> Texts:
        """Begin a batch, and compute the keys and values of each text's tokens before its stop."""
        self.compute_kept()
        nodes = texts.nodes.copy()
        for index, stop in enumerate(stops):
            found = self.kept.nodes_of(texts.tokens[index, :stop])
            nodes[index, : len(found)] = found
        growth = self.grow(Texts(texts.tokens, nodes), (nodes != NONE).sum(1), stops)
        self._prefill(growth)
        return growth.texts

    def grow(self, texts: Texts, starts: Indices, stops: Indices, is_unedited: bool = True) -> Growth:
        """Reserve new nodes, which a `TreePass` must then compute."""
        growth = grow(texts, starts, stops, self.top, is_unedited)
        self.top += len(growth)
        return growth

    def _prefill(self, growth: Growth, report: Callable[[float], None] = lambda fraction: None) -> None:
        encoded = self.trace.encoded
        budget = self.max_queries()
        if encoded.max_rows:
            budget = min(encoded.max_rows * encoded.longest, budget)
        with torch.no_grad():
            for part in growth.split(budget):
                tree_pass = TreePass(self, part, self._last_layer)
                tree_pass.run_without_logits()
                self._last_layer = tree_pass.last_layer
                report((part.first + len(part) - growth.first) / len(growth))

    def store(self, key: tuple[int, int], first: int, states: Tensor) -> Tensor:
        """Store the `[nodes, heads, d]` keys or values of consecutive nodes, and return those of all the nodes."""
        buffer = self._buffers.get(key, states[:0].detach())
        if len(buffer) < first + len(states):
            larger = states.new_empty(int(GROWTH_FACTOR * max(self.top, first + len(states))), *states.shape[1:])
            larger[: min(first, len(buffer))] = buffer[:first]
            buffer = self._buffers[key] = larger
        buffer[first : first + len(states)] = states.detach()
        return buffer


class TreePass:
    """One forward pass over new nodes. It ends as soon as `stop_layer`, if given, has stored its keys and values."""

    def __init__(self, tree: Tree, growth: Growth, stop_layer: int | None = None) -> None:
        self.tree = tree
        self.growth = growth
        self.device = tree.trace.encoded.device
        lanes = Lanes.of(growth, KEY_COST.get(self.device.type, DEFAULT_KEY_COST), tree.max_keys)
        self.lanes = lanes.spread(tree.max_keys) if tree.spreads_keys else lanes
        self.last_layer: int | None = None
        self._stop_layer = stop_layer

    def at(self, nodes: Indices, activation: Tensor) -> Tensor:
        """Return `[*nodes.shape, d]` from a `[lanes, queries, d]` activation. A node of another pass gets any value."""
        index = np.clip(nodes - self.growth.first, 0, len(self.growth) - 1)
        return activation.flatten(0, 1)[upload(index, activation.device)]

    def scores(self, call: Call) -> Tensor:
        """Return `[texts, outputs]`. `call` describes how each text is scored."""
        return scores_at(self.tree.trace, call, self._picker(call), self._arguments())

    def result(self, call: Call) -> Any:
        """Return the model's result, with the logits of every token at the scored positions."""
        return result_at(self.tree.trace, self._picker(call), self._arguments())

    def run_without_logits(self) -> None:
        def stop(*_: Any) -> Tensor:
            raise StopPass

        with suppress(StopPass):
            _forward(self.tree.trace, self._arguments(), stop)

    def _picker(self, call: Call) -> Callable[[Tensor], Tensor]:
        nodes = self.growth.texts.last_nodes(-(call.read_at or -1))
        return lambda states: self.at(nodes, states)

    def _arguments(self) -> dict[str, Any]:
        growth, lanes, device = self.growth, self.lanes, self.device
        text, position = growth.text[lanes.queries], growth.position[lanes.queries]
        used, text_index = np.unique(text, return_inverse=True)
        ids = upload(growth.texts.tokens[text, position], device)
        positions = upload(position, device)
        key_positions = upload(lanes.key_positions, device)[:, None]
        keys = upload(lanes.keys.astype(np.int32), device)[:, None]
        # [lanes, queries, keys]: whether the query's text has that key's node at that key's position.
        nodes = upload(growth.texts.nodes[used].astype(np.int32), device)
        in_text = (nodes[upload(text_index.reshape(text.shape), device)[..., None], key_positions] == keys) & (
            keys >= 0
        )
        return {name: torch.full_like(ids, value) for name, value in self.tree.constants.items()} | {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": _masks(self.tree.trace, in_text, positions[..., None], key_positions),
            cache_argument(self.tree.trace) or "": _cache_class()(self),
            "use_cache": True,
        }

    @cached_property
    def _fetched(self) -> Tensor:
        # Padding is masked, but must be finite. This pass's first node has been stored in every layer that runs.
        keys = self.lanes.keys
        return upload(np.where(keys == NONE, self.growth.first, keys).ravel(), self.device)

    def exchange(self, layer: int, new: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Store a layer's `[lanes, heads, queries, d]` keys and values, and return those that each lane attends to."""
        first = self.growth.first
        by_node = [states.transpose(1, 2).flatten(0, 1)[: len(self.growth)] for states in new]
        buffers = [self.tree.store((layer, kind), first, states) for kind, states in enumerate(by_node)]
        self.last_layer = layer
        if layer == self._stop_layer:
            raise StopPass
        fetched = []
        for buffer, states in zip(buffers, by_node, strict=True):
            index = self._fetched.to(buffer.device)
            found = buffer.index_select(0, index)
            if states.requires_grad:
                found = torch.where((index >= first)[:, None, None], states[(index - first).clamp_min(0)], found)
            fetched.append(found.unflatten(0, self.lanes.keys.shape).transpose(1, 2))
        return tuple(fetched)


def _masks(trace: Trace, in_text: Tensor, queries: Tensor, keys: Tensor) -> Any:
    """Build an additive `[lanes, 1, queries, keys]` mask from the positions, or one for each type of layer."""
    dtype = trace.encoded.dtype or torch.float32
    config = huggingface.config_of(trace.module).get_text_config()
    window = getattr(config, "sliding_window", None)

    def mask(layer_type: str) -> Tensor:
        is_visible = in_text & (keys <= queries)
        if layer_type == "sliding_attention" and window:
            is_visible = is_visible & (queries - keys < window)
        elif layer_type == "chunked_attention":
            is_visible = is_visible & (queries // config.attention_chunk_size == keys // config.attention_chunk_size)
        return ((~is_visible).to(dtype) * torch.finfo(dtype).min)[:, None]

    masks = {name: mask(name) for name in set(getattr(config, "layer_types", None) or ["sliding_attention"])}
    return masks if len(masks) > 1 else masks.popitem()[1]


@cache
def _cache_class() -> Any:
    """Define the cache class on first use, because transformers is slow to import."""
    from transformers import DynamicCache

    class TreeCache(DynamicCache):  # type: ignore[misc]
        def __init__(self, tree_pass: TreePass) -> None:
            super().__init__()
            self.tree_pass = tree_pass

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            return self.tree_pass.exchange(layer_idx, (keys, values))

        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            lanes = self.tree_pass.lanes
            return int(max(lanes.keys.shape[1] - lanes.queries.shape[1], 0))

    return TreeCache
