"""Confirming which features belong to which head, by making some numbers NaN and seeing where the NaN arrives.

NaN marks exactly what depends on those numbers, whatever the weights are, and needs no gradients. Only the attention
module is run again, on a copy of the arguments that it had for one input.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.layout import first_tensor, with_first_tensor
from claimcard.models.calling import blamed_on_the_model, map_tensors
from claimcard.models.tracing.attending import Attention, holds, is_norm, lone_call, mixes_features
from claimcard.models.tracing.products import ProductWatcher, visible_attention
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall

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
