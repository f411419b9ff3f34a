"""T, the total effect: what changing the concept in the input does. It comes from the unedited pass alone."""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.measure.baseline import Measured
from claimcard.measure.decisions import decisions_of
from claimcard.measure.observed import Observed
from claimcard.measure.output_gap import output_gap
from claimcard.measure.records import Decisions, Effect
from claimcard.measure.swaps import Swaps


def swapped_logits(observed: Observed) -> Floats:
    """With pairs: `[swaps, outputs]`, the logits after each swap, which are simply the partner's."""
    return observed.logits[observed.swaps.towards]


def input_contrasts(observed: Observed, among: Flags | None = None, only: int | None = None) -> dict[int, Measured]:
    """Each contrast, or `only` one, on the marked rows or on all. Those with too few groups are left out."""
    among = np.ones(len(observed.rows), dtype=bool) if among is None else among
    swaps = observed.swaps.take(among[observed.anchors(observed.swaps)])
    if only is not None:
        swaps = swaps.take(swaps.contrast == only)
    measured = {}
    for contrast, items in swaps.by_contrast().items():
        each = (
            _swap_effect(observed, swaps.take(items)) if observed.is_paired else output_gap(observed, contrast, among)
        )
        if each is not None:
            measured[contrast] = each
    return measured


def _swap_effect(observed: Observed, swaps: Swaps) -> Measured | None:
    if len(np.unique(observed.targets.group[swaps.rows])) < 2:
        return None
    return observed.baseline.of_swapped_inputs(swaps, observed.twins)


def effect_of(observed: Observed, measured: dict[int, Measured], total: int, places: int | None = None) -> Effect:
    """The effect over some of the contrasts, with bounds that allow for so many `places`, by default the sites."""
    names = [observed.swaps.names[contrast] for contrast in measured]
    bounds = replace(observed.bounds, names=names, places=places or observed.bounds.places)
    return bounds.effect(list(measured.values()), total)


def decisions_among(observed: Observed, among: Flags | None = None, families: int = 1) -> Decisions | None:
    """What the swap does to decisions, on the marked rows or on all. None without pairs, or without decisions."""
    swaps = observed.swaps
    pairs = swaps.take(swaps.forward if among is None else swaps.forward & among[swaps.rows])
    if not (observed.is_paired and observed.outputs.decides and len(pairs)):
        return None
    group = observed.targets.group
    return decisions_of(observed.baseline, observed.twins, pairs, group, families, observed.bounds.noise)
