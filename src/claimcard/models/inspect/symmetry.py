"""Whether a site's basis is free, or a nonlinearity that acts on each unit fixes it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from claimcard.core.arrays import Indices
from claimcard.core.edits import RotateThrough
from claimcard.core.site import Site
from claimcard.models.running.session import Session
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import Visit, visiting
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall, nonlinearity_name, same_tensor


def nonlinearity_after(trace: Trace, point: HookPoint) -> str | None:
    """The activation function that reads a site directly, as a module or as a function, if one does."""
    reader = _reading_module(trace, point)
    return type(reader.module).__name__ if reader else trace.nonlinearities.get(point.info.identity)


def run_rotated(session: Session, edit: RotateThrough, rows: Indices) -> Tensor:
    """`[rows, outputs]`, with the nonlinearity f that reads the site replaced by `x ↦ f(x R) Rᵀ`."""
    point = session.hook_point(edit.site)
    module = session.trace.module
    rotation = edit.values
    assert rotation is not None

    def turn(activation: Tensor, back: bool = False) -> Tensor:
        matrix = (rotation.T if back else rotation).to(activation)
        return point.layout.write(activation, slice(None), point.layout.read(activation) @ matrix)

    # A nonlinearity that is a module can be hooked on both sides. The watcher catches one that is a function.
    watcher = _Watcher(turn)
    visits: list[Visit] = [(point, watcher.watch)]
    if reader := _reading_module(session.trace, point):
        into = session.hook_point(Site(reader.path, io="input", call=reader.call))
        out_of = session.hook_point(Site(reader.path, call=reader.call))
        visits = [(into, turn), (out_of, partial(turn, back=True))]

    scores: dict[int, Tensor] = {}
    for batch in session.encoded.batches(rows, session.trace.tokens_per_batch()):
        with visiting(module, visits), watcher:
            columns = [call.scores(call.forward(module), session.encoded.interface.score) for call in batch.calls]
        scores.update(zip(batch.items.tolist(), torch.cat(columns, 1), strict=True))
    return torch.stack([scores[item] for item in range(len(rows))])


def _reading_module(trace: Trace, point: HookPoint) -> ModuleCall | None:
    for module_call in trace.module_calls:
        if module_call.start < point.time or not same_tensor(module_call.input, point.info):
            continue
        # Both torch and transformers keep their nonlinearities in a file of this name.
        if "activation" in type(module_call.module).__module__ and not any(module_call.module.children()):
            return module_call
    return None


class _Watcher(TorchFunctionMode):
    """Finds a nonlinearity that is called as a function, where no hook can."""

    def __init__(self, turn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.turn = turn
        self.state: Tensor | None = None

    def watch(self, activation: Tensor) -> None:
        self.state = activation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if nonlinearity_name(func) and args and args[0] is self.state:
            return self.turn(func(self.turn(args[0]), *args[1:], **(kwargs or {})), back=True)
        return func(*args, **(kwargs or {}))
