"""Paired patching of every position, or every attention head, of every layer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from claimcard.causal.moves import Moves
from claimcard.causal.regions import region_names, regions_at
from claimcard.causal.study import Study
from claimcard.core import progress
from claimcard.core.arrays import Floats
from claimcard.core.choices import SCANS
from claimcard.core.edits import Patch
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.discovery.contrast import MainContrast, main_contrast
from claimcard.discovery.records import Scan
from claimcard.models.care import borrowed
from claimcard.models.gradients import ROWS_AT_ONCE, differentiating
from claimcard.models.heads import attention_sites
from claimcard.models.subject import Subject, as_subject
from claimcard.models.taps import heads_side_by_side

MOST_TOKENS = 32


class Part(NamedTuple):
    """One cell of the map. `dose` is `[moves]` or `[moves, positions]`, and 1 where the patch acts."""

    row: str
    column: tuple[int, str]
    site: Site
    subspace: Subspace | None
    dose: Floats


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
    """Patch one part of one layer at a time, on a sample of the pairs.

    Args:
        over: `positions` or `heads`. Texts of one length get a column for each token, and other inputs get regions.
        sites: The layers. For heads, these are attention modules, by default at the position that the model's head
            reads.
        shortlist: Measure only so many cells: those with the largest gradient estimate.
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
    """The scan, with only some of its layers measured."""
    if over not in SCANS:
        raise InputError(f"Cannot scan over {over!r}. Use 'positions' or 'heads'.")
    at_least(1, shortlist=1 if shortlist is None else shortlist)
    with main_contrast(subject, examples, sites, seed) as contrast:
        study, moves = contrast.study, contrast.sample(pairs)
        parts = list(_heads(study, moves, sites is not None) if over == "heads" else _positions(study, moves))
        if not parts:
            raise InputError("These sites have no positions to scan, or the images differ in size. Choose other sites.")
        rows, columns = list(dict.fromkeys(part.row for part in parts)), sorted({part.column for part in parts})
        if shortlist is not None:
            parts = [parts[index] for index in np.argsort(-_estimates(contrast, parts, moves))[:shortlist]]
        parts = [part for part in parts if part.row in rows[share]]
        with progress.stage(f"Scanning {over}"):
            edits = [Patch(part.site, None, part.subspace, donors=moves.towards, dose=part.dose) for part in parts]
            cells = dict(zip((part[:2] for part in parts), contrast.cells(edits, moves), strict=True))
        return Scan(
            **contrast.heading(moves),
            over=over,
            sites=rows,
            columns=[name for _, name in columns],
            cells=[[cells.get((row, column)) for column in columns] for row in rows],
            shortlist=shortlist,
        )


def joined(shares: Sequence[Scan]) -> Scan:
    """One scan from all of its shares."""
    rows = zip(*(share.cells for share in shares), strict=True)
    return shares[0].model_copy(update={"cells": [next(filter(any, versions), versions[0]) for versions in rows]})


def _positions(study: Study, moves: Moves) -> Iterator[Part]:
    encoded, names = study.session.encoded, region_names(study)
    lengths = set(map(encoded.length, moves.rows))
    if by_token := encoded.tokens is not None and len(lengths) == 1 and max(lengths) <= MOST_TOKENS:
        names = _token_names(study, moves)
    for site in dict.fromkeys(replace(site, position="all") for site in study.sites):
        if (regions := regions_at(study, study.session.tap(site), moves.rows)) is not None:
            regions = np.where(regions >= 0, np.arange(regions.shape[1]), -1) if by_token else regions
            for region in np.unique(regions[regions >= 0]).tolist():
                yield Part(
                    str(replace(site, position=None)), (region, names[region]), site, None, 1.0 * (regions == region)
                )


def _token_names(study: Study, moves: Moves) -> list[str]:
    """Each position's index, with its token if all the texts share it."""
    encoded = study.session.encoded
    assert encoded.tokens is not None
    tokenizer = encoded.tokenizer
    columns = zip(*(encoded.tokens[row].ids for row in moves.rows), strict=True)
    return [
        f"{index} {tokenizer.decode(ids[:1]).strip()}" if tokenizer and len(set(ids)) == 1 else str(index)
        for index, ids in enumerate(columns)
    ]


def _heads(study: Study, moves: Moves, named: bool) -> Iterator[Part]:
    survey, position = study.session.survey, study.sites[-1].position
    for attention in study.sites if named else [replace(site, position=position) for site in attention_sites(survey)]:
        site, size = heads_side_by_side(survey, attention)
        width = study.session.tap(site).width
        for head in range(width // size):
            own = Subspace.units(width, range(head * size, (head + 1) * size))
            yield Part(str(attention), (head, str(head)), site, own, np.ones(len(moves)))


def _estimates(contrast: MainContrast, parts: list[Part], moves: Moves) -> Floats:
    """The slope of the output in each patch's dose, at dose zero, as a sum of squares over the moves."""
    study, total = contrast.study, np.zeros(len(parts))
    weights = torch.from_numpy(study.outputs.raw_weights(contrast.column))
    with borrowed(study.subject.module, grad=True), progress.stage("Estimating effects"):
        for items in np.array_split(np.arange(len(moves)), -(-len(moves) // ROWS_AT_ONCE)):
            doses = torch.zeros(len(parts), len(items), requires_grad=True)
            run = tuple(
                Patch(
                    part.site,
                    None,
                    part.subspace,
                    donors=moves.towards[items],
                    dose=(torch.tensor(part.dose[items]).t() * dose).t(),
                )
                for part, dose in zip(parts, doses, strict=True)
            )
            scores = study.outputs.scores(study.session.run([run], moves.rows[items]))
            with differentiating("Scan without a shortlist."):
                total += torch.autograd.grad((scores * weights).sum(), doses)[0].square().sum(1).numpy()
            progress.advance((items[-1] + 1) / len(moves))
    return total
