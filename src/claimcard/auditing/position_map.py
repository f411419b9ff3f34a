"""Where in a text or an image the effect travels: a small scan of regions, for the card."""

import numpy as np

from claimcard.card.card import PositionMap
from claimcard.core import progress
from claimcard.measure.interventions import changes_under
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner
from claimcard.patching.cells import MapCell, position_cells

IMAGE_PAIRS = 8


def position_map(runner: Runner, observed: ObservedStates, output: str) -> PositionMap | None:
    """None without pairs, or where no site has positions."""
    if not observed.is_paired:
        return None
    count = observed.effort.mapped if observed.model.inputs.tokens else IMAGE_PAIRS
    swaps = observed.swaps.take(observed.sample(count))
    cells = position_cells(observed, swaps, by_token=False)
    if not cells:
        return None
    live = [cell for cell in cells if not _comes_before_the_difference(observed, swaps, cell)]
    with progress.stage("Mapping positions"):
        changes = changes_under(runner, observed, [cell.patch(swaps) for cell in live], swaps.rows) / observed.sigma
    sizes = np.sqrt((changes[..., observed.outputs.tested.index(output)] ** 2).mean(1))
    size_at = {(cell.row, cell.column): 0.0 for cell in cells}
    size_at |= {(cell.row, cell.column): float(size) for cell, size in zip(live, sizes, strict=True)}
    sites = list(dict.fromkeys(cell.row for cell in cells))
    regions = sorted({cell.column for cell in cells})
    effects = []
    for site in sites:
        effects.append([size_at.get((site, region)) for region in regions])
    return PositionMap(sites=sites, regions=[name for _, name in regions], effects=effects, pairs=swaps.units)


def _comes_before_the_difference(observed: ObservedStates, swaps: Swaps, cell: MapCell) -> bool:
    """In a causal model, a pair's members have the same states there, so a patch changes nothing."""
    is_causal = observed.model.predicts_next_token and observed.examples.inputs.is_text
    if not is_causal or cell.dose.ndim < 2:
        return False
    first_difference = observed.model.inputs.spans[swaps.rows, :1]
    return not (cell.dose * (np.arange(cell.dose.shape[1]) >= first_difference)).any()
