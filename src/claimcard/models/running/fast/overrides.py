"""Changing what a module computes for the length of a block, without replacing the module."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def overriding(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each function is called with the module's own `forward`, and then its arguments. Hooks run as before."""
    with ExitStack() as undo:
        for module, function in forwards.items():
            own = vars(module)
            undo.callback(*((own.__setitem__, "forward", own["forward"]) if "forward" in own else (own.pop, "forward")))
            own["forward"] = partial(function, module.forward)
        yield
