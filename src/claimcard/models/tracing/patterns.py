"""Hooks on attention weights, which no module returns.

While an attention module runs, its softmax is intercepted and passed through a *tap*, an identity module that takes
ordinary hooks. Fused attention never forms the weights, so it is asked for them: with the identity matrix for values,
its result is the weights themselves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_taps: dict[nn.Module, nn.Identity] = {}  # Of the attention modules that are hooked now.


class _Tapping(TorchFunctionMode):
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
            running.enter_context(_Tapping(tap))

        undo.enter_context(attention.register_forward_pre_hook(enter))
        undo.enter_context(attention.register_forward_hook(lambda *_: running.close(), prepend=True, always_call=True))
        yield tap


@contextmanager
def hook_pattern(attention: nn.Module, head: int, width: int, function: Callable[[Any], Any]) -> Iterator[None]:
    """Show the function one head's weights as `[rows, queries, width]`, with zeros for keys that a text lacks."""

    def visit(module: nn.Module, args: Any, weights: Tensor) -> Tensor | None:
        keys = min(weights.shape[3], width)
        changed = function(nn.functional.pad(weights[:, head, :, :keys], (0, width - keys)))
        if changed is None:
            return None
        weights = weights.clone()
        weights[:, head, :, :keys] = changed[..., :keys]
        return weights

    with _tapped(attention) as tap, tap.register_forward_hook(visit):
        yield
