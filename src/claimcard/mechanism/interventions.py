"""Changing the concept inside the model, and reading what that does to the outputs.

With pairs this is activation patching: a row gets its partner's state. Without pairs, a row's state is shifted by the
difference between the concept's mean states, taken within labels so that the shift does not carry the task.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.site import Site, is_span
from claimcard.core.stats import codes, means_by
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.design import FEWEST_PAIRS
from claimcard.evidence.observed import check_finite
from claimcard.evidence.score_tests import Measured, Statistics
from claimcard.mechanism.fits import mean_weights
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add, Edit, Patch, Run
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace


def concept_edit(
    observed: ObservedStates,
    site: Site,
    swaps: Swaps,
    subspace: Subspace | None = None,
    dose: float | None = None,
    rows: Indices | None = None,
) -> Edit:
    """The edit that makes these swaps at a site, whole or within a subspace. A shift is estimated from `rows`."""
    if observed.is_paired:
        return Patch(site, subspace=subspace, donors=swaps.towards, dose=dose)
    means = value_means(observed, observed.states(site), observed.rows if rows is None else rows)
    if subspace is not None:
        means = part_within(subspace, means)
    return mean_shift_edit(observed, site, swaps, means if dose is None else dose * means)


def mean_shift_edit(observed: ObservedStates, site: Site, swaps: Swaps, means: Floats) -> Edit:
    """Without pairs: move each row from its own value's mean to the other's. `means` is `[values, d]`."""
    return Add(site, means[swaps.towards] - means[observed.concept[swaps.rows]])


def placebo_edit(
    observed: ObservedStates, site: Site, rows: Indices, dose: float | None = None, subspace: Subspace | None = None
) -> Edit | None:
    """The patch from each row's placebo twin. None without twins, and at a span, which a twin does not have."""
    if observed.twins is None or is_span(site):
        return None
    return Patch(site, subspace=subspace, donors=rows + len(observed.rows), dose=dose)


def value_weights(observed: ObservedStates, rows: Indices) -> Floats:
    """Without pairs: `[values, rows]`, which turns these rows' states into each value's within-label mean."""
    one_hot = np.eye(observed.concept.max() + 1)[observed.concept[rows]]
    return mean_weights(one_hot, observed.targets.label[rows])


def value_means(observed: ObservedStates, states: Floats, rows: Indices) -> Floats:
    return value_weights(observed, rows) @ states[rows]


def state_steps(observed: ObservedStates, site: Site, swaps: Swaps, rows: Indices | None = None) -> Floats:
    """`[swaps, d]`: how each swap changes the site's state. A shift is estimated from `rows`."""
    states = observed.states(site)
    if observed.is_paired:
        return states[swaps.towards] - states[swaps.rows]
    means = value_means(observed, states, observed.rows if rows is None else rows)
    return means[swaps.towards] - means[observed.concept[swaps.rows]]


def mean_steps(observed: ObservedStates, site: Site, rows: Indices, basis: Floats | None = None) -> Floats:
    """`[contrasts, d]`: the mean change of state from first value to second, on these rows and in this basis."""
    if observed.is_paired:
        swaps = observed.swaps.take(observed.swaps.forward & np.isin(observed.swaps.rows, rows))
        steps = means_by(swaps.contrast, state_steps(observed, site, swaps), len(swaps.names))
    else:
        means = value_means(observed, observed.states(site), rows)
        first, second = observed.contrast_codes.T
        steps = means[second] - means[first]
    return steps if basis is None else steps @ basis


def part_within(subspace: Subspace, steps: Floats) -> Floats:
    """The part of some changes of state that lies in a subspace."""
    return steps @ to_floats(subspace.read) @ to_floats(subspace.write).T


def logits_under(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
    """`[runs, rows, tested outputs]`."""
    joint_edits = [run if isinstance(run, tuple) else (run,) for run in runs]
    raw = to_floats(runner.run(joint_edits, rows))
    for outputs in raw:
        check_finite(outputs, rows, observed.data, "The model's output under an edit")
    return observed.outputs.logits(raw)


def changes_under(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
    """`[runs, rows, tested outputs]`: how far each run moves the logits."""
    return logits_under(runner, observed, runs, rows) - observed.logits[rows]


# MERGED: What is particular to activation patching between the members of a pair.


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


# MERGED: Without pairs, the shift of a state is itself an estimate. Its error is found by the bootstrap, and carried.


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
