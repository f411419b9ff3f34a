"""Resolving a site to a hook point in a particular model.

A `Site` is only a name. Before any hook is set, it is matched to one call in the trace and to the axes of that call's
tensor, or rejected with the reason.
"""

import math
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError, listing, suggestion
from claimcard.core.site import HEAD_PARTS, Site
from claimcard.network.inputs.positions import virtual_positions
from claimcard.network.tensors import Layout, first_tensor
from claimcard.network.tracing.attention import (
    Attention,
    Product,
    ProductWatcher,
    attentions_of,
    contains_call,
    mixes_features,
    single_input_call,
    unfused_attention,
)
from claimcard.network.tracing.heads import find_attention, head_size, hook_call, locate_head_outputs
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace


class _AttentionGraph:
    """The autograd graph of one pass through every attention module.

    Attributes:
        operands: The queries, keys and values of each attention's first product, keyed by the `id` of its call.
        outputs: The calls within an attention that returned `[1, tokens, features]`, each with that tensor.
    """

    def __init__(self, trace: Trace) -> None:
        self._attentions = [attention.module_call for attention in attentions_of(trace)]
        inside = [call for call in trace.module_calls if any(contains_call(outer, call) for outer in self._attentions)]
        self._calls = {(call.module, call.call): call for call in inside}
        self._counts: Counter[nn.Module] = Counter()
        self._latest: list[Product] = []
        self._watcher = ProductWatcher(self._latest.append)
        self.operands: dict[int, tuple[Tensor, ...]] = {}
        self.outputs: list[tuple[ModuleCall, Tensor]] = []
        with ExitStack() as hooks:
            for module in {call.module for call in inside}:
                hooks.enter_context(module.register_forward_hook(self._leave))
            with unfused_attention(trace.module), torch.enable_grad(), self._watcher:
                single_input_call(trace).forward(trace.module)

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


_flattened: WeakKeyDictionary[Trace, dict[tuple[str, str], bool]] = WeakKeyDictionary()
_graphs: WeakKeyDictionary[Trace, _AttentionGraph] = WeakKeyDictionary()


