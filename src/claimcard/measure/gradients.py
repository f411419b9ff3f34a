"""What the rest of a model reads from a site: the gradient of its output to the state."""

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Add
from claimcard.core.errors import ModelError
from claimcard.core.site import Site
from claimcard.models.gradients import ROWS_AT_ONCE, NoGradientError, differentiating
from claimcard.models.runner import Runner


def output_gradients(runner: Runner, site: Site, width: int, rows: Indices, weights: Floats) -> Floats | None:
    """`[rows, width]`: the gradient of a weighted sum of the outputs to a shift of the state. None if there is none."""
    parts = []
    for batch in np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE)):
        shift = torch.zeros(len(batch), width, requires_grad=True)
        try:
            with torch.enable_grad(), differentiating(remedy=""):
                outputs = runner.run([(Add(site, shift),)], batch)
                (gradient,) = torch.autograd.grad((outputs * torch.from_numpy(weights)).sum(), shift)
        except (NoGradientError, ModelError):  # The same inputs ran without gradients, so it is these that fail.
            return None
        parts.append(gradient)
    gradients = to_floats(torch.cat(parts))
    return gradients if np.isfinite(gradients).all() and gradients.any() else None
