"""Plain forward hooks on resolved sites: the one way in which an activation is read or replaced."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor, with_first_tensor
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.patterns import hook_pattern

Visit: TypeAlias = tuple[HookPoint, Callable[[Tensor], Tensor | None]]


def hook(point: HookPoint, function: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Show the function the arguments or the result of every call of the site's module, which it may replace."""
    module = point.module_call.module
    if point.site.part == "pattern":
        return hook_pattern(module, point.site.head or 0, point.keys, function)
    if point.io == "input":
        return module.register_forward_pre_hook(lambda _, args, kwargs: function((args, kwargs)), with_kwargs=True)
    return module.register_forward_hook(lambda _, args, result: function(result))


def edited(value: Any, function: Callable[[Tensor], Tensor | None]) -> Any:
    """A module's arguments or result, with the function applied to the activation. None if nothing changes."""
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
def visiting(root: nn.Module, visits: Sequence[Visit]) -> Iterator[None]:
    """Show each function its site's activation. A tensor that it returns takes the activation's place.

    After every pass of `root`, each site is checked to have run: an edit that never lands would read as "unused".
    """
    counts: Counter[int] = Counter()

    def visit(index: int, value: Any) -> Any:
        point, function = visits[index]
        counts[index] += 1
        return edited(value, function) if counts[index] == point.module_call.call + 1 else None

    def check(module: nn.Module, args: Any, result: Any) -> None:
        for index, (point, _) in enumerate(visits):
            if counts[index] <= point.module_call.call or (point.site.call is None and counts[index] > 1):
                raise InputError(
                    f"The module {point.site.path!r} ran {counts[index]} time(s) on some inputs, unlike on others. "
                    "Choose a site that every input passes."
                )
        counts.clear()

    with ExitStack() as hooks:
        for index, (point, _) in enumerate(visits):
            hooks.enter_context(hook(point, partial(visit, index)))
        hooks.enter_context(root.register_forward_hook(check))
        yield
