"""Forward hooks on resolved sites, which are the only way that activations are read or replaced.

No module returns attention weights. To hook them, the softmax is intercepted while an attention module runs, and its
result is passed through a *tap*: an identity module that accepts ordinary hooks. Fused attention never forms the
weights, so it is called with the identity matrix as values, which makes it return them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from claimcard.core.errors import InputError
from claimcard.network.tensors import first_tensor, with_first_tensor
from claimcard.network.tracing.hook_points import HookPoint

_taps: dict[nn.Module, nn.Identity] = {}  # The tap of each attention module that is currently hooked.

SiteHook: TypeAlias = tuple[HookPoint, Callable[[Tensor], Tensor | None]]


class _TapMode(TorchFunctionMode):
    def __init__(self, tap: nn.Module) -> None:
        super().__init__()
        self._tap = tap

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
            return self._attend(func, named | dict(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        return self._tap(result) if name == "softmax" and result.ndim == 4 else result

    def _attend(self, attention: Callable[..., Tensor], named: dict[str, Any]) -> Tensor:
        values = named["value"]  # [rows, heads or groups, keys, size]
        keys = values.shape[2]
        identity = torch.eye(keys, dtype=values.dtype, device=values.device).expand(*values.shape[:2], keys, keys)
        weights: Tensor = self._tap(attention(**(named | {"value": identity})))  # [rows, heads, queries, keys]
        return weights @ values.repeat_interleave(weights.shape[1] // values.shape[1], dim=1)


@contextmanager
def _tapped(attention: nn.Module) -> Iterator[nn.Identity]:
    if attention in _taps:
        yield _taps[attention]
        return
    with ExitStack() as undo:
        tap = _taps[attention] = nn.Identity()
        undo.callback(_taps.pop, attention)
        running = undo.enter_context(ExitStack())

        def enter(module: nn.Module, args: Any) -> None:
            running.enter_context(_TapMode(tap))

        undo.enter_context(attention.register_forward_pre_hook(enter))
        undo.enter_context(attention.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True))
        yield tap


@contextmanager
def hook_pattern(point: HookPoint, function: Callable[[Any], Any]) -> Iterator[None]:
    """Call `function` on one head's weights, zero-padded along the keys to `[rows, queries, point.keys]`."""
    attention, head, width = point.module_call.module, point.site.head or 0, point.keys

    def visit(module: nn.Module, args: Any, weights: Tensor) -> Tensor | None:
        keys = min(weights.shape[3] - point.sinks, width)
        changed = function(nn.functional.pad(weights[:, head, :, :keys], (0, width - keys)))
        if changed is None:
            return None
        weights = weights.clone()
        weights[:, head, :, :keys] = changed[..., :keys]
        return weights

    with _tapped(attention) as tap, tap.register_forward_hook(visit):
        yield


def hook(point: HookPoint, function: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Call `function` on the arguments or result of every call of the site's module. It may return a replacement."""
    module = point.module_call.module
    if point.site.part == "pattern":
        return hook_pattern(point, function)
    if point.io == "input":
        return module.register_forward_pre_hook(lambda _, args, kwargs: function((args, kwargs)), with_kwargs=True)
    return module.register_forward_hook(lambda _, args, result: function(result))


def edit_activation(value: Any, function: Callable[[Tensor], Tensor | None]) -> Any:
    """Apply `function` to the activation in a module's arguments or result. Return None if nothing changes."""
    activation = first_tensor(value)
    if activation is None:
        return None
    changed = function(activation.dequantize() if activation.is_quantized else activation)
    if changed is None:
        return None
    if activation.is_quantized:
        changed = torch.quantize_per_tensor(changed, activation.q_scale(), activation.q_zero_point(), activation.dtype)
    return with_first_tensor(value, changed)


@contextmanager
def hook_sites(root: nn.Module, visits: Sequence[SiteHook]) -> Iterator[None]:
    """Call each function on its site's activation. A returned tensor replaces the activation.

    After every pass of `root`, check that each site ran, since an edit that was never applied would appear to have no
    effect.
    """
    counts: Counter[int] = Counter()

    def visit(index: int, value: Any) -> Any:
        point, function = visits[index]
        counts[index] += 1
        return edit_activation(value, function) if counts[index] == point.module_call.call + 1 else None

    def check(module: nn.Module, args: Any, result: Any) -> None:
        for index, (point, _) in enumerate(visits):
            if counts[index] <= point.module_call.call or (point.site.call is None and counts[index] > 1):
                raise InputError(
                    f"The module {point.site.path!r} ran {counts[index]} time(s) on some inputs, unlike on others. "
                    "Choose a site that every input passes through."
                )
        counts.clear()

    with ExitStack() as hooks:
        for index, (point, _) in enumerate(visits):
            hooks.enter_context(hook(point, partial(visit, index)))
        hooks.enter_context(root.register_forward_hook(check))
        yield
