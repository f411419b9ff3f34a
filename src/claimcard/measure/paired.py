"""What is particular to activation patching between the members of a pair."""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.site import Site, is_span
from claimcard.measure.baseline import Measured
from claimcard.measure.design import FEWEST_PAIRS
from claimcard.measure.interventions import logits_under, placebo_edit
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner

PAIRS_AT_ONCE = 32
ROUNDING = 1e-5


def patch_contrasts(
    runner: Runner, observed: ObservedStates, site: Site, swaps: Swaps, after: Floats
) -> list[Measured]:
    """Each contrast of a patch, beside the same patch from the placebo twins."""
    rows = np.unique(swaps.rows)
    placebo = None
    if edit := placebo_edit(observed, site, rows):
        placebo = observed.logits.copy()
        placebo[rows] = logits_under(runner, observed, [edit], rows)[0]
    contrasts = observed.baseline.of_each_contrast(swaps, after, placebo)
    comparable = lines_up(observed, site, swaps)
    if comparable.all():
        return contrasts
    # Two directions that differ show a second pathway only where each direction can be patched in full.
    mended = []
    for measured, items in zip(contrasts, swaps.by_contrast().values(), strict=True):
        items = items[comparable[items]]
        mended.append(_with_asymmetry_of(observed, measured, swaps.take(items), after[items]))
    return mended


def _with_asymmetry_of(observed: ObservedStates, measured: Measured, swaps: Swaps, after: Floats) -> Measured:
    value = variance = np.zeros_like(measured.values["asymmetry"])
    if len(np.unique(observed.targets.group[swaps.rows])) >= FEWEST_PAIRS:
        part = observed.baseline.of_contrast(swaps, after)
        value = part.values["asymmetry"]
        variance = part.variances["asymmetry"]
    values = measured.values | {"asymmetry": value}
    return replace(measured, values=values, variances=measured.variances | {"asymmetry": variance})


def lines_up(observed: ObservedStates, site: Site, swaps: Swaps) -> Flags:
    """The swaps whose two members match at the site, token for token. A patch cannot insert or delete one."""
    if observed.model.at(site).positions == 1 or site.position in ("first", "last", "mask"):
        return np.ones(len(swaps), dtype=bool)
    if is_span(site):
        sizes = np.diff(observed.model.inputs.span(site, observed.rows))[:, 0]
        return have_equal_lengths(observed, swaps) & (sizes[swaps.rows] == sizes[swaps.towards])
    return have_equal_lengths(observed, swaps)


def have_equal_lengths(observed: ObservedStates, swaps: Swaps) -> Flags:
    lengths = observed.model.inputs.lengths
    return lengths[swaps.rows] == lengths[swaps.towards]


def gives_partners_output(observed: ObservedStates, site: Site, swaps: Swaps, after: Floats) -> bool:
    """Whether each patch equals swapping the input. At a whole site, texts of different lengths do not count."""
    errors = after - observed.logits[swaps.towards]
    if site.position in (None, "all"):
        errors = errors[lines_up(observed, site, swaps)]
    return observed.is_rounding(errors)


def state_changes(runner: Runner, observed: ObservedStates, site: Site) -> bool:
    """Whether any pair's members differ at the site, at any position, by more than rounding."""
    pairs = observed.swaps.take(observed.swaps.forward)
    states = observed.states(site)
    if abs(states[pairs.rows] - states[pairs.towards]).max() > ROUNDING * abs(states).max():
        return True
    if not (site.position in (None, "all") or is_span(site)) or observed.model.at(site).positions == 1:
        return False
    if is_span(site) or not have_equal_lengths(observed, pairs).all():
        return True

    # The means over positions agree, but differences could cancel in a mean. So look at each position.
    shapes = observed.model.inputs.shapes[pairs.rows]
    for shape in np.unique(shapes):
        alike = np.flatnonzero(shapes == shape)
        for start in range(0, len(alike), PAIRS_AT_ONCE):
            batch = pairs.take(alike[start : start + PAIRS_AT_ONCE])
            members = np.append(batch.rows, batch.towards)
            first, second = runner.capture([site], members, pool=False)[site].chunk(2)
            if (first - second).abs().max() > ROUNDING * first.abs().max():
                return True
    return False
