"""Finding where an attention module's heads are concatenated, and the width of each head.

Both are inferred from the model's tensor operations (`attention.py`), and confirmed by setting some values to NaN and
observing where the NaN propagates. NaN marks exactly what depends on those values, for any weights and without
gradients. Only the attention module is rerun, on a copy of its arguments for one input.
"""

import copy
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import astuple
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.network.forward import StopPass, map_tensors, wrap_model_errors
from claimcard.network.tensors import first_tensor, with_first_tensor
from claimcard.network.tracing.attention import (
    Attention,
    ProductWatcher,
    attentions_of,
    bypass_norm,
    contains_call,
    is_norm,
    mixes_features,
    single_input_call,
    unfused_attention,
)
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace

Place = tuple[ModuleCall, str]  # A call, and its `input` or `output`.

# A cache of confirmed head sizes, shared by all the heads of identically built layers.
_head_size_cache: WeakKeyDictionary[Trace, dict[Hashable, int]] = WeakKeyDictionary()


class NanProbe:
    """NaN-propagation experiments on one attention layer."""

    def __init__(self, trace: Trace, attention: Attention) -> None:
        self._trace = trace
        self._attention = attention
        self._arguments = self._record_arguments()

    def output_size(self, place: Place, width: int) -> int | None:
        """Return the head size if the features at `place` are the heads' concatenated outputs, and otherwise None."""
        sizes = {product.value_size for product in self._attention.products.values()}
        size = sizes.pop()
        if sizes or not size or width % size:
            return None
        claimed: Tensor | None = None
        for number, product in self._attention.products.items():
            for matrix in range(product.matrices):
                is_nan = self._nan_at(place, width, ProductWatcher(nan_matrix=(number, matrix)))  # [positions, width]
                if is_nan is None or not _is_one_slice(is_nan.any(0), size):
                    return None
                # Differential attention, for example, writes two heads to the same features.
                if claimed is not None and (claimed & is_nan).any():
                    return None
                claimed = is_nan if claimed is None else claimed | is_nan
        return size if claimed is not None and claimed.any(0).all() else None

    def input_size(self, place: Place, width: int, outputs: Place, heads: int) -> int | None:
        """Return the head size if each slice at `place` feeds its own heads, in order, and otherwise None.

        That is true of queries, keys and values, but not of a fused projection that computes several of them. `outputs`
        is where the outputs of all `heads` heads are concatenated.
        """
        product = next(iter(self._attention.products.values()))
        for size in sorted({product.key_size, product.value_size}):
            slices = width // size
            if slices == 0 or width % size or heads % slices:
                continue
            group = heads // slices  # In grouped-query attention, several heads share a key and a value.
            if all(self._feeds(place, width, size, index, group, outputs, heads) for index in range(slices)):
                return size
        return None

    def _feeds(self, place: Place, width: int, size: int, index: int, group: int, outputs: Place, heads: int) -> bool:
        """Whether both a whole slice and its first feature reach exactly that slice's group of heads."""
        expected = list(range(index * group, (index + 1) * group))
        output_width = heads * next(iter(self._attention.products.values())).value_size
        for length in (size, 1):

            def inject(value: Any, length: int = length) -> Any:
                tensor = first_tensor(value)
                assert tensor is not None
                tensor = tensor.clone()
                tensor.narrow(_feature_axis(tensor, width) or -1, index * size, length).fill_(torch.nan)
                return with_first_tensor(value, tensor)

            is_nan = self._nan_at(outputs, output_width, self._hook_place(place, inject))
            if is_nan is None:
                return False
            reached = is_nan.any(0).reshape(heads, -1).any(1)  # [heads]
            if reached.nonzero()[:, 0].tolist() != expected:
                return False
        return True

    def _nan_at(self, place: Place, width: int, injection: AbstractContextManager[Any]) -> Tensor | None:
        """Run the attention module under `injection`, and return the NaN mask at `place`, `[positions, width]`."""
        captured: list[Tensor | None] = []

        def stop(value: Any) -> None:
            captured.append(first_tensor(value))
            raise StopPass

        module = self._attention.module_call.module
        args, kwargs = copy.deepcopy(self._arguments)
        with (
            unfused_attention(self._trace.module),
            suppress(StopPass),
            wrap_model_errors(),
            _confine_nan(module, place[0].module),
            injection,
            self._hook_place(place, stop),
        ):
            module(*args, **kwargs)
        if not captured or captured[0] is None or (axis := _feature_axis(captured[0], width)) is None:
            return None
        return captured[0].isnan().movedim(axis, -1).reshape(-1, width)

    def _hook_place(self, place: Place, function: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Hook one call, counting calls from the start of the attention module."""
        module_call, io = place
        calls_before = 0
        for earlier in self._trace.calls_of(module_call.module)[: module_call.call]:
            calls_before += contains_call(self._attention.module_call, earlier)
        return hook_call(module_call.module, io, calls_before, function)

    def _record_arguments(self) -> Any:
        recorded = []

        def stop(arguments: Any) -> None:
            recorded.append(arguments)
            raise StopPass

        module_call = self._attention.module_call
        model = self._trace.module
        call = single_input_call(self._trace)
        with (
            unfused_attention(model),
            suppress(StopPass),
            hook_call(module_call.module, "input", module_call.call, stop),
        ):
            call.forward(model)
        return recorded[0]


@contextmanager
def hook_call(module: nn.Module, io: str, number: int, function: Callable[[Any], Any]) -> Iterator[None]:
    """Hook one call's `(args, kwargs)`, before other hooks, or its result. `function` may return a replacement."""
    calls = 0

    def visit(value: Any) -> Any:
        nonlocal calls
        calls += 1
        return function(value) if calls == number + 1 else None

    if io == "input":
        hook = module.register_forward_pre_hook(
            lambda _, args, kwargs: visit((args, kwargs)), with_kwargs=True, prepend=True
        )
    else:
        hook = module.register_forward_hook(lambda _, args, result: visit(result))
    with hook:
        yield


@contextmanager
def _confine_nan(attention: nn.Module, target: nn.Module) -> Iterator[None]:
    """Keep NaN out of every linear layer except the target and its wrappers.

    Normalisation layers are bypassed, since a norm over all the heads only scales them.
    """

    def clean(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_tensors(lambda tensor: tensor.nan_to_num() if tensor.is_floating_point() else tensor, args)

    with ExitStack() as hooks:
        for module in attention.modules():
            if mixes_features(module) and target not in module.modules():
                hooks.enter_context(module.register_forward_pre_hook(clean))
            elif is_norm(module):
                hooks.enter_context(module.register_forward_hook(bypass_norm))
        yield


def _feature_axis(tensor: Tensor, width: int) -> int | None:
    """Return the axis of size `width`: the last, or the second for a convolution's channels."""
    return next((axis for axis in (-1, 1) if tensor.ndim >= 2 and tensor.shape[axis] == width), None)


def _is_one_slice(features: Tensor, size: int) -> bool:
    """Whether the marked features are exactly one of the slices of this size."""
    by_slice = features.reshape(-1, size)
    return int(by_slice.all(1).sum()) == 1 and int(features.sum()) == size


def attention_sites(trace: Trace) -> list[Site]:
    """Return the sites of the attention modules, in execution order."""
    sites = []
    for attention in attentions_of(trace):
        # An attention that contains others has no call of its own, so it is identified by its projection.
        names = _identifying_calls(trace, attention) or [attention.projection or attention.module_call]
        sites.append(trace.site_at(names[-1]))
    if not sites:
        raise InputError(
            "This model computes no softmax attention, so it has no distinguishable heads. Use its sites or its "
            "neurons."
        )
    return sites


def locate_head_outputs(trace: Trace, module_call: ModuleCall) -> tuple[ModuleCall, str]:
    """Return the call and side at which to read heads. They are separate only until the output projection."""
    attention = find_attention(trace, module_call)
    return _outputs_place(attention) if attention else (module_call, "output")


def find_attention(trace: Trace, module_call: ModuleCall) -> Attention | None:
    """Return the attention that this call is, wraps, or is the output projection of."""
    for attention in attentions_of(trace):
        if module_call is attention.projection or any(
            module_call is named for named in _identifying_calls(trace, attention)
        ):
            return attention
    return None


def head_size(trace: Trace, module_call: ModuleCall, site: Site, width: int) -> int:
    """Return the width of one head among a site's `width` features. `module_call` comes from `locate_head_outputs`."""
    is_projection = any(module_call is attention.projection for attention in attentions_of(trace))
    io = "input" if is_projection else site.io
    cache = _head_size_cache.setdefault(trace, {})
    key = (_architecture_key(trace, module_call), io, width)
    if key not in cache:
        cache[key] = _confirmed_size(trace, (module_call, io), site, width)
    size = cache[key]
    if (site.head or 0) >= width // size:
        raise InputError(f"{site.path!r} has {width // size} heads. Choose one from 0 to {width // size - 1}.")
    return size


def _architecture_key(trace: Trace, module_call: ModuleCall) -> Hashable:
    """Return a key shared by the output projections of attentions with the same class, name and head sizes."""
    for attention in attentions_of(trace):
        if module_call is attention.projection:
            products = [astuple(product) for product in attention.products.values()]
            return type(attention.module_call.module), re.sub(r"\d+", "", module_call.path), *products
    return id(module_call)


def _confirmed_size(trace: Trace, place: Place, site: Site, width: int) -> int:
    module_call, io = place
    attentions = attentions_of(trace)
    carried = [attention for attention in attentions if _carries(attention, place)]
    enclosing = carried or [attention for attention in attentions if contains_call(attention.module_call, module_call)]
    # A place that carries the heads' outputs is probed from the products. Any other is probed as their input.
    for attention in enclosing:
        probe = NanProbe(trace, attention)
        size = probe.output_size(place, width) if carried else _input_size(probe, attention, place, width)
        if size:
            return size

    # There are no heads here, so choose the most helpful error.
    nearby = enclosing or [attention for attention in attentions if contains_call(module_call, attention.module_call)]
    reachable = [attention for attention in nearby if _count_output_heads(NanProbe(trace, attention), attention)]
    if reachable:
        places = [trace.site_at(*_outputs_place(attention)) for attention in reachable]
        raise InputError(
            f"The {io} of {site.path!r} is not one slice for each head: it may be fused, as when one layer computes "
            "queries, keys and values, or be shared by the heads, or mix them. Select a head where the heads' outputs "
            f"are separate, at {listing(map(str, places))}."
        )
    if nearby:
        raise InputError(
            f"{site.path!r} has no heads that a hook can reach: the heads' outputs are not concatenated into an output "
            "projection that is a separate module. Use the whole site, without /head."
        )
    raise InputError(
        f"{site.path!r} is not part of a softmax attention, so it has no distinguishable heads. Name an attention "
        "module, or one of its projections."
    )


def _input_size(probe: NanProbe, attention: Attention, place: Place, width: int) -> int | None:
    """Return the head size in queries, keys, values or a gate."""
    info = _info(place)
    outputs = _info(_outputs_place(attention))
    if info is None or outputs is None or info.time >= outputs.time:
        return None
    # In [examples, heads, tokens, size], the heads have their own axis and are not slices of the features.
    if len(info.shape) > max(len(outputs.shape), 3):
        return None
    heads = _count_output_heads(probe, attention)
    if not heads:
        return None
    return probe.input_size(place, width, _outputs_place(attention), heads)


def _count_output_heads(probe: NanProbe, attention: Attention) -> int:
    """Return the number of heads concatenated before the projection, or 0 if they are not concatenated."""
    place = _outputs_place(attention)
    info = _info(place)
    if info is None or not _carries(attention, place):
        return 0
    width = info.shape[-1]
    size = probe.output_size(place, width)
    return width // size if size else 0


def _identifying_calls(trace: Trace, attention: Attention) -> list[ModuleCall]:
    """Return the calls that identify only this attention: its own, and then wrappers such as T5's, outermost last."""
    attention_call = attention.module_call
    if any(
        contains_call(attention_call, other.module_call) for other in attentions_of(trace) if other is not attention
    ):
        return []
    calls = [attention_call]
    while (outer := calls[-1].parent) and outer.parent and _only_wraps(outer.module, attention_call.module):
        calls.append(outer)
    return calls


def _only_wraps(outer: nn.Module, attention: nn.Module) -> bool:
    """Whether `outer` is named like an attention and adds no layer to it. A block with an MLP is not a wrapper."""
    name = type(outer).__name__.lower()
    added = set(outer.modules()) - set(attention.modules())
    return ("attention" in name or "attn" in name) and not any(map(mixes_features, added))


def _outputs_place(attention: Attention) -> Place:
    """Return the place where the heads' outputs should be concatenated."""
    return (attention.projection, "input") if attention.projection else (attention.module_call, "output")


def _carries(attention: Attention, place: Place) -> bool:
    return any(module_call is place[0] and io == place[1] for module_call, io in attention.carriers)


def _info(place: Place) -> TensorInfo | None:
    module_call, io = place
    return module_call.input if io == "input" else module_call.output
