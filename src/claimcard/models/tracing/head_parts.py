"""Where a head's query, key and value are computed.

They are slices of some layer's output, but which layer and which slice differs: GPT-2 has all the queries and then all
the keys in one layer, GPT-NeoX interleaves them, and Llama has three layers with fewer keys than heads. So the slice is
found by following the gradient back from what the attention itself multiplies. That also puts it before any rotary
embedding, where a state means the same at every position.
"""

from collections import Counter
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor
from claimcard.core.site import HEAD_PARTS, Site
from claimcard.models.tracing.attending import Attention, attentions_of, holds, lone_call, mixes_features
from claimcard.models.tracing.heads import attention_named
from claimcard.models.tracing.products import Product, ProductWatcher, visible_attention
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall


class _Graph:
    """One pass with gradients through each attention.

    Attributes:
        operands: The queries, keys and values of each attention's first product, by the `id` of the attention's call.
        outputs: The calls within an attention that gave `[1, tokens, features]`, each with that tensor.
    """

    def __init__(self, trace: Trace) -> None:
        self._attentions = [attention.module_call for attention in attentions_of(trace)]
        inside = [each for each in trace.module_calls if any(holds(outer, each) for outer in self._attentions)]
        self._calls = {(each.module, each.call): each for each in inside}
        self._counts: Counter[nn.Module] = Counter()
        self._latest: list[Product] = []
        self._watcher = ProductWatcher(self._latest.append)
        self.operands: dict[int, tuple[Tensor, ...]] = {}
        self.outputs: list[tuple[ModuleCall, Tensor]] = []
        with ExitStack() as hooks:
            for module in {each.module for each in inside}:
                hooks.enter_context(module.register_forward_hook(self._leave))
            with visible_attention(trace.module), torch.enable_grad(), self._watcher:
                lone_call(trace).forward(trace.module)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        module_call = self._calls.get((module, self._counts[module]))
        self._counts[module] += 1
        output = first_tensor(result)
        if any(module_call is attention for attention in self._attentions):
            if self._latest and self._latest[0] in self._watcher.operands:
                self.operands[id(module_call)] = self._watcher.operands[self._latest[0]]
            self._latest.clear()
        elif module_call and output is not None and output.ndim == 3 and output.is_floating_point():
            if mixes_features(module) and not output.requires_grad:  # The weights may be frozen.
                output.requires_grad_()
            if output.requires_grad:
                self.outputs.append((module_call, output))


_graphs: WeakKeyDictionary[Trace, _Graph] = WeakKeyDictionary()


def operand_of(trace: Trace, module_call: ModuleCall, site: Site, part: str) -> tuple[Attention, Tensor]:
    """A site's attention, and the query, key or value with which its head attends for one input."""
    attention = attention_named(trace, module_call)
    if attention is None:
        raise InputError(
            f"{site.path!r} is no attention module, so it has no {site.part}. Name the module that holds the heads."
        )
    if trace not in _graphs:
        _graphs[trace] = _Graph(trace)
    operands = _graphs[trace].operands.get(id(attention.module_call))
    if operands is None or len(attention.products) > 1:
        raise InputError(f"{site.path!r} does not show its heads' {site.part} in one piece. Use the head's output.")
    (product,) = attention.products.values()
    head = site.head or 0
    if head >= product.matrices:
        raise InputError(f"{site.path!r} has {product.matrices} heads. Choose one from 0 to {product.matrices - 1}.")
    operand = operands[HEAD_PARTS.index(part)]
    with torch.enable_grad():
        by_head = operand.flatten(0, -3)  # Grouped keys and values may not have been repeated for each head.
        return attention, by_head[head * len(by_head) // product.matrices]


def source_of_part(trace: Trace, module_call: ModuleCall, site: Site) -> tuple[ModuleCall, slice]:
    """The last call whose output has this head's query, key or value as one slice of its features."""
    attention, operand = operand_of(trace, module_call, site, str(site.part))
    (product,) = attention.products.values()
    size = product.value_size if site.part == "value" else product.key_size
    inside = [(each, output) for each, output in _graphs[trace].outputs if holds(attention.module_call, each)]
    if operand.requires_grad and inside:
        weights = torch.randn(operand.shape, generator=torch.Generator().manual_seed(0)).to(operand)
        outputs = [output for _, output in inside]
        gradients = torch.autograd.grad(operand, outputs, weights, retain_graph=True, allow_unused=True)
        for (source, _), gradient in reversed(list(zip(inside, gradients, strict=True))):
            used = [] if gradient is None else gradient.flatten(0, 1).any(0).nonzero()[:, 0].tolist()
            if len(used) == size and used[-1] - used[0] + 1 == size:
                return source, slice(used[0], used[-1] + 1)
    raise InputError(
        f"In {site.path!r} a head's {site.part} is no slice of one layer's output: it is put together from several, "
        "or comes from another layer. Name one of the projections as the site."
    )
