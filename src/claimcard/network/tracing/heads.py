"""Where an attention module's heads lie side by side, and how wide each is.

Both come from watching the model compute (`attending.py`), and are confirmed by experiment (`nan_probes.py`).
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
from claimcard.network.forward import blamed_on_the_model, map_tensors
from claimcard.network.tensors import first_tensor, with_first_tensor
from claimcard.network.tracing.attention import (
    Attention,
    ProductWatcher,
    attentions_of,
    holds,
    is_norm,
    lone_call,
    mixes_features,
    visible_attention,
)
from claimcard.network.tracing.trace import ModuleCall, TensorInfo, Trace

# MERGED: Confirming which features belong to which head, by making some numbers NaN and seeing where the NaN arrives.
# MERGED: NaN marks exactly what depends on those numbers, whatever the weights are, and needs no gradients. Only the attention
# MERGED: module is run again, on a copy of the arguments that it had for one input.


Place = tuple[ModuleCall, str]  # A call, and its `input` or `output`.


class _Arrived(BaseException):
    """Ends a pass whose remainder nobody needs. A model's own `except Exception` lets it through."""


class NanProbe:
    """Experiments on one attention layer."""

    def __init__(self, trace: Trace, attention: Attention) -> None:
        self._trace = trace
        self._attention = attention
        self._arguments = self._record_arguments()

    def output_size(self, place: Place, width: int) -> int | None:
        """The size of a head, if the features at this place are the heads' outputs side by side. Otherwise None."""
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
                # Differential attention, for one, puts two heads into the same features.
                if claimed is not None and (claimed & is_nan).any():
                    return None
                claimed = is_nan if claimed is None else claimed | is_nan
        return size if claimed is not None and claimed.any(0).all() else None

    def input_size(self, place: Place, width: int, outputs: Place, heads: int) -> int | None:
        """The size of a head, if each slice at this place feeds heads of its own, in order. Otherwise None.

        That holds for queries, keys and values, and not for a projection that computes several of them together.
        `outputs` is where the outputs of all `heads` heads lie side by side.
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
        """Whether a slice reaches its own group of heads and no other, both as a whole and by its first feature."""
        expected = list(range(index * group, (index + 1) * group))
        output_width = heads * next(iter(self._attention.products.values())).value_size
        for length in (size, 1):

            def inject(value: Any, length: int = length) -> Any:
                tensor = first_tensor(value)
                assert tensor is not None
                tensor = tensor.clone()
                tensor.narrow(_feature_axis(tensor, width) or -1, index * size, length).fill_(torch.nan)
                return with_first_tensor(value, tensor)

            is_nan = self._nan_at(outputs, output_width, self._visiting(place, inject))
            if is_nan is None:
                return False
            reached = is_nan.any(0).reshape(heads, -1).any(1)  # [heads]
            if reached.nonzero()[:, 0].tolist() != expected:
                return False
        return True

    def _nan_at(self, place: Place, width: int, injection: AbstractContextManager[Any]) -> Tensor | None:
        """Run the attention module under `injection`. Gives `[positions, width]`: what is NaN at the place."""
        found: list[Tensor | None] = []

        def stop(value: Any) -> None:
            found.append(first_tensor(value))
            raise _Arrived

        module = self._attention.module_call.module
        args, kwargs = copy.deepcopy(self._arguments)
        with (
            visible_attention(self._trace.module),
            suppress(_Arrived),
            blamed_on_the_model(),
            _direct_paths(module, place[0].module),
            injection,
            self._visiting(place, stop),
        ):
            module(*args, **kwargs)
        if not found or found[0] is None or (axis := _feature_axis(found[0], width)) is None:
            return None
        return found[0].isnan().movedim(axis, -1).reshape(-1, width)

    def _visiting(self, place: Place, function: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """A hook on one call, counted from the start of the attention module."""
        module_call, io = place
        calls_before = 0
        for earlier in self._trace.calls_of(module_call.module)[: module_call.call]:
            calls_before += holds(self._attention.module_call, earlier)
        return _at_call(module_call.module, io, calls_before, function)

    def _record_arguments(self) -> Any:
        recorded = []

        def stop(arguments: Any) -> None:
            recorded.append(arguments)
            raise _Arrived

        module_call = self._attention.module_call
        model = self._trace.module
        call = lone_call(self._trace)
        with (
            visible_attention(model),
            suppress(_Arrived),
            _at_call(module_call.module, "input", module_call.call, stop),
        ):
            call.forward(model)
        return recorded[0]


@contextmanager
def _at_call(module: nn.Module, io: str, number: int, function: Callable[[Any], Any]) -> Iterator[None]:
    """Show the function one call's `(args, kwargs)` or result, before any other hook. What it returns replaces them."""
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
def _direct_paths(attention: nn.Module, target: nn.Module) -> Iterator[None]:
    """NaN enters no linear layer but the target, or one that wraps it.

    It passes a norm unchanged, since a norm over all the heads only scales them.
    """

    def clean(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return map_tensors(lambda tensor: tensor.nan_to_num() if tensor.is_floating_point() else tensor, args)

    def skip(module: nn.Module, args: tuple[Any, ...], result: Any) -> Tensor | None:
        alike = args and isinstance(args[0], Tensor) and isinstance(result, Tensor) and args[0].shape == result.shape
        return args[0].to(result) if alike else None

    with ExitStack() as hooks:
        for module in attention.modules():
            if mixes_features(module) and target not in module.modules():
                hooks.enter_context(module.register_forward_pre_hook(clean))
            elif is_norm(module):
                hooks.enter_context(module.register_forward_hook(skip))
        yield


def _feature_axis(tensor: Tensor, width: int) -> int | None:
    """Features come last, or second as a convolution's channels."""
    return next((axis for axis in (-1, 1) if tensor.ndim >= 2 and tensor.shape[axis] == width), None)


def _is_one_slice(features: Tensor, size: int) -> bool:
    """Whether the marked features are exactly one of the slices of this size."""
    by_slice = features.reshape(-1, size)
    return int(by_slice.all(1).sum()) == 1 and int(features.sum()) == size


# The sizes that were confirmed, since each head of each layer that is built alike asks for the same one.
_sizes: WeakKeyDictionary[Trace, dict[Hashable, int]] = WeakKeyDictionary()


def attention_sites(trace: Trace) -> list[Site]:
    """The attention modules, in the order in which they run."""
    sites = []
    for attention in attentions_of(trace):
        # One that holds other attentions has no call to itself, so its projection names it.
        names = _named_by(trace, attention) or [attention.projection or attention.module_call]
        sites.append(_site(trace, names[-1]))
    if not sites:
        raise InputError(
            "This model computes no softmax attention, so it has no heads that can be told apart. "
            "Use its sites or its neurons."
        )
    return sites


def before_heads_mix(trace: Trace, module_call: ModuleCall) -> tuple[ModuleCall, str]:
    """Heads are side by side only until the output projection, so that is where an attention module's are read."""
    attention = attention_named(trace, module_call)
    return _outputs(attention) if attention else (module_call, "output")


def attention_named(trace: Trace, module_call: ModuleCall) -> Attention | None:
    """The attention that this call is, or wraps, or is the output projection of."""
    for attention in attentions_of(trace):
        if module_call is attention.projection or any(module_call is named for named in _named_by(trace, attention)):
            return attention
    return None


def head_size(trace: Trace, module_call: ModuleCall, site: Site, width: int) -> int:
    """The width of one head among the `width` features of a site. `module_call` comes from `before_heads_mix`."""
    is_projection = any(module_call is attention.projection for attention in attentions_of(trace))
    io = "input" if is_projection else site.io
    known = _sizes.setdefault(trace, {})
    key = (_build_of(trace, module_call), io, width)
    if key not in known:
        known[key] = _confirmed_size(trace, (module_call, io), site, width)
    size = known[key]
    if (site.head or 0) >= width // size:
        raise InputError(f"{site.path!r} has {width // size} heads. Choose one from 0 to {width // size - 1}.")
    return size


def _build_of(trace: Trace, module_call: ModuleCall) -> Hashable:
    """The same for the output projections of attentions that have one class, one name and heads of one size."""
    for attention in attentions_of(trace):
        if module_call is attention.projection:
            products = [astuple(product) for product in attention.products.values()]
            return type(attention.module_call.module), re.sub(r"\d+", "", module_call.path), *products
    return id(module_call)


def _confirmed_size(trace: Trace, place: Place, site: Site, width: int) -> int:
    module_call, io = place
    attentions = attentions_of(trace)
    carried = [attention for attention in attentions if _carries(attention, place)]
    around = carried or [attention for attention in attentions if holds(attention.module_call, module_call)]
    # A place that carries the heads' outputs is probed from the products, and any other as an input to them.
    for attention in around:
        probe = NanProbe(trace, attention)
        size = probe.output_size(place, width) if carried else _input_size(probe, attention, place, width)
        if size:
            return size

    # No heads lie here. The rest finds the most helpful refusal.
    nearby = around or [attention for attention in attentions if holds(module_call, attention.module_call)]
    reachable = [attention for attention in nearby if _output_heads(NanProbe(trace, attention), attention)]
    if reachable:
        places = [_site(trace, *_outputs(attention)) for attention in reachable]
        raise InputError(
            f"The {io} of {site.path!r} is not one slice for each head: it may be fused, as when one layer computes "
            f"queries, keys and values, or be shared by the heads, or mix them. Take a head where its output lies "
            f"apart, at {listing(map(str, places))}."
        )
    if nearby:
        raise InputError(
            f"{site.path!r} has no heads that a hook can reach: its heads' outputs do not pass side by side into an "
            "output projection that runs as a module of its own. Use the whole site, without /head."
        )
    raise InputError(
        f"{site.path!r} is no part of a softmax attention, so it has no heads that can be told apart. "
        "Name an attention module, or one of its projections."
    )


def _input_size(probe: NanProbe, attention: Attention, place: Place, width: int) -> int | None:
    """The size of a head in queries, keys, values or a gate."""
    here = _info(place)
    outputs = _info(_outputs(attention))
    if here is None or outputs is None or here.time >= outputs.time:
        return None
    # In [examples, heads, tokens, size] the heads have an axis of their own, and are no slices of the features.
    if len(here.shape) > max(len(outputs.shape), 3):
        return None
    heads = _output_heads(probe, attention)
    if not heads:
        return None
    return probe.input_size(place, width, _outputs(attention), heads)


def _output_heads(probe: NanProbe, attention: Attention) -> int:
    """How many heads' outputs lie side by side before the projection. 0 if they do not."""
    place = _outputs(attention)
    info = _info(place)
    if info is None or not _carries(attention, place):
        return 0
    width = info.shape[-1]
    size = probe.output_size(place, width)
    return width // size if size else 0


def _named_by(trace: Trace, attention: Attention) -> list[ModuleCall]:
    """The calls that stand for this attention and no other: its own, and wrappers such as T5's, the outermost last."""
    own = attention.module_call
    if any(holds(own, other.module_call) for other in attentions_of(trace) if other is not attention):
        return []
    found = [own]
    while (outer := found[-1].parent) and outer.parent and _only_wraps(outer.module, own.module):
        found.append(outer)
    return found


def _only_wraps(outer: nn.Module, attention: nn.Module) -> bool:
    """Whether a module is called an attention, and adds no layer to this one. A block with an MLP is no wrapper."""
    name = type(outer).__name__.lower()
    added = set(outer.modules()) - set(attention.modules())
    return ("attention" in name or "attn" in name) and not any(map(mixes_features, added))


def _outputs(attention: Attention) -> Place:
    """Where the heads' outputs should lie side by side."""
    return (attention.projection, "input") if attention.projection else (attention.module_call, "output")


def _carries(attention: Attention, place: Place) -> bool:
    return any(module_call is place[0] and io == place[1] for module_call, io in attention.carriers)


def _info(place: Place) -> TensorInfo | None:
    module_call, io = place
    return module_call.input if io == "input" else module_call.output


def _site(trace: Trace, module_call: ModuleCall, io: str = "output") -> Site:
    call = trace.call_number(module_call)
    return Site(module_call.path, io="input" if io == "input" else "output", call=call)
