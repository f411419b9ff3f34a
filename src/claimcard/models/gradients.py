"""What the rest of a model reads from a site."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Add
from claimcard.core.errors import InputError, ModelError, first_line
from claimcard.core.site import Site
from claimcard.models.calling import out_of_memory
from claimcard.models.care import borrowed
from claimcard.models.session import Session

ROWS_AT_ONCE = 8


class NoGradientError(InputError):
    """The model cannot be differentiated: it is quantised, works in place, or does not read the site."""


@contextmanager
def differentiating(remedy: str) -> Iterator[None]:
    """For a backward pass. Running out of memory says nothing of the model, so the two failures are kept apart."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise InputError(
                "The backward pass ran out of memory. Use shorter or smaller inputs, --dtype bf16, or a larger device."
            ) from error
        if isinstance(error, InputError):
            raise
        raise NoGradientError(
            f"No gradient reaches this site from the output ({first_line(error)}). {remedy}"
        ) from error


def output_gradients(session: Session, site: Site, rows: Indices, weights: Floats) -> Floats | None:
    """`[rows, d]`: the gradient of a weighted sum of the outputs to a shift of the state. None if there is none."""
    found = []
    with borrowed(session.survey.module, grad=True):
        for part in np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE)):
            shift = torch.zeros(len(part), session.tap(site).width, requires_grad=True)
            try:
                with differentiating(remedy=""):
                    scores = session.run([(Add(site, shift),)], part)
                    found.append(torch.autograd.grad((scores * torch.from_numpy(weights)).sum(), shift)[0])
            except (NoGradientError, ModelError):  # The same inputs ran without gradients, so it is these that fail.
                return None
    gradients = to_floats(torch.cat(found))
    return gradients if np.isfinite(gradients).all() and gradients.any() else None
