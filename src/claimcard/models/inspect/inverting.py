"""A site's state as a differentiable function of the model's input."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor, with_first_tensor
from claimcard.core.site import Site
from claimcard.models.inputs.positions import select
from claimcard.models.running.session import Session
from claimcard.models.tracing.hooks import visiting


def state_function(session: Session, site: Site) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The inputs as the model takes them, and a function from such a tensor to flat states, `[n, features]`."""
    encoded = session.encoded
    module = session.trace.module
    point = session.hook_point(site)
    rows = np.arange(len(encoded))
    if encoded.tokens or encoded.shapes.any():
        raise InputError(
            "Only images or numbers of one shape can be optimised. Resize them alike, or pass embeddings for texts."
        )
    (call,) = encoded.calls(rows)
    given = first_tensor((call.args, call.kwargs))
    if given is None or not given.is_floating_point():
        raise InputError("The model's input is no floating-point tensor, so it cannot be optimised. Pass embeddings.")

    def states_of(inputs: Tensor) -> Tensor:
        captured: list[Tensor] = []

        def capture(activation: Tensor) -> None:
            captured.append(point.layout.read(activation).clone())

        args, kwargs = with_first_tensor((call.args, call.kwargs), inputs.to(given))
        with visiting(module, [(point, capture)]):
            replace(call, args=args, kwargs=kwargs).forward(module)
        states = captured[0]  # [n, positions, d]
        window = select(site, encoded, rows, states.shape[1], None).window
        return states[:, window].flatten(1).float()

    return given.float(), states_of
