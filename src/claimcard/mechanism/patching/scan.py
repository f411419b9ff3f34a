"""Patching or ablation of each layer's positions, attention heads or MLP, through all paths or only direct ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from claimcard.core import progress
from claimcard.core.constants import EDITS, SCANS
from claimcard.core.errors import InputError, check_at_least, listing
from claimcard.core.record import Value
from claimcard.core.site import Site
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.patching.attribution import (
    Paths,
    agreement,
    cells_to_check,
    estimated_changes,
    parse_receivers,
)
from claimcard.mechanism.patching.cells import (
    MapCell,
    head_cells,
    mean_ablated,
    mlp_cells,
    position_cells,
    zero_ablated,
)
from claimcard.mechanism.patching.contrast import MainContrast, Measurer, main_contrast, needs_placeholder_answers
from claimcard.mechanism.patching.metrics import MetricChoice, check_metric
from claimcard.mechanism.patching.result import Cell, Scan
from claimcard.mechanism.states import SiteSetup
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import NetworkFacts
from claimcard.network.runner import Runner


@dataclass(frozen=True)
class ScanOptions:
    """The arguments of `scan`, which documents them."""

    over: str
    metric: MetricChoice
    edit: str
    reference: Any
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
    metric: MetricChoice = "logit_diff",
    edit: str = "patch",
    reference: Any = None,
    sites: Iterable[Site | str] | None = None,
    position: int | str | None = None,
    to: Site | str | Iterable[Site | str] | None = None,
    through_mlps: bool = False,
    pairs: int = 64,
    shortlist: int | None = None,
    estimate: bool = False,
    seed: int = 0,
) -> Scan:
    """Run activation patching or ablation on one part of one layer at a time, on a sample of the pairs.

    Args:
        model: A module or a `Subject`.
        examples: Examples with pair ids.
        over: `positions`, `heads` or `mlps`. Positions are the examples' spans, if they have any. Otherwise texts of
            equal length get a column for each token, and other inputs are divided into regions.
        metric: `logit_diff`, `prob_diff` or `log_prob` of the second answer or class, `kl` from the clean input's
            output, or a function from scores, `[inputs, outputs]`, to `[inputs]`. A language model's scores are the
            log-probabilities of its answers, or of every token if it has none.
        edit: `patch` gives a part its activation in the pair's other input. `mean` and `zero` ablate it, and the effect
            is then the change on the clean inputs.
        reference: For mean ablation, the concept value whose inputs give the mean. By default, both values do.
        sites: The layers: blocks, attention modules or MLPs. By default all of them.
        position: Where heads and MLPs are patched, such as a span's name or `"all"`. By default at the position that
            the model's head reads, or at that of each of the `sites`.
        to: Measure only each part's direct path: to `"output"`, or to some sites together, such as
            `"transformer.h.9.attn/head=9/query"`. Every other head and MLP is frozen.
        through_mlps: Let those paths pass through MLPs, as Wang et al. (2023) do.
        pairs: How many pairs to patch.
        shortlist: The number of cells to measure, selected by the largest gradient estimate.
        estimate: Report every cell's gradient estimate, and measure a sample of cells to check the estimates.
        seed: Seeds the sample of pairs.

    Returns:
        The map, with each cell's effect, its interval and its share of the gap. `to_frame()` returns it as a table.

    Raises:
        InputError: If there are no pairs, the sites have no positions or heads, or the options are incompatible.

    Examples:
        >>> found = cc.scan(language_model, sentences, "heads", to="output", pairs=8)
        >>> found.columns
        ['0', '1', '2', '3']
    """
    options = ScanOptions(
        over, metric, edit, reference, sites, position, to, through_mlps, pairs, shortlist, estimate, seed
    )
    return scan_shard(as_subject(model), examples, options, slice(None))


def _check_options(options: ScanOptions, receivers: Sequence[Site]) -> None:
    if options.over not in SCANS:
        raise InputError(f"Cannot scan over {options.over!r}. Use one of {listing(SCANS)}.")
    check_metric(options.metric)
    if options.edit not in EDITS:
        raise InputError(f"Unknown edit {options.edit!r}. Use one of {listing(EDITS)}.")
    if options.reference is not None and options.edit != "mean":
        raise InputError("reference applies only to mean ablation. Pass edit='mean' (--edit mean), or omit it.")
    if options.metric == "kl" and (options.estimate or options.shortlist):
        raise InputError(
            "The KL divergence has no gradient at the clean input, so it cannot be estimated. Omit estimate and "
            "shortlist, or use another metric."
        )
    check_at_least(1, shortlist=1 if options.shortlist is None else options.shortlist)
    if options.over == "positions" and (options.to is not None or options.position is not None):
        raise InputError("to and position (--to, --position) apply only to a scan over 'heads' or 'mlps'.")
    if options.through_mlps and options.to is None:
        raise InputError("through_mlps applies only to path patching. Give the paths' destination with to= (--to).")
    if options.estimate and options.shortlist:
        raise InputError("shortlist and estimate cannot be combined. Pass only one.")
    if receivers and (options.estimate or options.shortlist):
        raise InputError(
            "Paths to named sites need two passes, so they have no gradient estimate. Omit estimate and shortlist."
        )


def scan_shard(subject: Subject, examples: Examples, options: ScanOptions, share: slice) -> Scan:
    """Run a scan but measure only the layers in `share`, so that workers can divide the layers between them."""
    receivers = [] if options.to is None else parse_receivers(options.to)
    _check_options(options, receivers)
    patched_sites = partial(_patched_sites, options)
    has_answers = not needs_placeholder_answers(subject, examples, options.metric)
    subject = subject if has_answers else subject.configured(answers=(0, 1))
    with main_contrast(subject, examples, options.sites, options.seed, patched_sites) as (runner, contrast):
        is_ablation = options.edit != "patch"
        measurer = contrast.measure(runner, contrast.sample(options.pairs), options.metric, is_ablation, has_answers)
        swaps = measurer.swaps
        paths = None if options.to is None else Paths.to(contrast.observed.model, receivers, options.through_mlps)
        cells = _cells(contrast, swaps, options)
        if not cells:
            raise InputError("These sites have no positions to scan, or the images differ in size. Choose other sites.")
        cells = [cell for cell in cells if paths is None or paths.is_reachable_from(cell)]
        if not cells:
            raise InputError(
                "No scanned part runs before the sites in to (--to), so no path leads to them. Choose later sites."
            )
        rows = list(dict.fromkeys(cell.row for cell in cells))
        reference = _reference_values(measurer, options.reference) if options.edit == "mean" else None
        if reference:
            is_reference = np.where(swaps.forward, *(value in reference for value in measurer.values))
            cells = mean_ablated(runner, cells, swaps, np.flatnonzero(is_reference))
        elif is_ablation:
            cells = zero_ablated(contrast.observed.model, cells)

        chosen = cells
        if options.shortlist or options.estimate:
            changes = estimated_changes(measurer, cells, paths)
            sizes = (changes[:, swaps.forward | (not is_ablation)] ** 2).sum(1)
            indices = np.argsort(-sizes)[: options.shortlist]
            if options.estimate:
                indices = cells_to_check(sizes, contrast.observed.rng("checked estimates"))
            chosen = [cells[index] for index in indices]
        # With estimates, every worker measures the same cells, so that all return the same scan.
        if not options.estimate:
            chosen = [cell for cell in chosen if cell.row in rows[share]]
        effects = _measure(runner, measurer, chosen, paths, options.over)

    check = None
    if options.estimate:
        estimates = {
            cell.name: measurer.cell(measurer.before + change) for cell, change in zip(cells, changes, strict=True)
        }
        check = agreement(estimates, effects)
        effects = estimates

    columns = sorted({cell.column for cell in cells})
    name_at = {(cell.row, cell.column): cell.name for cell in cells}
    names = [[name_at.get((row, column)) for column in columns] for row in rows]
    return Scan(
        **measurer.heading(),
        edit=options.edit,
        reference=reference,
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


def _reference_values(measurer: Measurer, reference: Any) -> list[Value]:
    """Return the concept values whose inputs give the mean."""
    values = [value for value in measurer.values if reference is None or fold(str(value)) == fold(str(reference))]
    if not values:
        raise InputError(f"reference is {reference!r:.40}. Give one of the scanned values, {listing(measurer.values)}.")
    return values


def _cells(contrast: MainContrast, swaps: Swaps, options: ScanOptions) -> list[MapCell]:
    observed = contrast.observed
    if options.over == "positions":
        return position_cells(observed, swaps)
    layers = _layers(observed.model, observed.sites, options)
    return head_cells(observed, swaps, layers) if options.over == "heads" else mlp_cells(swaps, layers)


def _layers(model: NetworkFacts, sites: Sequence[Site], options: ScanOptions) -> list[Site]:
    """Return the attention modules or MLPs to scan. `sites` are the user's sites, or else the default ones."""
    layers = list(sites)
    if options.sites is None:
        modules = model.attention_sites() if options.over == "heads" else model.mlp_sites()
        layers = [replace(site, position=sites[-1].position) for site in modules]
    if options.position is not None:
        layers = [replace(site, position=options.position) for site in layers]
    return layers


def _patched_sites(options: ScanOptions, setup: SiteSetup) -> Sequence[Site]:
    if options.over == "positions":
        return setup.sites
    layers = _layers(setup.model, setup.sites, options)
    return layers if options.over == "mlps" else [setup.model.concatenated_heads(layer)[0] for layer in layers]


def _measure(
    runner: Runner, measurer: Measurer, cells: list[MapCell], paths: Paths | None, over: str
) -> dict[str, Cell]:
    with progress.stage(f"Scanning {over}"):
        if paths:
            effects = paths.measure(runner, measurer, cells)
        else:
            effects = measurer.cells([cell.patch(measurer.swaps) for cell in cells])
    return {cell.name: effect for cell, effect in zip(cells, effects, strict=True)}


def merge_scans(shares: Sequence[Scan]) -> Scan:
    """Merge the workers' partial scans. Each row was measured by at most one worker."""
    rows = []
    for versions in zip(*(share.cells for share in shares), strict=True):
        rows.append(next(filter(any, versions), versions[0]))
    return shares[0].model_copy(update={"cells": rows})
