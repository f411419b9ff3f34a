"""Learning orthonormal bases by gradient descent, with the model frozen (Geiger et al. 2023)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.network.edits import Run
from claimcard.network.forward import differentiating
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

# Adam moves every entry of a unit vector by about the rate, so the rate falls with the root of the width.
STEP_LENGTH = 0.11
WARM_UP = 0.1


class Minibatch(NamedTuple):
    """What one step of a search trains on.

    Attributes:
        rows: The inputs to run.
        edits: The patch of a subspace on those rows.
        real: `[rows, ...]`, what the patch should bring about.
        arbitrary: The same shape: an aim that nothing in the model serves.
    """

    rows: Indices
    edits: Callable[[Subspace], Run]
    real: Tensor
    arbitrary: Tensor


def search_beside_controls(
    runner: Runner,
    width: int,
    ranks: Sequence[int],
    next_batch: Callable[[], Minibatch],
    loss: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    rng: np.random.Generator,
) -> list[tuple[Subspace, Subspace]]:
    """For each rank, the subspace learned for the real aim and the one learned for the arbitrary aim.

    A search can often make a subspace do anything, so the real one means something only where its control fails. All
    of them see the same batches. `loss` takes raw outputs and aims, each `[searches, rows, ...]`, and adds up losses.
    """
    count = len(ranks)

    def total_loss(subspaces: list[Subspace], step: int) -> Tensor:
        batch = next_batch()
        raw = runner.run([batch.edits(subspace) for subspace in subspaces], batch.rows)
        return loss(raw, torch.stack([batch.real] * count + [batch.arbitrary] * count))

    shapes = [(width, rank) for rank in ranks]
    learned = learn_bases(shapes + shapes, total_loss, steps, rng)
    return list(zip(learned[:count], learned[count:], strict=True))


def learn_bases(
    shapes: Sequence[tuple[int, int]],
    loss: Callable[[list[Subspace], int], Tensor],
    steps: int,
    rng: np.random.Generator,
) -> list[Subspace]:
    """A subspace of each (width, rank). `loss(subspaces, step)` adds up their losses, so all share each pass."""
    bases = []
    for shape in shapes:
        random_basis, _ = np.linalg.qr(rng.normal(size=shape))
        bases.append(torch.tensor(random_basis, dtype=torch.float32, requires_grad=True))
    optimiser = torch.optim.Adam([{"params": basis, "lr": STEP_LENGTH / len(basis) ** 0.5} for basis in bases])
    warm_up = max(WARM_UP * steps, 1)

    def rise_and_fall(step: int) -> float:
        return min((step + 1) / warm_up, (steps - step) / max(steps - warm_up, 1))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, rise_and_fall)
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
    """The basis is free, and is made orthonormal in every step. Gradients pass through that."""
    unit = basis / basis.norm() if basis.shape[1] == 1 else torch.linalg.qr(basis).Q
    return Subspace(unit, unit)
