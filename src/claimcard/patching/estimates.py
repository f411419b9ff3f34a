"""Attribution patching: every cell's effect from one backward pass, as the output's slope in the patch's dose."""

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Run
from claimcard.core.tensors import loss_scores
from claimcard.measure.swaps import Swaps
from claimcard.models.gradients import ROWS_AT_ONCE, differentiating
from claimcard.models.runner import Runner
from claimcard.patching.cells import MapCell
from claimcard.patching.contrast import MainContrast
from claimcard.patching.paths import Paths
from claimcard.patching.records import Cell, EstimateCheck

CHECKED_CELLS = 16


def estimated_changes(
    runner: Runner, contrast: MainContrast, cells: list[MapCell], swaps: Swaps, paths: Paths | None
) -> Floats:
    """`[cells, swaps]`: the change of the contrast's output, to first order."""
    # Held sublayers pass no gradient back. Each patch comes after the holding at its own place, so its dose has one.
    holding: Run = paths.holding("all") if paths else ()
    slopes: list[Tensor] = []
    with torch.enable_grad(), progress.stage("Estimating effects"):
        for items in np.array_split(np.arange(len(swaps)), -(-len(swaps) // ROWS_AT_ONCE)):
            batch = swaps.take(items)
            doses = torch.zeros(len(cells), len(items), requires_grad=True)
            patches = []
            for cell, dose in zip(cells, doses, strict=True):
                # A cell's own dose marks its positions, and is scaled by one number for each row.
                patches.append(cell.patch(batch, (torch.tensor(cell.dose[items]).t() * dose).t()))
            (raw,) = runner.run([(*holding, *patches)], batch.rows)
            with differentiating("Scan without a shortlist or an estimate."):
                slopes += torch.autograd.grad(_tested(contrast, raw).sum(), doses)
            progress.advance((items[-1] + 1) / len(swaps))
    return to_floats(torch.cat(slopes, 1))


def _tested(contrast: MainContrast, raw: Tensor) -> Tensor:
    """`Outputs.logits` for one output, with gradients."""
    outputs = contrast.observed.outputs
    scores = loss_scores(outputs, raw)
    own = contrast.output + outputs.is_binary
    if not outputs.exclusive:
        return scores[:, own]
    rivals = torch.arange(scores.shape[1]) != own
    return scores[:, own] - scores[:, rivals].logsumexp(1)


def cells_to_check(sizes: Floats, rng: np.random.Generator) -> Indices:
    """The largest estimates, and as many of the rest, since a flat slope can hide a large effect."""
    largest, rest = np.split(np.argsort(-sizes, kind="stable"), [CHECKED_CELLS // 2])
    return np.sort(np.append(largest, rng.permutation(rest)[: CHECKED_CELLS // 2]))


def agreement(estimates: dict[str, Cell], measured: dict[str, Cell]) -> EstimateCheck:
    estimated, real = np.array([(estimates[name].mean, cell.mean) for name, cell in measured.items()]).T
    correlation = np.corrcoef(estimated, real)[0, 1] if estimated.std() and real.std() else None
    return EstimateCheck(measured=measured, correlation=correlation, largest_error=abs(estimated - real).max())
