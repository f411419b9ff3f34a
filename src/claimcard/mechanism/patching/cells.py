"""The parts of a model that a scan patches one at a time: each layer's positions, heads or MLP.

Positions can be grouped into a few regions that have the same meaning in every text or image.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.states import ObservedStates
from claimcard.network.anatomy import NetworkFacts
from claimcard.network.edits import Patch, Read
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

TEXT_REGIONS = ["first token", "before", "the difference", "next token", "after", "last token"]
IMAGE_REGIONS = [
    "class token",
    *("top left", "top centre", "top right"),
    *("middle left", "middle centre", "middle right"),
    *("bottom left", "bottom centre", "bottom right"),
]
PADDING = -1

MAX_TOKENS = 32
ROWS_PER_READ = 32


def region_names(model: NetworkFacts) -> list[str]:
    return TEXT_REGIONS if model.inputs.tokens else IMAGE_REGIONS


def regions_at(model: NetworkFacts, site: Site, rows: Indices) -> Indices | None:
    """`[rows, positions]`: each position's region. None where the site has no regions."""
    if model.inputs.tokens:
        return _text_regions(model, rows) if model.has_per_token_states(site) else None
    has_one_size = len(set(model.inputs.shapes[rows])) == 1
    return _image_regions(model, site, len(rows)) if has_one_size else None


def _text_regions(model: NetworkFacts, rows: Indices) -> Indices:
    """Assign each token a region, relative to the span where its text differs from its partner's."""
    token = np.arange(model.inputs.longest)
    length = np.array([[model.inputs.length(row)] for row in rows])
    start, stop = model.inputs.spans[rows].T[..., None]
    # The first matching condition determines the region.
    conditions = {
        "the difference": (token >= start) & (token < stop),
        "last token": token == length - 1,
        "first token": token == 0,
        "before": token < start,
        "next token": token == stop,
    }
    numbers = [TEXT_REGIONS.index(name) for name in conditions]
    regions = np.select(np.broadcast_arrays(*conditions.values()), numbers, default=TEXT_REGIONS.index("after"))
    return np.where(token < length, regions, PADDING)


