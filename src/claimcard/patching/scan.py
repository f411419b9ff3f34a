"""Activation patching of every position, or every attention head, of every layer."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from claimcard.core import progress
from claimcard.core.arrays import Floats
from claimcard.core.choices import SCANS
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.measure.swaps import Swaps
from claimcard.models.inspect.gradients import ROWS_AT_ONCE, differentiating
from claimcard.models.runner import Runner
from claimcard.models.subject import Subject, as_subject
from claimcard.patching.cells import MapCell, head_cells, position_cells
from claimcard.patching.contrast import MainContrast, main_contrast, measure_cells
from claimcard.patching.records import Scan


def scan(
    model: nn.Module | Subject,
    examples: Examples,
    over: str = "positions",
    *,
    sites: Iterable[Site | str] | None = None,
    pairs: int = 64,
    shortlist: int | None = None,
    seed: int = 0,
) -> Scan:
    """Activation patching: give one part of one layer at a time its partner's state, on a sample of the pairs.

    Args:
        model: A module or a `Subject`.
        examples: They need pair ids.
        over: `positions` or `heads`. Texts of one length get a column for each token, and other inputs get regions.
        sites: The layers. For heads, these are attention modules, by default at the position that the model's head
            reads.
        pairs: How many pairs to patch.
        shortlist: Measure only so many cells: those with the largest gradient estimate.
        seed: Chooses the pairs.

    Returns:
        The map, with each cell's effect and interval.

    Raises:
        InputError: If there are no pairs, or the sites have no positions or heads.

    Examples:
        >>> found = cc.scan(language_model, sentences, "heads", pairs=8)
        >>> found.columns
        ['0', '1', '2', '3']
    """
    return scan_share(as_subject(model), examples, over, sites, pairs, shortlist, seed, slice(None))


def scan_share(
    subject: Subject,
    examples: Examples,
    over: str,
    sites: Iterable[Site | str] | None,
    pairs: int,
    shortlist: int | None,
    seed: int,
    share: slice,
) -> Scan:
    """The scan, with only a share of its layers measured, so that workers can divide it."""
    if over not in SCANS:
        raise InputError(f"Cannot scan over {over!r}. Use 'positions' or 'heads'.")
    at_least(1, shortlist=1 if shortlist is None else shortlist)
    with main_contrast(subject, examples, sites, seed) as (runner, contrast):
        observed = contrast.observed
        swaps = contrast.sample(pairs)
        if over == "positions":
            cells = position_cells(observed, swaps)
        elif sites is not None:
            cells = head_cells(observed, swaps, observed.sites)
        else:
            read_at = observed.sites[-1].position
            attentions = [replace(site, position=read_at) for site in observed.model.attention_sites()]
            cells = head_cells(observed, swaps, attentions)
        if not cells:
            raise InputError("These sites have no positions to scan, or the images differ in size. Choose other sites.")

        rows = list(dict.fromkeys(cell.row for cell in cells))
        columns = sorted({cell.column for cell in cells})
        if shortlist is not None:
            largest = np.argsort(-_gradient_estimates(runner, contrast, cells, swaps))[:shortlist]
            cells = [cells[index] for index in largest]
        cells = [cell for cell in cells if cell.row in rows[share]]
        with progress.stage(f"Scanning {over}"):
            effects = measure_cells(runner, contrast, [cell.patch(swaps) for cell in cells], swaps)

    effect_at = {(cell.row, cell.column): effect for cell, effect in zip(cells, effects, strict=True)}
    table = []
    for row in rows:
        table.append([effect_at.get((row, column)) for column in columns])
    names = [name for _, name in columns]
    return Scan(**contrast.heading(swaps), over=over, sites=rows, columns=names, cells=table, shortlist=shortlist)


def joined(shares: Sequence[Scan]) -> Scan:
    """One scan from all of its shares. Each row was measured in one of them, or in none."""
    rows = []
    for versions in zip(*(share.cells for share in shares), strict=True):
        rows.append(next(filter(any, versions), versions[0]))
    return shares[0].model_copy(update={"cells": rows})


def _gradient_estimates(runner: Runner, contrast: MainContrast, cells: list[MapCell], swaps: Swaps) -> Floats:
    """Attribution patching: the output's slope in each patch's dose, at dose zero, squared and summed over swaps."""
    outputs = contrast.observed.outputs
    weights = torch.from_numpy(outputs.raw_weights(contrast.output))
    squares = np.zeros(len(cells))
    with torch.enable_grad(), progress.stage("Estimating effects"):
        for items in np.array_split(np.arange(len(swaps)), -(-len(swaps) // ROWS_AT_ONCE)):
            batch = swaps.take(items)
            doses = torch.zeros(len(cells), len(items), requires_grad=True)
            # A cell's own dose marks its positions, and is scaled by one number for each row.
            patches = tuple(
                cell.patch(batch, (torch.tensor(cell.dose[items]).t() * dose).t())
                for cell, dose in zip(cells, doses, strict=True)
            )
            scores = outputs.scores(runner.run([patches], batch.rows))
            with differentiating("Scan without a shortlist."):
                (slopes,) = torch.autograd.grad((scores * weights).sum(), doses)
            squares += slopes.square().sum(1).numpy()
            progress.advance((items[-1] + 1) / len(swaps))
    return squares
