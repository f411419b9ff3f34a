"""Whether a site's basis is free, or a nonlinearity that acts on each unit fixes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from claimcard.core.arrays import Floats, Indices
from claimcard.core.site import Site
from claimcard.models.hooks import Visit, visiting
from claimcard.models.session import Session
from claimcard.models.survey import Firing
from claimcard.models.taps import Tap

FUNCTIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid", "hardswish")


def rotated_through_nonlinearity(
    session: Session, site: Site, rotation: Floats, rows: Indices
) -> tuple[str | None, Tensor]:
    """Rotate the state on its way into a nonlinearity that reads it directly, and rotate the result back.

    Returns the nonlinearity's name, or None if there is none, and the model's outputs.
    """
    tap, module = session.tap(site), session.survey.module

    def turn(activation: Tensor, back: bool = False) -> Tensor:
        matrix = torch.from_numpy(rotation.T if back else rotation).to(activation)
        return tap.layout.write(activation, slice(None), tap.layout.read(activation) @ matrix)

    watcher = _Watcher(turn)
    visits: list[Visit] = [(tap, watcher.watch)]
    if reader := _reading_module(session, tap):
        into, out_of = (session.tap(Site(reader.path, io=io, call=reader.call)) for io in ("input", "output"))
        visits = [(into, turn), (out_of, lambda activation: turn(activation, back=True))]
    scores: dict[int, Tensor] = {}
    for batch in session.encoded.batches(rows, session.survey.tokens_per_batch()):
        with visiting(module, visits), watcher:
            parts = [call.scores(call.forward(module), session.encoded.interface.score) for call in batch.calls]
        scores |= dict(zip(batch.items.tolist(), torch.cat(parts, 1), strict=True))
    return type(reader.module).__name__ if reader else watcher.name, torch.stack([scores[i] for i in range(len(rows))])


def _reading_module(session: Session, tap: Tap) -> Firing | None:
    for firing in session.survey.firings:
        reads = firing.start >= tap.time and firing.input and firing.input.identity == tap.seen.identity
        if reads and "activation" in type(firing.module).__module__ and not any(firing.module.children()):
            return firing
    return None


class _Watcher(TorchFunctionMode):
    """Finds a nonlinearity that is called as a function, where no hook can."""

    def __init__(self, turn: Callable[..., Tensor]) -> None:
        super().__init__()
        self.turn = turn
        self.state: Tensor | None = None
        self.name: str | None = None

    def watch(self, activation: Tensor) -> None:
        self.state = activation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").rstrip("_")
        if name in FUNCTIONS and args and args[0] is self.state:
            self.name = name
            return self.turn(func(self.turn(args[0]), *args[1:], **(kwargs or {})), back=True)
        return func(*args, **(kwargs or {}))