def _image_regions(model: NetworkFacts, site: Site, rows: int) -> Indices | None:
    """Assign regions on a 3 × 3 grid over a feature map, or over the image patches that follow any class tokens."""
    point = model.at(site)
    other_axes = (point.layout.batch_axis, point.layout.feature_axis)
    grid = [size for axis, size in enumerate(point.info.shape) if axis not in other_axes]
    if point.is_sequence:
        grid = [math.isqrt(point.positions)] * 2
    if len(grid) != 2 or point.positions < 4:
        return None
    height, width = grid
    third_down = ((np.arange(height) + 0.5) * 3 // height).astype(np.intp)
    third_across = ((np.arange(width) + 0.5) * 3 // width).astype(np.intp)
    cells = (1 + 3 * third_down[:, None] + third_across).ravel()
    class_tokens = point.positions - len(cells)
    return np.tile(np.pad(cells, (class_tokens, 0)), (rows, 1))


@dataclass(frozen=True, eq=False)
class MapCell:
    """One cell of a scan's map, and the patch that measures it.

    Attributes:
        row, column: The layer's name, and the column's index and name.
        name: The cell's site as text. A region that has no site syntax is given in brackets after its layer.
        dose: `[swaps]` or `[swaps, positions]`: 1 where the patch applies, and 0 elsewhere.
        ablation: `[d]`: the activation that replaces the site's own, in place of the partner's.
    """

    row: str
    column: tuple[int, str]
    name: str
    site: Site
    subspace: Subspace | None
    dose: Floats
    ablation: Tensor | None = None

    def patch(self, swaps: Swaps, dose: Tensor | None = None) -> Patch:
        doses = self.dose if dose is None else dose
        if self.ablation is None:
            return Patch(self.site, None, self.subspace, donors=swaps.towards, dose=doses)
        # With a position axis, every position is replaced. Without one, only their mean would be.
        return Patch(self.site, self.ablation.expand(len(swaps), 1, -1), self.subspace, dose=doses)


def zero_ablated(model: NetworkFacts, cells: Sequence[MapCell]) -> list[MapCell]:
    return [replace(cell, ablation=torch.zeros(model.at(cell.site).width)) for cell in cells]


def mean_ablated(runner: Runner, cells: Sequence[MapCell], swaps: Swaps, reference: Indices) -> list[MapCell]:
    """Give each cell its mean activation, over the rows of the `reference` swaps and over the cell's positions."""
    # The heads of a layer have the same site and positions, and so share one mean.
    distinct = {(cell.site, cell.dose.tobytes()): cell for cell in cells}
    totals: dict[Hashable, Any] = dict.fromkeys(distinct, 0.0)
    counts = dict.fromkeys(distinct, 0.0)
    for items in np.array_split(reference, math.ceil(len(reference) / ROWS_PER_READ)):
        reads = {cell.site: Read(cell.site) for cell in distinct.values()}
        runner.run([tuple(reads.values())], swaps.rows[items])
        for (key, cell), (index, item) in product(distinct.items(), enumerate(items)):
            states = reads[cell.site].found[index].cpu().double()  # [positions, d]
            weights = np.resize(cell.dose[item], len(states))
            totals[key] += torch.from_numpy(weights) @ states
            counts[key] += weights.sum()
    if missing := [cell.name for key, cell in distinct.items() if not counts[key]]:
        raise InputError(f"No reference input has a position at {missing[0]!r}, so it has no mean. Omit reference.")
    means = {key: totals[key] / counts[key] for key in distinct}
    return [replace(cell, ablation=means[cell.site, cell.dose.tobytes()]) for cell in cells]


def position_cells(observed: ObservedStates, swaps: Swaps, by_token: bool = True) -> list[MapCell]:
    """Return a cell for each layer and named span or, without named spans, for each layer and region.

    With `by_token`, short texts of equal length get a cell for each token instead of each region.
    """
    model = observed.model
    if observed.examples.inputs.span_names:
        return _span_cells(observed, swaps)
    lengths = set(model.inputs.lengths[swaps.rows])
    by_token = by_token and model.inputs.tokens is not None and len(lengths) == 1 and max(lengths) <= MAX_TOKENS
    titles = _token_names(observed, swaps) if by_token else region_names(model)
    cells = []
    for site in _layers(observed):
        regions = regions_at(model, site, swaps.rows)
        if regions is None:
            continue
        layer = str(replace(site, position=None))
        if by_token:
            for index, title in enumerate(titles):
                token = replace(site, position=index)
                cells.append(MapCell(layer, (index, title), str(token), token, None, np.ones(len(swaps))))
            continue
        for region in np.unique(regions[regions != PADDING]).tolist():
            title = titles[region]
            name = str(replace(site, position="diff")) if title == "the difference" else f"{layer} ({title})"
            cells.append(MapCell(layer, (region, title), name, site, None, 1.0 * (regions == region)))
    return cells


def _layers(observed: ObservedStates) -> list[Site]:
    return list(dict.fromkeys(replace(site, position="all") for site in observed.sites))


def _span_cells(observed: ObservedStates, swaps: Swaps) -> list[MapCell]:
    """Return cells for the spans in order of mean position, the last token, and all other tokens together."""
    encoded = observed.model.inputs
    spans = {name: encoded.span(Site("", position=name), swaps.rows) for name in observed.examples.inputs.span_names}
    names = sorted(spans, key=lambda name: spans[name][:, 0].mean())
    token = np.arange(encoded.longest)
    others = token < encoded.lengths[swaps.rows, None] - 1  # [swaps, positions]
    for ends in spans.values():
        others &= (token < ends[:, :1]) | (token >= ends[:, 1:])

    cells = []
    for site in filter(observed.model.has_per_token_states, _layers(observed)):
        layer = str(replace(site, position=None))
        for index, name in enumerate([*names, "last"]):
            named = replace(site, position=name)
            cells.append(MapCell(layer, (index, name), str(named), named, None, np.ones(len(swaps))))
        if others.any():
            column = (len(names) + 1, "other tokens")
            cells.append(MapCell(layer, column, f"{layer} (other tokens)", site, None, others.astype(float)))
    return cells


def _token_names(observed: ObservedStates, swaps: Swaps) -> list[str]:
    """Name each position by its index, followed by its token if that is the same in all the texts."""
    tokens = observed.model.inputs.tokens
    tokenizer = observed.model.inputs.interface.tokenizer
    assert tokens is not None
    names = []
    for index, ids in enumerate(np.array([tokens[row].ids for row in swaps.rows]).T.tolist()):
        is_shared = tokenizer is not None and len(set(ids)) == 1
        names.append(f"{index} {tokenizer.decode(ids[:1]).strip()}" if is_shared else str(index))
    return names


def head_cells(observed: ObservedStates, swaps: Swaps, attentions: Sequence[Site]) -> list[MapCell]:
    """Return a cell for each head of each attention module."""
    cells = []
    for attention in attentions:
        site, head_width = observed.model.concatenated_heads(attention)
        width = observed.model.at(site).width
        for head in range(width // head_width):
            features = Subspace.units(width, range(head * head_width, (head + 1) * head_width))
            name = str(replace(attention, head=head))
            cells.append(MapCell(str(attention), (head, str(head)), name, site, features, np.ones(len(swaps))))
    return cells


def mlp_cells(swaps: Swaps, mlps: Sequence[Site]) -> list[MapCell]:
    return [MapCell(str(site), (0, "MLP"), str(site), site, None, np.ones(len(swaps))) for site in mlps]