def operand_of(trace: Trace, module_call: ModuleCall, site: Site, part: str) -> tuple[Attention, Tensor]:
    """Return a site's attention, and its head's query, key or value tensor for one input."""
    attention = find_attention(trace, module_call)
    if attention is None:
        raise InputError(
            f"{site.path!r} is not an attention module, so it has no {site.part}. Name the module that contains the "
            "heads."
        )
    if trace not in _graphs:
        _graphs[trace] = _AttentionGraph(trace)
    operands = _graphs[trace].operands.get(id(attention.module_call))
    if operands is None or len(attention.products) > 1:
        raise InputError(f"{site.path!r} does not expose its heads' {site.part} as one tensor. Use the head's output.")
    (product,) = attention.products.values()
    head = site.head or 0
    if head >= product.matrices:
        raise InputError(f"{site.path!r} has {product.matrices} heads. Choose one from 0 to {product.matrices - 1}.")
    operand = operands[HEAD_PARTS.index(part)]
    with torch.enable_grad():
        by_head = operand.flatten(0, -3)  # Grouped keys and values may not have been repeated for each head.
        return attention, by_head[head * len(by_head) // product.matrices]


def source_of_part(trace: Trace, module_call: ModuleCall, site: Site) -> tuple[ModuleCall, slice]:
    """Return the last call whose output has this head's query, key or value as a slice of features, and that slice.

    The layer and slice depend on the architecture: GPT-2 has all the queries and then all the keys in one layer,
    GPT-NeoX interleaves them, and Llama has three layers with fewer keys than heads. So the slice is found by
    backpropagating from the attention's operand. This also places it before any rotary embedding, where an activation
    has the same meaning at every position.
    """
    attention, operand = operand_of(trace, module_call, site, str(site.part))
    (product,) = attention.products.values()
    size = product.value_size if site.part == "value" else product.key_size
    inside = [(call, output) for call, output in _graphs[trace].outputs if contains_call(attention.module_call, call)]
    if site.part != "query" and attention.module_call.has_side_effects:
        raise InputError(
            f"Later layers reuse the keys and values of {site.path!r}, so an edit would not be confined to this head. "
            "Name the projection as the site, to edit every layer that shares it."
        )
    if operand.requires_grad and inside:
        used_by_part = {
            part: _features_used(operand_of(trace, module_call, site, part)[1], [output for _, output in inside])
            for part in HEAD_PARTS[:3]
        }
        for index, (source, _) in reversed(list(enumerate(inside))):
            used = used_by_part[str(site.part)][index]
            is_shared = any(used & others[index] for part, others in used_by_part.items() if part != site.part)
            if len(used) == size and max(used) - min(used) + 1 == size and not is_shared:
                return source, slice(min(used), max(used) + 1)
    raise InputError(
        f"In {site.path!r}, a head's {site.part} is not a slice of one layer's output: it is assembled from several, "
        "comes from another layer, or also serves as another part. Name one of the projections as the site."
    )


def _features_used(operand: Tensor, outputs: list[Tensor]) -> list[set[int]]:
    """Return the features of each `[1, tokens, features]` output that the operand depends on."""
    if not operand.requires_grad:
        return [set() for _ in outputs]
    weights = torch.randn(operand.shape, generator=torch.Generator().manual_seed(0)).to(operand)
    gradients = torch.autograd.grad(operand, outputs, weights, retain_graph=True, materialize_grads=True)
    return [set(gradient.flatten(0, 1).any(0).nonzero()[:, 0].tolist()) for gradient in gradients]


@dataclass(frozen=True, eq=False)
class HookPoint:
    """A resolved site: the call to hook, the layout of its activation, and its size on the traced rows.

    `positions` excludes an adapter's virtual tokens. An attention pattern has `keys` features, one per key position,
    and its softmax has `sinks` further columns.
    """

    site: Site
    module_call: ModuleCall
    io: str
    layout: Layout
    width: int
    positions: int
    time: int
    keys: int = 0
    sinks: int = 0

    @property
    def info(self) -> TensorInfo:
        """The whole activation, as it was traced."""
        info: TensorInfo = getattr(self.module_call, self.io)
        return info

    @property
    def shape(self) -> str:
        """The activation's shape on the traced rows, with n for the batch size."""
        sizes = list(map(str, self.info.shape))
        sizes[self.layout.batch_axis] = "n"
        return f"[{', '.join(sizes)}]"

    @property
    def is_sequence(self) -> bool:
        """Whether the activation holds a vector for each token or patch."""
        return len(self.info.shape) == 3 and not self.layout.is_map


def find_hook_point(trace: Trace, site: Site) -> HookPoint:
    """Resolve a site, or raise an error that explains why it cannot be hooked."""
    module_call = _find_module_call(trace, site)
    io = str(site.io)
    part = None
    if site.part == "pattern":
        return _pattern_point(trace, module_call, site)
    if site.part:
        module_call, part = source_of_part(trace, module_call, site)
    elif site.head is not None and io == "output":
        module_call, io = locate_head_outputs(trace, module_call)
    info: TensorInfo | None = getattr(module_call, io)
    if info is None:
        raise InputError(f"The {io} of {site.path!r} is not a floating-point tensor. Choose another site.")
    if info.batch_axis is None and _has_flattened_tokens(trace, module_call, io):
        info = replace(info, shape=(trace.sample.size, trace.tokens or 0, info.shape[1]), batch_axis=0, joined=True)
        module_call = replace(module_call, **{io: info})  # type: ignore[arg-type]
    if info.batch_axis is None:
        raise InputError(
            f"The {io} of {site.path!r} has the shape {list(info.shape)} for two inputs, and no axis with one entry "
            "for each: it is shared, or split into windows or tokens. Choose the enclosing block."
        )

    # All axes except the batch and feature axes are positions.
    axis = _feature_axis(site, info, info.batch_axis)
    width = 1 if axis is None else info.shape[axis]
    elements_per_row = math.prod(info.shape) // info.shape[info.batch_axis]
    positions = elements_per_row // max(width, 1)
    positions -= virtual_positions(site, trace.encoded, positions, trace.tokens)

    # A head selects a slice of the features, and a neuron selects one feature within that slice.
    features = slice(None)
    if part:
        width = part.stop - part.start
        features = part
    elif site.head is not None:
        width = head_size(trace, module_call, site, width)
        features = slice(site.head * width, (site.head + 1) * width)
    if site.neuron is not None:
        if site.neuron >= width:
            raise InputError(f"{site.path!r} has {width} features there. Choose a neuron from 0 to {width - 1}.")
        first = (features.start or 0) + site.neuron
        features = slice(first, first + 1)
        width = 1

    is_feature_map = len(info.shape) > 3 or (len(info.shape) == 3 and axis == 1)
    layout = Layout(info.batch_axis, axis, features, is_feature_map, info.joined)
    return HookPoint(site, module_call, io, layout, width, positions, info.time)


def _has_flattened_tokens(trace: Trace, module_call: ModuleCall, io: str) -> bool:
    """Whether the activation is `[rows × tokens, d]` with one row after another, as in OPT's MLP."""
    info, parent = getattr(module_call, io), module_call.parent
    if not (trace.tokens and parent and info.shape[:-1] == (trace.sample.size * trace.tokens,)):
        return False
    # The elements of a list may be experts, which receive different tokens in every pass.
    if module_call.module not in parent.module.children() or trace.calls[id(module_call.module)] > 1:
        return False
    known = _flattened.setdefault(trace, {})
    key = re.sub(r"\d+", "", module_call.path), io
    if key not in known:
        seen: list[Any] = []
        for call in (single_input_call(trace), trace.sample):
            with torch.no_grad(), hook_call(module_call.module, io, 0, lambda value: seen.append(first_tensor(value))):
                call.forward(trace.module)
        alone, first_row = seen[0].float(), seen[1][: trace.tokens].float()
        known[key] = alone.shape == first_row.shape and bool((alone - first_row).norm() <= 0.05 * alone.norm())
    return known[key]


def _pattern_point(trace: Trace, module_call: ModuleCall, site: Site) -> HookPoint:
    """Resolve an attention pattern as `[n, queries, keys]`, with the queries as its positions."""
    attention, queries = operand_of(trace, module_call, site, "query")
    _, values = operand_of(trace, module_call, site, "value")
    encoded = trace.encoded
    keys = len(values)
    (product,) = attention.products.values()
    if product.sinks is None:
        raise InputError(f"The softmax in {site.path!r} has columns that are not keys. Use the head's query or key.")
    if encoded.tokens and keys == (trace.tokens or 0) + encoded.virtual:
        keys = encoded.longest + encoded.virtual
    features = slice(None)
    if site.neuron is not None:
        if site.neuron >= keys:
            raise InputError(f"{site.path!r} attends to {keys} positions. Choose one from 0 to {keys - 1}.")
        features = slice(site.neuron, site.neuron + 1)

    attention_call = attention.module_call
    info = TensorInfo(
        (trace.sample.size, len(queries), keys), -attention_call.start, attention_call.start, None, batch_axis=0
    )
    positions = len(queries) - virtual_positions(site, encoded, len(queries), trace.tokens)
    width = keys if site.neuron is None else 1
    layout = Layout(0, 2, features, is_map=False)
    module_call = replace(attention_call, output=info)
    return HookPoint(site, module_call, "output", layout, width, positions, attention_call.start, keys, product.sinks)


def _find_module_call(trace: Trace, site: Site) -> ModuleCall:
    modules = dict(trace.module.named_modules(remove_duplicate=False))
    if site.path.startswith("_orig_mod."):  # The name that a module has under torch.compile.
        modules |= {f"_orig_mod.{path}": part for path, part in modules.items()}
    modules |= getattr(trace.module, "hook_dict", {})  # TransformerLens has other names for its hook points.
    if site.path not in modules:
        raise InputError(
            f"The model has no module {site.path!r}. {suggestion(site.path, filter(None, modules))} "
            "`claimcard sites MODEL` lists the usual sites."
        )
    module = modules[site.path]
    module_calls = trace.calls_of(module)
    if not module_calls:
        children = set(module.children())
        inside = [call.path for call in trace.module_calls if call.module in children]
        remedy = (
            f"Choose one of its submodules: {listing(inside)}." if inside else "Choose a module that the model calls."
        )
        raise InputError(f"The module {site.path!r} never runs on these inputs. {remedy}")
    if (site.call is None and len(module_calls) > 1) or (site.call or 0) >= len(module_calls):
        raise InputError(
            f"The module {site.path!r} runs {len(module_calls)} time(s) in one pass. "
            f"Specify which call, from '{site.path}#0' to '{site.path}#{len(module_calls) - 1}'."
        )
    return module_calls[site.call or 0]


def _feature_axis(site: Site, info: TensorInfo, batch_axis: int) -> int | None:
    """Return the feature axis, or None if the tensor has one scalar per example."""
    rank = len(info.shape)
    others = [axis for axis in range(rank) if axis != batch_axis]
    if site.axis is not None:
        if not -rank <= site.axis < rank or site.axis % rank == batch_axis:
            raise InputError(f"{str(site)!r} has the shape {list(info.shape)}. Its feature axis is one of {others}.")
        return site.axis % rank
    if not others:
        return None

    # Features come first, as channels do, or last. The nearest layer that declares its width decides.
    first = others[0]
    last = others[-1]
    if info.hint:
        declared_axis, declared_width = info.hint
        likelier_first = (first, last) if declared_axis == 1 else (last, first)
        for axis in likelier_first:
            if info.shape[axis] == declared_width:
                return axis
    return last if rank == 3 else first  # [n, tokens, d], or else [n, channels, ...]


def concatenated_heads(trace: Trace, attention: Site) -> tuple[Site, int]:
    """Return the site with an attention module's concatenated heads, and the width of one head."""
    point = find_hook_point(trace, replace(attention, head=0, neuron=None, part=None))
    return replace(trace.site_at(point.module_call, point.io), position=attention.position), point.width
