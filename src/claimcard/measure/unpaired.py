"""Without pairs, the shift of a state is itself an estimate. Its error is found by the bootstrap, and carried."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.site import Site
from claimcard.core.stats import codes
from claimcard.measure.baseline import Measured, Statistics
from claimcard.measure.interventions import concept_edit, logits_under, mean_shift_edit, value_means
from claimcard.measure.observed import Observed
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner

RESAMPLES = 32
FEWEST_ROWS, MOST_ROWS = 16, 128  # In each direction of each contrast, for each resample.


def shift_contrasts(runner: Runner, observed: Observed, site: Site, after: Floats) -> list[Measured]:
    """Each contrast of a mean shift, with the spread that resampling the shift causes added to its error."""
    swaps = _few_of_each_direction(observed)
    states = observed.states(site)
    edits = [concept_edit(observed, site, swaps)]
    for rows in _bootstrap_rows(observed):
        edits.append(mean_shift_edit(observed, site, swaps, value_means(observed, states, rows)))
    resampled = logits_under(runner, observed, edits, swaps.rows)  # [1 + resamples, swaps, outputs]

    contrasts = []
    measured = observed.baseline.of_each_contrast(observed.swaps, after)
    for contrast, items in zip(measured, swaps.by_contrast().values(), strict=True):
        draws = [observed.baseline.pooled.swap_statistics(swaps.take(items), logits[items]) for logits in resampled]
        contrasts.append(replace(contrast, edit_errors=_spread(draws), degrees=min(contrast.degrees, RESAMPLES)))
    return contrasts


def _few_of_each_direction(observed: Observed) -> Swaps:
    rng = observed.rng("shift rows")
    count = int(np.clip(len(observed.rows) // 16, FEWEST_ROWS, MOST_ROWS))
    directions = codes(2 * observed.swaps.contrast + observed.swaps.forward)
    drawn = [rng.permutation(np.flatnonzero(directions == each))[:count] for each in range(directions.max() + 1)]
    return observed.swaps.take(np.concatenate(drawn))


def _bootstrap_rows(observed: Observed) -> Iterator[Indices]:
    """Draws of whole groups, or where there are none, of rows within each cell of concept and label."""
    rng = observed.rng("shift bootstrap")
    has_groups = observed.examples.group is not None
    key = observed.targets.group if has_groups else observed.concept * len(observed.rows) + observed.targets.label
    sets = np.split(np.argsort(key, kind="stable"), np.cumsum(np.bincount(codes(key)))[:-1])
    for _ in range(RESAMPLES):
        if has_groups:
            yield np.concatenate([sets[index] for index in rng.integers(len(sets), size=len(sets))])
        else:
            yield np.concatenate([rng.choice(rows, len(rows)) for rows in sets])


def _spread(draws: list[Statistics]) -> Statistics:
    """Each statistic's root mean square distance from the first draw, which is the shift that was really used."""
    errors = {}
    for name in draws[0]:
        values = np.array([draw[name][0] for draw in draws])
        if name.endswith("square"):
            values = np.sqrt(values)
        errors[name] = np.sqrt(((values[1:] - values[0]) ** 2).mean(0))
    return errors
