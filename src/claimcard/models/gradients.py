"""What the rest of a model reads from a site."""

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Add
from claimcard.core.site import Site
from claimcard.models.care import borrowed
from claimcard.models.session import Session

ROWS_AT_ONCE = 8


def output_gradients(session: Session, site: Site, rows: Indices, weights: Floats) -> Floats | None:
    """`[rows, d]`: the gradient of a weighted sum of the outputs to a shift of the state. None if there is none."""
    found = []
    with borrowed(session.survey.module, grad=True):
        for part in np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE)):
            shift = torch.zeros(len(part), session.tap(site).width, requires_grad=True)
            try:
                scores = session.run([(Add(site, shift),)], part)
                found.append(torch.autograd.grad((scores * torch.from_numpy(weights)).sum(), shift)[0])
            except RuntimeError:  # Some models cannot be differentiated: quantised ones, or those that work in place.
                return None
    gradients = to_floats(torch.cat(found))
    return gradients if np.isfinite(gradients).all() and gradients.any() else None
