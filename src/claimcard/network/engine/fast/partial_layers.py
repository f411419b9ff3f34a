"""Computing a layer for some tokens only.

A head that reads one token needs nothing of the others after the last attention has taken their keys and values. And
after an edit of one token, the next layer's queries, keys and values are as they were at all the others.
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
from claimcard.network.tracing.attention import holds, is_norm, mixes_features
from claimcard.network.tracing.blocks import blocks_of
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace

LEAST_BLOCK_WEIGHTS = 2**16  # Below these, finding what to spare costs more than it saves.
LEAST_TOKENS = 128
WITH_A_VOCABULARY = 32  # Times as many, since the search then goes through a whole unembedding, and back.


def _has_tokens(info: TensorInfo | None, tokens: int) -> bool:
    return bool(info and info.batch_axis == 0 and len(info.shape) == 3 and info.shape[1] == tokens)


@dataclass(frozen=True, eq=False)
class OneToken:
    """The calls whose results are read at one token alone, which is the first or the last.

    `block` is the last block, if its own output is among them.
    """

    module_calls: list[ModuleCall]
    is_first: bool
    block: ModuleCall | None

    def is_all_that_is_read(self, point: HookPoint) -> bool:
        """Whether the model's result follows from this site's state alone."""
        is_whole = point.io == "output" and point.layout.features == slice(None)
        return point.module_call is self.block and is_whole and self.is_first and point.site.position == "first"

    def forwards(self, points: Sequence[HookPoint]) -> dict[nn.Module, Callable[..., Any]]:
        """Overrides for a pass that visits these sites. What leads to another token's state is computed in full."""
        read = ("first", 0) if self.is_first else ("last", -1)
        elsewhere = [point.time for point in points if point.site.position not in read or point.site.part == "pattern"]
        chosen: list[ModuleCall] = []
        for each in self.module_calls:
            hides_a_site = any(each.start < point.time < each.end for point in points)
            is_inner = bool(chosen) and holds(chosen[-1], each)
            if each.start > max(elsewhere, default=0) and not (hides_a_site or is_inner):
                chosen.append(each)
        window = slice(0, 1) if self.is_first else slice(-1, None)
        return dict.fromkeys((each.module for each in chosen), partial(_at_one_token, window))


def _at_one_token(window: slice, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The other tokens get this one's result, which takes no memory, and which nothing reads."""
    given = first_tensor((args, kwargs))
    assert given is not None

    def narrowed(tensor: Tensor) -> Tensor:
        return tensor[:, window].contiguous() if tensor.ndim == 3 and tensor.shape[:2] == given.shape[:2] else tensor

    def widened(tensor: Tensor) -> Tensor:
        return tensor.expand(-1, given.shape[1], -1) if tensor.ndim == 3 and tensor.shape[1] == 1 else tensor

    args, kwargs = map_tensors(narrowed, (args, kwargs))
    return map_tensors(widened, forward(*args, **kwargs))


def read_at_one_token(trace: Trace) -> OneToken | None:
    """Those calls of the last block and after it, as the output's gradient shows them."""
    encoded = trace.encoded
    blocks = blocks_of(trace)
    if not blocks or not blocks[-1].output or len(blocks[-1].output.shape) != 3 or trace.result is None:
        return None
    last = blocks[-1]
    tokens = blocks[-1].output.shape[1]
    is_large = sum(weight.numel() for weight in last.module.parameters()) >= LEAST_BLOCK_WEIGHTS
    has_other_reads = encoded.is_masked_lm or encoded.decoder or encoded.has_long_answers or encoded.interface.score
    least_tokens = LEAST_TOKENS * (WITH_A_VOCABULARY if encoded.continued else 1)
    is_worth_it = is_large and tokens >= 2 and tokens * encoded.total_rows >= least_tokens
    if has_other_reads or encoded.scales_by_batch or not is_worth_it:
        return None

    late = [each for each in trace.module_calls if each.start >= last.start]
    late = [each for each in late if trace.calls[id(each.module)] == 1 and _has_tokens(each.output, tokens)]
    is_first = not encoded.pads_in_front
    others = slice(1, None) if is_first else slice(0, -1)
    needed_in_full = [each for each, gradient in _gradients(trace, last, late) if gradient[:, others].any()]
    found = []
    for each in late:
        if _has_tokens(each.input, tokens) and not any(holds(each, inner) for inner in needed_in_full):
            found.append(each)
    is_read_at_one = any(each is last for each in late) and not any(each is last for each in needed_in_full)
    found = [each for each in found if each is not last]
    return OneToken(found, is_first, last if is_read_at_one else None) if found else None


def _gradients(trace: Trace, block: ModuleCall, module_calls: list[ModuleCall]) -> list[tuple[ModuleCall, Tensor]]:
    """Of the model's result, to each call's output."""
    outputs: dict[nn.Module, Any] = {}
    with ExitStack() as hooks, torch.no_grad():

        def start_following(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            torch.set_grad_enabled(True)  # Nothing before this block needs a gradient.
            return args[0].detach().requires_grad_().clone(), *args[1:]

        hooks.enter_context(block.module.register_forward_pre_hook(start_following))
        for each in module_calls:
            hooks.enter_context(each.module.register_forward_hook(lambda part, _, out: outputs.update({part: out})))
        scores = trace.sample.scores(trace.sample.forward(trace.module), None)
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores)
    tensors: list[Any] = [first_tensor(outputs[each.module]) for each in module_calls]
    return list(zip(module_calls, torch.autograd.grad(scores, tensors, weights, materialize_grads=True), strict=True))


def first_readers(trace: Trace, point: HookPoint) -> list[ModuleCall]:
    """The linear layers that take a site's state, as it is or normalised. Each treats every token apart."""
    if trace.joined or not (point.is_sequence and _has_tokens(point.info, point.positions)):
        return []
    carrying = {point.info.identity}
    readers: list[ModuleCall] = []
    for each in trace.module_calls:
        takes_it = each.end > point.time and each.input is not None and each.input.identity in carrying
        if not (takes_it and each.output and _has_tokens(each.output, point.positions)):
            continue
        is_linear = mixes_features(each.module) and not hasattr(each.module, "kernel_size")
        if is_norm(each.module):
            carrying.add(each.output.identity)
        elif is_linear and trace.calls[id(each.module)] == 1 and not (readers and holds(readers[-1], each)):
            readers.append(each)
    return readers


def with_other_tokens_kept(kept: Tensor, window: slice, forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    """A layer's result on copies of a batch, whose unedited result is `kept`, and which differ only within `window`."""
    result = kept.repeat(len(states) // len(kept), 1, 1)
    result[:, window] = forward(states[:, window].contiguous())
    return result
