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
from claimcard.network.forward import wrap_backward_errors
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

# Adam changes each entry by about the learning rate, so the rate is STEP_LENGTH / sqrt(width).
STEP_LENGTH = 0.11
WARM_UP_FRACTION = 0.1


class Minibatch(NamedTuple):
    """The data for one training step of a subspace search.

    Attributes:
        rows: The inputs to run.
        edits: Builds the edits that patch a given subspace on those rows.
        real: `[rows, ...]`, the target outputs under the patch.
        arbitrary: Control targets of the same shape, which no mechanism in the model should produce.
    """

    rows: Indices
    edits: Callable[[Subspace], Run]
    real: Tensor
    arbitrary: Tensor


def search_with_controls(
    runner: Runner,
    width: int,
    ranks: Sequence[int],
    next_batch: Callable[[], Minibatch],
    loss: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    rng: np.random.Generator,
) -> list[tuple[Subspace, Subspace]]:
    """Learn two subspaces of each rank: one for the real targets, and a control for the arbitrary targets.

    A search can often make a subspace fit any target, so the real subspace is informative only if its control fails.
    All searches see the same batches. `loss` maps raw outputs and targets, each `[searches, rows, ...]`, to the summed
    loss.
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
    """Learn a subspace for each (width, rank). `loss(subspaces, step)` sums their losses, so they share each pass."""
    bases = []
    for shape in shapes:
        random_basis, _ = np.linalg.qr(rng.normal(size=shape))
        bases.append(torch.tensor(random_basis, dtype=torch.float32, requires_grad=True))
    optimiser = torch.optim.Adam([{"params": basis, "lr": STEP_LENGTH / len(basis) ** 0.5} for basis in bases])
    warm_up = max(WARM_UP_FRACTION * steps, 1)

    def warm_up_then_decay(step: int) -> float:
        return min((step + 1) / warm_up, (steps - step) / max(steps - warm_up, 1))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, warm_up_then_decay)
    with torch.enable_grad(), progress.stage("Searching for subspaces"):
        for step in range(steps):
            total = loss([_orthonormalise(basis) for basis in bases], step)
            if not total.isfinite():
                raise InputError("The search's loss is NaN or infinite. Check the model's outputs, and use fp32.")
            optimiser.zero_grad()
            with wrap_backward_errors(
                "Choose a site that the output depends on, or a closed-form fit such as mean_shift."
            ):
                total.backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return [_orthonormalise(basis.detach()) for basis in bases]


def _orthonormalise(basis: Tensor) -> Subspace:
    """Return the subspace that an unconstrained basis spans. Gradients flow through the orthonormalisation."""
    unit = basis / basis.norm() if basis.shape[1] == 1 else torch.linalg.qr(basis).Q
    return Subspace(unit, unit)
