"""Activation patching of every position, attention head or MLP of every layer, whole or along its direct paths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import nn

from claimcard.core import progress
from claimcard.core.constants import SCANS
from claimcard.core.errors import InputError, at_least, listing
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.patching.attribution import Paths, agreement, cells_to_check, estimated_changes, receivers_of
from claimcard.mechanism.patching.cells import MapCell, head_cells, mlp_cells, position_cells
from claimcard.mechanism.patching.contrast import MainContrast, main_contrast, measure_cells
from claimcard.mechanism.patching.result import Cell, Scan
from claimcard.mechanism.states import SiteSetup
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import Anatomy
from claimcard.network.runner import Runner


@dataclass(frozen=True)
class ScanOptions:
    """`scan` documents these."""

    over: str
    sites: Iterable[Site | str] | None
    position: int | str | None
    to: Site | str | Iterable[Site | str] | None
    through_mlps: bool
    pairs: int
    shortlist: int | None
    estimate: bool
    seed: int


def scan(
    model: nn.Module | Subject,
    examples: Examples,
    over: str = "positions",
    *,
    sites: Iterable[Site | str] | None = None,
    position: int | str | None = None,
    to: Site | str | Iterable[Site | str] | None = None,
    through_mlps: bool = False,
    pairs: int = 64,
    shortlist: int | None = None,
    estimate: bool = False,
    seed: int = 0,
) -> Scan:
    """Activation patching: give one part of one layer at a time its partner's state, on a sample of the pairs.

    Args:
        model: A module or a `Subject`.
        examples: They need pair ids.
        over: `positions`, `heads` or `mlps`. Positions are the examples' spans, if they have any. Otherwise texts of
            one length get a column for each token, and other inputs get regions.
        sites: The layers: blocks, attention modules or MLPs. By default all of them.
        position: Where heads and MLPs are patched, such as a span's name or `"all"`. By default at the position that
            the model's head reads, or at that of each of the `sites`.
        to: Measure only each part's direct path: to `"output"`, or to some sites together, such as
            `"transformer.h.9.attn/head=9/query"`. Every other head and MLP is held as it was.
        through_mlps: Let those paths pass through MLPs, as Wang et al. (2023) do.
        pairs: How many pairs to patch.
        shortlist: Measure only so many cells: those with the largest gradient estimate.
        estimate: Give the gradient estimate of every cell, and measure a sample of them to show how far it agrees.
        seed: Chooses the pairs.

    Returns:
        The map, with each cell's effect, its interval and its share of the gap. `to_frame()` gives it as a table.

    Raises:
        InputError: If there are no pairs, the sites have no positions or heads, or the options do not go together.

    Examples:
        >>> found = cc.scan(language_model, sentences, "heads", to="output", pairs=8)
        >>> found.columns
        ['0', '1', '2', '3']
    """
    options = ScanOptions(over, sites, position, to, through_mlps, pairs, shortlist, estimate, seed)
    return scan_share(as_subject(model), examples, options, slice(None))


def _check(options: ScanOptions, receivers: Sequence[Site]) -> None:
    if options.over not in SCANS:
        raise InputError(f"Cannot scan over {options.over!r}. Use one of {listing(SCANS)}.")
    at_least(1, shortlist=1 if options.shortlist is None else options.shortlist)
    if options.over == "positions" and (options.to is not None or options.position is not None):
        raise InputError("to and position (--to, --position) are for a scan over 'heads' or 'mlps'. Choose one.")
    if options.through_mlps and options.to is None:
        raise InputError("through_mlps is about paths. Say where they lead, with to= (--to).")
    if options.estimate and options.shortlist:
        raise InputError("Give only one of a shortlist and an estimate.")
    if receivers and (options.estimate or options.shortlist):
        raise InputError("A path to named sites takes two passes, and has no gradient estimate. Measure every cell.")


def scan_share(subject: Subject, examples: Examples, options: ScanOptions, share: slice) -> Scan:
    """The scan, with only a share of its layers measured, so that workers can divide it."""
    receivers = [] if options.to is None else receivers_of(options.to)
    _check(options, receivers)
    with main_contrast(subject, examples, options.sites, options.seed, partial(_patched_sites, options)) as (
        runner,
        contrast,
    ):
        swaps = contrast.sample(options.pairs)
        paths = None if options.to is None else Paths.to(contrast.observed.model, receivers, options.through_mlps)
        cells = _cells(contrast, swaps, options)
        if not cells:
            raise InputError("These sites have no positions to scan, or the images differ in size. Choose other sites.")
        cells = [cell for cell in cells if paths is None or paths.reach_from(cell)]
        if not cells:
            raise InputError("Nothing that was to be scanned runs before those sites, so no path leads to them.")
        rows = list(dict.fromkeys(cell.row for cell in cells))

        chosen = cells
        if options.shortlist or options.estimate:
            changes = estimated_changes(runner, contrast, cells, swaps, paths)
            sizes = (changes**2).sum(1)
            places = np.argsort(-sizes)[: options.shortlist]
            if options.estimate:
                places = cells_to_check(sizes, contrast.observed.rng("checked estimates"))
            chosen = [cells[place] for place in places]
        if not options.estimate:  # Each worker checks an estimate for itself, so that all give the same scan.
            chosen = [cell for cell in chosen if cell.row in rows[share]]
        effects = _measured(runner, contrast, chosen, swaps, paths, options.over)

    check = None
    if options.estimate:
        before = contrast.observed.logits[swaps.rows]
        estimates = {
            cell.name: contrast.cell(swaps, before + own[:, None]) for cell, own in zip(cells, changes, strict=True)
        }
        check = agreement(estimates, effects)
        effects = estimates

    columns = sorted({cell.column for cell in cells})
    name_at = {(cell.row, cell.column): cell.name for cell in cells}
    names = [[name_at.get((row, column)) for column in columns] for row in rows]
    return Scan(
        **contrast.heading(swaps),
        over=options.over,
        sites=rows,
        columns=[title for _, title in columns],
        cells=[[effects.get(name or "") for name in row] for row in names],
        names=names,
        shortlist=options.shortlist,
        to=paths.names if paths else None,
        through_mlps=options.through_mlps,
        agreement=check,
    )


def _cells(contrast: MainContrast, swaps: Swaps, options: ScanOptions) -> list[MapCell]:
    observed = contrast.observed
    if options.over == "positions":
        return position_cells(observed, swaps)
    layers = _layers(observed.model, observed.sites, options)
    return head_cells(observed, swaps, layers) if options.over == "heads" else mlp_cells(swaps, layers)


def _layers(model: Anatomy, sites: Sequence[Site], options: ScanOptions) -> list[Site]:
    """The attention modules or MLPs. `sites` are the user's, or else the default ones."""
    layers = list(sites)
    if options.sites is None:
        if options.over == "heads":
            found = model.attention_sites()
        else:
            found = [sublayer.site for sublayer in model.sublayers(needs_all=False) if sublayer.is_mlp]
        layers = [replace(site, position=sites[-1].position) for site in found]
    if options.position is not None:
        layers = [replace(site, position=options.position) for site in layers]
    return layers


def _patched_sites(options: ScanOptions, setup: SiteSetup) -> Sequence[Site]:
    if options.over == "positions":
        return setup.sites
    layers = _layers(setup.model, setup.sites, options)
    return layers if options.over == "mlps" else [setup.model.heads_side_by_side(layer)[0] for layer in layers]


def _measured(
    runner: Runner, contrast: MainContrast, cells: list[MapCell], swaps: Swaps, paths: Paths | None, over: str
) -> dict[str, Cell]:
    with progress.stage(f"Scanning {over}"):
        if paths and cells:
            found = [contrast.cell(swaps, after) for after in paths.logits(runner, contrast.observed, cells, swaps)]
        else:
            found = measure_cells(runner, contrast, [cell.patch(swaps) for cell in cells], swaps)
    return {cell.name: effect for cell, effect in zip(cells, found, strict=True)}


def joined(shares: Sequence[Scan]) -> Scan:
    """One scan from all of its shares. Each row was measured in one of them, or in none."""
    rows = []
    for versions in zip(*(share.cells for share in shares), strict=True):
        rows.append(next(filter(any, versions), versions[0]))
    return shares[0].model_copy(update={"cells": rows})
