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
            # An instance's attribute hides its class's method. The module may have one already, as accelerate's do.
            attributes = vars(module)
            if "forward" in attributes:
                undo.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = partial(function, module.forward)
        yield
