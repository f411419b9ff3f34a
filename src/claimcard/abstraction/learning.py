"""Learning orthonormal bases by gradient descent, with the model frozen (Geiger et al. 2023)."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.errors import InputError
from claimcard.core.subspace import Subspace
from claimcard.models.inspect.gradients import differentiating

# Adam moves every entry of a unit vector by about the rate, so the rate falls with the root of the width.
STEP_LENGTH = 0.11
WARM_UP = 0.1


def learn_bases(
    shapes: Sequence[tuple[int, int]],
    loss: Callable[[list[Subspace], int], Tensor],
    steps: int,
    rng: np.random.Generator,
) -> list[Subspace]:
    """A subspace of each (width, rank). `loss(subspaces, step)` adds up their losses, so all share each pass."""
    bases = [
        torch.tensor(np.linalg.qr(rng.normal(size=shape))[0], dtype=torch.float32, requires_grad=True)
        for shape in shapes
    ]
    optimiser = torch.optim.Adam([{"params": basis, "lr": STEP_LENGTH / len(basis) ** 0.5} for basis in bases])
    rising = max(WARM_UP * steps, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / rising, (steps - step) / max(steps - rising, 1))
    )
    with torch.enable_grad(), progress.stage("Searching for subspaces"):
        for step in range(steps):
            total = loss([_spanned(basis) for basis in bases], step)
            if not total.isfinite():
                raise InputError("The search's loss is NaN or infinite. Check the model's outputs, and use fp32.")
            optimiser.zero_grad()
            with differentiating("Choose a site that the output depends on, or a fit such as mean_shift."):
                total.backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return [_spanned(basis.detach()) for basis in bases]


def _spanned(basis: Tensor) -> Subspace:
    unit = basis / basis.norm() if basis.shape[1] == 1 else torch.linalg.qr(basis).Q
    return Subspace(unit, unit)
