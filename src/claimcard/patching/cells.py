"""The parts of a model that a scan patches, one at a time: the positions of each layer, or its attention heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Floats
from claimcard.core.edits import Patch
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.measure.observed import Observed
from claimcard.measure.regions import PAST_THE_END, region_names, regions_at
from claimcard.measure.swaps import Swaps

MOST_TOKENS = 32


@dataclass(frozen=True, eq=False)
class MapCell:
    """One cell of a map, and the patch that fills it.

    Attributes:
        row, column: The layer's name, and the column's place and name.
        dose: `[swaps]` or `[swaps, positions]`: 1 where the patch acts, and 0 elsewhere.
    """

    row: str
    column: tuple[int, str]
    site: Site
    subspace: Subspace | None
    dose: Floats

    def patch(self, swaps: Swaps, dose: Tensor | None = None) -> Patch:
        return Patch(self.site, None, self.subspace, donors=swaps.towards, dose=self.dose if dose is None else dose)


def position_cells(observed: Observed, swaps: Swaps, by_token: bool = True) -> list[MapCell]:
    """A cell for each region of each layer. With `by_token`, short texts of one length get one for each token."""
    model = observed.model
    lengths = {model.inputs.length(row) for row in swaps.rows}
    by_token = by_token and model.inputs.tokens is not None and len(lengths) == 1 and max(lengths) <= MOST_TOKENS
    names = _token_names(observed, swaps) if by_token else region_names(model)
    cells = []
    for site in dict.fromkeys(replace(site, position="all") for site in observed.sites):
        regions = regions_at(model, site, swaps.rows)
        if regions is None:
            continue
        is_real = regions != PAST_THE_END
        if by_token:
            regions = np.where(is_real, np.arange(regions.shape[1]), PAST_THE_END)
        layer = str(replace(site, position=None))
        for region in np.unique(regions[is_real]).tolist():
            cells.append(MapCell(layer, (region, names[region]), site, None, 1.0 * (regions == region)))
    return cells


def _token_names(observed: Observed, swaps: Swaps) -> list[str]:
    """Each position's index, with its token if all the texts share it."""
    tokens = observed.model.inputs.tokens
    tokenizer = observed.model.inputs.interface.tokenizer
    assert tokens is not None
    names = []
    for index, ids in enumerate(np.array([tokens[row].ids for row in swaps.rows]).T.tolist()):
        is_shared = tokenizer is not None and len(set(ids)) == 1
        names.append(f"{index} {tokenizer.decode(ids[:1]).strip()}" if is_shared else str(index))
    return names


def head_cells(observed: Observed, swaps: Swaps, attentions: Sequence[Site]) -> list[MapCell]:
    """A cell for each head of each attention module."""
    cells = []
    for attention in attentions:
        site, head_width = observed.model.heads_side_by_side(attention)
        width = observed.model.at(site).width
        for head in range(width // head_width):
            features = Subspace.units(width, range(head * head_width, (head + 1) * head_width))
            cells.append(MapCell(str(attention), (head, str(head)), site, features, np.ones(len(swaps))))
    return cells
