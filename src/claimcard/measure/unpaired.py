"""Without pairs, the shift of a state is itself an estimate. Its error is found by the bootstrap, and carried."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Edit
from claimcard.core.site import Site
from claimcard.core.stats import codes
from claimcard.core.subspace import Subspace
from claimcard.measure.baseline import Measured, Statistics
from claimcard.measure.interventions import logits_under, mean_shift_edit, part_within, value_means
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner

RESAMPLES = 32
FEWEST_ROWS, MOST_ROWS = 16, 128  # In each direction of each contrast, for each resample.


def shift_contrasts(
    runner: Runner,
    observed: ObservedStates,
    site: Site,
    swaps: Swaps,
    after: Floats,
    rows: Indices,
    subspace: Subspace | None = None,
) -> list[Measured]:
    """Each contrast of a mean shift from these rows, with the spread that resampling them causes added to its error."""
    few = _few_of_each_direction(observed, swaps)
    edits = resampled_shifts(observed, site, few, rows, subspace, RESAMPLES)
    resampled = logits_under(runner, observed, edits, few.rows)  # [1 + resamples, swaps, outputs]

    contrasts = []
    measured = observed.baseline.of_each_contrast(swaps, after)
    for contrast, items in zip(measured, few.by_contrast().values(), strict=True):
        draws = [observed.baseline.pooled.swap_statistics(few.take(items), logits[items]) for logits in resampled]
        contrasts.append(replace(contrast, edit_errors=_spread(draws), degrees=min(contrast.degrees, RESAMPLES)))
    return contrasts


def resampled_shifts(
    observed: ObservedStates, site: Site, swaps: Swaps, rows: Indices, subspace: Subspace | None, count: int
) -> list[Edit]:
    """The shift that these rows give, and then that of each resample of them. The resamples are always the same."""
    states = observed.states(site)
    edits = []
    for drawn in (rows, *_bootstrap(observed, rows, count)):
        means = value_means(observed, states, drawn)
        edits.append(
            mean_shift_edit(observed, site, swaps, means if subspace is None else part_within(subspace, means))
        )
    return edits


def _few_of_each_direction(observed: ObservedStates, swaps: Swaps) -> Swaps:
    rng = observed.rng("shift rows")
    count = int(np.clip(swaps.units // 16, FEWEST_ROWS, MOST_ROWS))
    directions = codes(2 * swaps.contrast + swaps.forward)
    drawn = [rng.permutation(np.flatnonzero(directions == each))[:count] for each in range(directions.max() + 1)]
    return swaps.take(np.concatenate(drawn))


def _bootstrap(observed: ObservedStates, rows: Indices, count: int) -> Iterator[Indices]:
    """Draws of whole groups, or where there are none, of rows within each cell of concept and label."""
    rng = observed.rng("shift bootstrap")
    has_groups = observed.examples.group is not None
    key = observed.targets.group if has_groups else observed.concept * len(observed.rows) + observed.targets.label
    key = codes(key[rows])
    sets = np.split(rows[np.argsort(key, kind="stable")], np.cumsum(np.bincount(key))[:-1])
    for _ in range(count):
        if has_groups:
            yield np.concatenate([sets[index] for index in rng.integers(len(sets), size=len(sets))])
        else:
            yield np.concatenate([rng.choice(cell, len(cell)) for cell in sets])


def _spread(draws: list[Statistics]) -> Statistics:
    """Each statistic's root mean square distance from the first draw, which is the shift that was really used."""
    errors = {}
    for name in draws[0]:
        values = np.array([draw[name][0] for draw in draws])
        if name.endswith("square"):
            values = np.sqrt(np.maximum(values, 0))
        errors[name] = np.sqrt(((values[1:] - values[0]) ** 2).mean(0))
    return errors
