"""For causal language models: keep the keys and values of earlier tokens, and recompute only what follows the edit.

The edited endings are laid one after another along the sequence axis, under a mask that lets each see the shared
prefix and itself. Attention grows with the square of that axis, so past `LANE` tokens further edits go in further
lanes along the batch axis.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.edits import Edit, Run
from claimcard.models import huggingface
from claimcard.models.calling import Call, blamed_on_the_model
from claimcard.models.inputs.positions import Selection, select
from claimcard.models.results import marked
from claimcard.models.running.fast.overrides import overriding
from claimcard.models.running.fast.replay import Recording
from claimcard.models.running.fast.resume import Resume
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import visiting
from claimcard.models.tracing.trace import ModuleCall, TensorInfo, Trace

LANE = 32
CACHE_ARGUMENTS = ("cache", "past_key_values")


@dataclass(frozen=True)
class Lanes:
    """A pass of `lanes × each` edits on `rows` texts, each recomputed from `start` for `length` tokens."""

    lanes: int
    each: int
    rows: int
    start: int
    length: int

    def spread(self, tensor: Tensor) -> Tensor:
        """A copy of the texts' endings for each edit."""
        if tensor.shape[:2] != (self.rows, self.start + self.length):
            return tensor.clone()
        return tensor[:, self.start :].repeat(self.lanes, self.each, *[1] * (tensor.ndim - 2))

    def by_edit(self, tensor: Tensor) -> Tensor:
        """From the pass's layout to `[edits, rows, tokens, d]`."""
        return tensor.unflatten(1, (self.each, -1)).unflatten(0, (self.lanes, self.rows)).transpose(1, 2).flatten(0, 1)

    def laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.lanes, self.each)).transpose(1, 2).flatten(2, 3).flatten(0, 1)

    def positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.start, self.start + self.length, device=device).repeat(self.each)

    def visible(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each token and key: whether the key is of the prefix or of the same edit, and how far behind it lies."""
        queries, owner = self.positions(device), torch.arange(self.each, device=device).repeat_interleave(self.length)
        behind = queries[:, None] - torch.cat([torch.arange(self.start, device=device), queries])
        return nn.functional.pad(owner[:, None] == owner, (self.start, 0), value=True)[None], behind[None]


def attention_masks(trace: Trace, rows: int, own: Tensor, behind: Tensor) -> Any:
    """One additive mask, or one for each type of layer where only some have a sliding window."""
    dtype, config = trace.encoded.dtype or torch.float32, huggingface.config_of(trace.module).get_text_config()

    def mask(window: int | None) -> Tensor:
        hidden = ~(own & (behind >= 0) & (behind < (window or own.shape[-1])))
        return (hidden.to(dtype) * torch.finfo(dtype).min)[:, None].expand(rows, -1, -1, -1)

    window, kinds = getattr(config, "sliding_window", None), set(getattr(config, "layer_types", None) or ())
    if len(kinds) > 1:
        return {kind: mask(window if kind == "sliding_attention" else None) for kind in kinds}
    return mask(None if "full_attention" in kinds else window)


def scores_at(trace: Trace, call: Call, pick: Callable[[Tensor], Tensor], kwargs: dict[str, Any]) -> Tensor:
    """One pass, in which the head gets only the states that `pick` takes, as `[call.size, tokens, d]`.

    Only the answers' rows of a plain linear head are computed. What the model then does to logits is elementwise.
    """
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    narrow = (
        [ids[0] for ids in call.answers] if type(head) is nn.Linear and not (call.whole or head.weight.is_meta) else []
    )

    def read(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        if not narrow:
            return forward(pick(states))
        bias = None if head.bias is None else head.bias[narrow]
        return nn.functional.linear(pick(states).to(head.weight.device), head.weight[narrow], bias)

    with overriding({head: read}), blamed_on_the_model():
        result = marked(trace.module, trace.module(**kwargs))
    return replace(call, answers=tuple((index,) for index in range(len(narrow))) or call.answers).scores(result, None)


@cache
def _cache_class() -> Any:
    from transformers import DynamicCache

    class Prefix(DynamicCache):  # type: ignore[misc]
        """Without `lanes`, records each layer's keys and values. With them, serves the prefix and stores nothing."""

        def __init__(self, stored: dict[int, tuple[Tensor, Tensor]], lanes: Lanes | None = None) -> None:
            super().__init__()
            self.stored, self.lanes = stored, lanes

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            if (lanes := self.lanes) is None:
                self.stored[layer_idx] = keys, values
                return keys, values
            shared = (old[:, :, : lanes.start].expand(lanes.lanes, -1, -1, -1, -1) for old in self.stored[layer_idx])
            return tuple(
                torch.cat([old, new.unflatten(0, (lanes.lanes, -1))], 3).flatten(0, 1)
                for old, new in zip(shared, (keys, values), strict=True)
            )

        def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
            return self.lanes.start if self.lanes else 0

    return Prefix


def _is_per_token(trace: Trace, seen: TensorInfo | None) -> bool:
    return bool(seen and seen.batch_axis == 0 and len(seen.shape) == 3 and seen.shape[1] == trace.tokens)


def _head(trace: Trace) -> ModuleCall | None:
    head = huggingface.pretrained_part(trace.module).get_output_embeddings()
    return next((module_call for module_call in trace.module_calls if module_call.module is head), None)


class SharedPrefix(Resume):
    name = "a shared prefix"

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        module, encoded = trace.module, trace.encoded
        if (
            not (encoded.tokens and huggingface.is_causal_lm(module))
            or trace.joined
            or encoded.virtual
            or any(tokens.image_shape for tokens in encoded.tokens)
            or encoded.interface.score
            or encoded.one_at_a_time
        ):
            return False
        takes, head = huggingface.parameters_of(module), _head(trace)
        return (
            "position_ids" in takes
            and any(name in takes for name in CACHE_ARGUMENTS)
            # A user's hook may count positions, and would miscount in this layout.
            and not any(map(huggingface.users_hooks, module.modules()))
            and all(
                head and point.time < head.start and _is_per_token(trace, point.seen) and point.is_sequence
                for point in points
            )
        )

    def replayable(self, module_call: ModuleCall) -> bool:
        return _is_per_token(self.trace, module_call.output)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        """The pass goes on as far as the head, since every layer's keys and values are needed."""
        self.stored: dict[int, tuple[Tensor, Tensor]] = {}
        head = _head(self.trace)
        assert head is not None
        before_head = max(
            (module_call for module_call in self.trace.module_calls if module_call.end < head.start),
            key=lambda f: f.end,
        )
        call = replace(self.call, kwargs=self.call.kwargs | self._with_cache(None))
        return Recording(self.trace.module, call, [*module_calls, before_head])

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        call, encoded, tokens = self.call, self.binding.encoded, self.call.tokens or 0
        selections = [select(edit.site, encoded, self.binding.batch.rows, tokens, tokens) for edit in runs[0]]
        start = min(tokens + (call.read_at or -1), *(selection.window.start for selection in selections))
        most = max(self.trace.tokens_per_batch(after=self.cut(runs[0])) // ((tokens - start) * call.size), 1)
        while runs:
            count = -(-len(runs) // -(-len(runs) // most))
            # The fewest lanes that are no longer than they should be, and that divide the edits evenly if some do.
            least = -(-count // max(LANE // (tokens - start), 1))
            lanes = next((n for n in range(least, min(2 * least, count) + 1) if count % n == 0), least)
            layout = Lanes(lanes, count // lanes, call.size, start, tokens - start)
            part, runs = runs[: lanes * layout.each], runs[lanes * layout.each :]
            yield self._pass(layout, part, selections), start + layout.each * layout.length + (layout.each > 1) * 2**20

    def _pass(self, layout: Lanes, runs: Sequence[Run], selections: Sequence[Selection]) -> Tensor:
        call, module, device = self.call, self.trace.module, self.binding.encoded.device
        kept = -(call.read_at or -1)
        kwargs = {name: layout.spread(value) for name, value in call.kwargs.items() if isinstance(value, Tensor)}
        kwargs |= self._with_cache(layout)
        kwargs["attention_mask"] = attention_masks(self.trace, layout.lanes * layout.rows, *layout.visible(device))
        kwargs["position_ids"] = layout.positions(device)[None]
        visits = [
            (self.points[edits[0].site], partial(self._apply, layout, edits, selection))
            for edits, selection in zip(zip(*runs, strict=True), selections, strict=True)
        ]

        def pick(states: Tensor) -> Tensor:
            return layout.by_edit(states)[:, :, -kept:].flatten(0, 1)

        with self.recording.replaying(self.skipped[self.cut(runs[0])], layout.spread), visiting(module, visits):
            scores = scores_at(self.trace, replace(call, size=len(runs) * call.size), pick, kwargs)
        return scores.unflatten(0, (len(runs), -1))

    def _apply(self, layout: Lanes, edits: Sequence[Edit], selection: Selection, activation: Tensor) -> Tensor:
        point = self.points[edits[0].site]
        states = layout.by_edit(point.layout.read(activation)).clone()
        window = slice(selection.window.start - layout.start, selection.window.stop - layout.start)
        states[:, :, window] = self.binding.apply(edits, point, selection, states[:, :, window].clone())
        return point.layout.write(activation, slice(None), layout.laid_out(states))

    def _with_cache(self, layout: Lanes | None) -> dict[str, Any]:
        name = next(name for name in CACHE_ARGUMENTS if name in huggingface.parameters_of(self.trace.module))
        return {name: _cache_class()(self.stored, layout), "use_cache": True}
