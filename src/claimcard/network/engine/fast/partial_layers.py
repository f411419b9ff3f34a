"""Computation of a layer for only some of the tokens.

If the head reads one token, the other tokens are not needed once the last attention layer has their keys and values.
And after an edit of one token, the next layer's queries, keys and values are unchanged at all other tokens.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.network.forward import map_tensors
from claimcard.network.tensors import first_tensor
from claimcard.network.tracing.attention import contains_call, is_norm, mixes_features
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace

# Below these sizes, finding the layers to restrict costs more than it saves.
MIN_BLOCK_WEIGHTS = 2**16
MIN_TOKENS = 128
LANGUAGE_MODEL_FACTOR = 32  # Scales the token minimum, since the search backpropagates through the unembedding.


def has_token_axis(info: TensorInfo | None, tokens: int | None) -> bool:
    """Return whether a traced tensor is `[rows, tokens, d]`."""
    return bool(info and info.batch_axis == 0 and len(info.shape) == 3 and info.shape[1] == tokens)


@dataclass(frozen=True, eq=False)
class OneToken:
    """The module calls whose outputs are used at only one token, which is either the first or the last.

    `block` is the last block, if its own output is also used at only that token.
    """

    module_calls: list[ModuleCall]
    is_first: bool
    block: ModuleCall | None

    def share_of(self, trace: Trace) -> float:
        """Estimate the fraction of a pass that these calls take."""
        return len(self.module_calls) / len(trace.module_calls)

    def determines_output(self, point: HookPoint) -> bool:
        """Return whether the activation at this site alone determines the model's output."""
        is_whole = point.io == "output" and point.layout.features == slice(None)
        return point.module_call is self.block and is_whole and self.is_first and point.site.position == "first"

    def forwards(self, points: Sequence[HookPoint]) -> dict[nn.Module, Callable[..., Any]]:
        """Return overrides for a pass that hooks these sites. Calls before a site at another token run in full."""
        used = ("first", 0) if self.is_first else ("last", -1)
        other_times = [
            point.time for point in points if point.site.position not in used or point.site.part == "pattern"
        ]
        chosen: list[ModuleCall] = []
        for call in self.module_calls:
            contains_site = any(call.start < point.time < call.end for point in points)
            is_inner = bool(chosen) and contains_call(chosen[-1], call)
            if call.start > max(other_times, default=0) and not (contains_site or is_inner):
                chosen.append(call)
        window = slice(0, 1) if self.is_first else slice(-1, None)
        return dict.fromkeys((call.module for call in chosen), partial(_at_one_token, window))


def _at_one_token(window: slice, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `forward` on one token, and broadcast the result to the unused tokens without copying it."""
    inputs = first_tensor((args, kwargs))
    assert inputs is not None

    def narrowed(tensor: Tensor) -> Tensor:
        return tensor[:, window].contiguous() if tensor.ndim == 3 and tensor.shape[:2] == inputs.shape[:2] else tensor

    def widened(tensor: Tensor) -> Tensor:
        return tensor.expand(-1, inputs.shape[1], -1) if tensor.ndim == 3 and tensor.shape[1] == 1 else tensor

    args, kwargs = map_tensors(narrowed, (args, kwargs))
    return map_tensors(widened, forward(*args, **kwargs))


def find_one_token_calls(trace: Trace) -> OneToken | None:
    """Use the output's gradient to find the calls, from the last block on, that are needed at only one token."""
    encoded = trace.encoded
    blocks = blocks_of(trace)
    if not blocks or not blocks[-1].output or len(blocks[-1].output.shape) != 3 or trace.result is None:
        return None
    last = blocks[-1]
    tokens = blocks[-1].output.shape[1]
    is_large = sum(weight.numel() for weight in last.module.parameters()) >= MIN_BLOCK_WEIGHTS
    has_other_reads = encoded.is_masked_lm or encoded.decoder or encoded.has_long_answers or encoded.interface.score
    min_tokens = MIN_TOKENS * (LANGUAGE_MODEL_FACTOR if encoded.continued else 1)
    is_worthwhile = is_large and tokens >= 2 and tokens * len(encoded) >= min_tokens
    if has_other_reads or encoded.scales_by_batch or not is_worthwhile:
        return None

    late = [call for call in trace.module_calls if call.start >= last.start]
    late = [call for call in late if trace.calls[id(call.module)] == 1 and has_token_axis(call.output, tokens)]
    is_first = not encoded.pads_left
    others = slice(1, None) if is_first else slice(0, -1)
    needed_in_full = [call for call, gradient in _gradients(trace, last, late) if gradient[:, others].any()]
    one_token_calls = []
    for call in late:
        if has_token_axis(call.input, tokens) and not any(contains_call(call, inner) for inner in needed_in_full):
            one_token_calls.append(call)
    includes_block = any(call is last for call in late) and not any(call is last for call in needed_in_full)
    one_token_calls = [call for call in one_token_calls if call is not last]
    return OneToken(one_token_calls, is_first, last if includes_block else None) if one_token_calls else None


def _gradients(trace: Trace, block: ModuleCall, module_calls: list[ModuleCall]) -> list[tuple[ModuleCall, Tensor]]:
    """Return the gradient of the model's scores with respect to each call's output."""
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks, torch.no_grad():

        def enable_gradients(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            torch.set_grad_enabled(True)  # Nothing before this block needs a gradient.
            return args[0].detach().requires_grad_().clone(), *args[1:]

        hooks.enter_context(block.module.register_forward_pre_hook(enable_gradients))
        for call in module_calls:
            hooks.enter_context(call.module.register_forward_hook(lambda part, _, out: outputs.update({part: out})))
        scores = trace.sample.scores(trace.sample.forward(trace.module), None)
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores)
    tensors: list[Any] = [first_tensor(outputs[call.module]) for call in module_calls]
    return list(zip(module_calls, torch.autograd.grad(scores, tensors, weights, materialize_grads=True), strict=True))


def first_readers(trace: Trace, point: HookPoint) -> list[ModuleCall]:
    """Return the linear layers whose input is a site's activation, raw or normalised. They act on each token alone.

    There are none if restricting them to the site's tokens would save nothing, or change a quantised layer's scale.
    """
    if point.site.position in (None, "all") or trace.encoded.scales_by_batch:
        return []
    if trace.joined or point.layout.joined or not (point.is_sequence and has_token_axis(point.info, point.positions)):
        return []
    identities = {point.info.identity}
    readers: list[ModuleCall] = []
    for call in trace.module_calls:
        reads_site = call.end > point.time and call.input is not None and call.input.identity in identities
        if not (reads_site and call.output and has_token_axis(call.output, point.positions)):
            continue
        is_linear = mixes_features(call.module) and not hasattr(call.module, "kernel_size")
        if is_norm(call.module):
            identities.add(call.output.identity)
        elif is_linear and trace.calls[id(call.module)] == 1 and not (readers and contains_call(readers[-1], call)):
            readers.append(call)
    return readers


def recompute_window(cached: Tensor, window: slice, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """Compute a layer only within `window`, and reuse its `cached` unedited output for each copy of the batch."""
    result = cached.repeat(len(states) // len(cached), 1, 1)
    result[:, window] = forward(states[:, window].contiguous())
    return result
