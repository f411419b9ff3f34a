"""Plain forward hooks on resolved sites."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor, with_first_tensor
from claimcard.models.taps import Tap

Visit: TypeAlias = tuple[Tap, Callable[[Tensor], Tensor | None]]


@contextmanager
def visiting(root: nn.Module, visits: Sequence[Visit]) -> Iterator[None]:
    """Show each function its site's activation. A tensor that it returns takes the activation's place.

    After every pass of `root`, each site is checked to have fired: an edit that never lands would read as "unused".
    """
    counts: Counter[int] = Counter()

    def visit(index: int, value: Any) -> Any:
        tap, function = visits[index]
        counts[index] += 1
        if counts[index] != tap.firing.call + 1 or (activation := first_tensor(value)) is None:
            return None
        edited = function(activation.dequantize() if activation.is_quantized else activation)
        if edited is not None and activation.is_quantized:
            edited = torch.quantize_per_tensor(
                edited, activation.q_scale(), activation.q_zero_point(), activation.dtype
            )
        return None if edited is None else with_first_tensor(value, edited)

    def before(index: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return visit(index, (args, kwargs))

    def after(index: int, module: nn.Module, args: Any, result: Any) -> Any:
        return visit(index, result)

    def check(module: nn.Module, args: Any, result: Any) -> None:
        for index, (tap, _) in enumerate(visits):
            if counts[index] <= tap.firing.call or (tap.site.call is None and counts[index] > 1):
                raise InputError(
                    f"The module {tap.site.path!r} ran {counts[index]} time(s) on some inputs, unlike on others. "
                    "Choose a site that every input passes."
                )
        counts.clear()

    with ExitStack() as hooks:
        for index, (tap, _) in enumerate(visits):
            module = tap.firing.module
            if tap.io == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(before, index), with_kwargs=True))
            else:
                hooks.enter_context(module.register_forward_hook(partial(after, index)))
        hooks.enter_context(root.register_forward_hook(check))
        yield
