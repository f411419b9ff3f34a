"""Changing the concept inside the model, and measuring the effect on the outputs.

With pairs this is activation patching: a row gets its partner's activations. Without pairs, a row's activations are
shifted by the difference between the concept values' means. The means are taken within labels, so that the shift does
not change the task's features. The shift is an estimate, so its bootstrap error is added to the effect's error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.site import Site, is_span
from claimcard.core.stats import codes, means_by
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.design import MIN_PAIRS
from claimcard.evidence.observed import check_finite
from claimcard.evidence.score_tests import Measured, Statistics
from claimcard.mechanism.fits import mean_weights
from claimcard.mechanism.states import ObservedStates
from claimcard.network.edits import Add, Edit, Patch, Run
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

PAIRS_PER_BATCH = 32
RELATIVE_TOLERANCE = 1e-5

RESAMPLES = 32
MIN_RESAMPLED_ROWS, MAX_RESAMPLED_ROWS = 16, 128  # Per resample, in each direction of each contrast.


def concept_edit(
    observed: ObservedStates,
    site: Site,
    swaps: Swaps,
    subspace: Subspace | None = None,
    dose: float | None = None,
    rows: Indices | None = None,
) -> Edit:
    """Build the edit that makes the swaps at a site, or within a subspace. A mean shift is estimated from `rows`."""
    if observed.is_paired:
        return Patch(site, subspace=subspace, donors=swaps.towards, dose=dose)
    means = value_means(observed, observed.states(site), observed.rows if rows is None else rows)
    if subspace is not None:
        means = part_within(subspace, means)
    return mean_shift_edit(observed, site, swaps, means if dose is None else dose * means)


def mean_shift_edit(observed: ObservedStates, site: Site, swaps: Swaps, means: Floats) -> Edit:
    """Without pairs: shift each row from its own concept value's mean to the other's. `means` is `[values, d]`."""
    return Add(site, means[swaps.towards] - means[observed.concept[swaps.rows]])


def placebo_edit(
    observed: ObservedStates, site: Site, rows: Indices, dose: float | None = None, subspace: Subspace | None = None
) -> Edit | None:
    """Build the patch from each row's placebo. None without placebos, or at a span, since placebos have no spans."""
    if observed.twins is None or is_span(site):
        return None
    return Patch(site, subspace=subspace, donors=rows + len(observed.rows), dose=dose)


def placebo_logits(
    runner: Runner, observed: ObservedStates, site: Site, rows: Indices, subspace: Subspace | None = None
) -> Floats | None:
    """Return every row's logits, with `rows` patched from their placebos. None if there is no such patch."""
    edit = placebo_edit(observed, site, rows, subspace=subspace)
    if edit is None:
        return None
    logits = observed.logits.copy()
    logits[rows] = logits_under(runner, observed, [edit], rows)[0]
    return logits


def value_means(observed: ObservedStates, states: Floats, rows: Indices) -> Floats:
    """Without pairs: `[values, d]`, each concept value's within-label mean activation on these rows."""
    one_hot = np.eye(observed.concept.max() + 1)[observed.concept[rows]]
    return mean_weights(one_hot, observed.targets.label[rows]) @ states[rows]


def state_steps(observed: ObservedStates, site: Site, swaps: Swaps, rows: Indices | None = None) -> Floats:
    """`[swaps, d]`: each swap's change in the site's activations. A mean shift is estimated from `rows`."""
    if observed.is_paired:
        return observed.states(site, swaps.towards) - observed.states(site, swaps.rows)
    means = value_means(observed, observed.states(site), observed.rows if rows is None else rows)
    return means[swaps.towards] - means[observed.concept[swaps.rows]]


def mean_steps(observed: ObservedStates, site: Site, rows: Indices, basis: Floats | None = None) -> Floats:
    """`[contrasts, d]`: the mean activation change from the first value to the second, on `rows` and in `basis`."""
    if observed.is_paired:
        swaps = observed.swaps.take(observed.swaps.forward & np.isin(observed.swaps.rows, rows))
        steps = means_by(swaps.contrast, state_steps(observed, site, swaps), len(swaps.names))
    else:
        means = value_means(observed, observed.states(site), rows)
        first, second = observed.contrast_codes.T
        steps = means[second] - means[first]
    return steps if basis is None else steps @ basis


def part_within(subspace: Subspace, steps: Floats) -> Floats:
    """Project activation changes onto a subspace."""
    return steps @ to_floats(subspace.read) @ to_floats(subspace.write).T


def logits_under(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
    """`[runs, rows, tested outputs]`: the logits under each run's edits."""
    joint_edits = [run if isinstance(run, tuple) else (run,) for run in runs]
    raw = to_floats(runner.run(joint_edits, rows))
    for outputs in raw:
        check_finite(outputs, rows, observed.data, "The model's output under an edit")
    return observed.outputs.logits(raw)


def changes_under(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], rows: Indices) -> Floats:
    """`[runs, rows, tested outputs]`: the change in the logits under each run's edits."""
    return logits_under(runner, observed, runs, rows) - observed.logits[rows]


def patch_contrasts(
    runner: Runner, observed: ObservedStates, site: Site, swaps: Swaps, after: Floats
) -> list[Measured]:
    """Measure each contrast of a patch, using the same patch from the placebos as a noise reference."""
    placebo = placebo_logits(runner, observed, site, np.unique(swaps.rows))
    contrasts = observed.baseline.measure_contrasts(swaps, after, placebo)
    comparable = _are_aligned(observed, site, swaps)
    if comparable.all():
        return contrasts
    # Asymmetry between the two directions indicates a second pathway only on pairs that can be patched in full.
    corrected = []
    for measured, items in zip(contrasts, swaps.by_contrast().values(), strict=True):
        items = items[comparable[items]]
        corrected.append(_replace_asymmetry(observed, measured, swaps.take(items), after[items]))
    return corrected


def _replace_asymmetry(observed: ObservedStates, measured: Measured, swaps: Swaps, after: Floats) -> Measured:
    value = variance = np.zeros_like(measured.values["asymmetry"])
    if len(np.unique(observed.targets.group[swaps.rows])) >= MIN_PAIRS:
        part = observed.baseline.measure_contrast(swaps, after)
        value = part.values["asymmetry"]
        variance = part.variances["asymmetry"]
    values = measured.values | {"asymmetry": value}
    return replace(measured, values=values, variances=measured.variances | {"asymmetry": variance})


def _are_aligned(observed: ObservedStates, site: Site, swaps: Swaps) -> Flags:
    """Flag the swaps whose members align token for token at the site. A patch cannot insert or delete tokens."""
    if observed.model.at(site).positions == 1 or site.position in ("first", "last", "mask"):
        return np.ones(len(swaps), dtype=bool)
    if is_span(site):
        sizes = np.diff(observed.model.inputs.span(site, observed.rows))[:, 0]
        return have_equal_lengths(observed, swaps) & (sizes[swaps.rows] == sizes[swaps.towards])
    return have_equal_lengths(observed, swaps)


def have_equal_lengths(observed: ObservedStates, swaps: Swaps) -> Flags:
    lengths = observed.model.inputs.lengths
    return lengths[swaps.rows] == lengths[swaps.towards]


def matches_partner_output(observed: ObservedStates, site: Site, swaps: Swaps, after: Floats) -> bool:
    """Whether each patch reproduces the input swap. At an all-position site, pairs of unequal length are ignored."""
    errors = after - observed.logits[swaps.towards]
    if site.position in (None, "all"):
        errors = errors[_are_aligned(observed, site, swaps)]
    return observed.is_rounding(errors)


def state_changes(runner: Runner, observed: ObservedStates, site: Site) -> bool:
    """Whether the members of any pair differ at the site, at any position, by more than rounding error."""
    pairs = observed.swaps.take(observed.swaps.forward)
    states = observed.states(site)
    if abs(states[pairs.rows] - states[pairs.towards]).max() > RELATIVE_TOLERANCE * abs(states).max():
        return True
    if not (site.position in (None, "all") or is_span(site)) or observed.model.at(site).positions == 1:
        return False
    if is_span(site) or not have_equal_lengths(observed, pairs).all():
        return True

    # The means over positions agree, but differences could cancel in a mean, so compare each position.
    shapes = observed.model.inputs.shapes[pairs.rows]
    for shape in np.unique(shapes):
        same_shape = np.flatnonzero(shapes == shape)
        for start in range(0, len(same_shape), PAIRS_PER_BATCH):
            batch = pairs.take(same_shape[start : start + PAIRS_PER_BATCH])
            members = np.append(batch.rows, batch.towards)
            first, second = runner.capture([site], members, pool=False)[site].chunk(2)
            if (first - second).abs().max() > RELATIVE_TOLERANCE * first.abs().max():
                return True
    return False


def shift_contrasts(
    runner: Runner,
    observed: ObservedStates,
    site: Site,
    swaps: Swaps,
    after: Floats,
    rows: Indices,
    subspace: Subspace | None = None,
) -> list[Measured]:
    """Measure each contrast of a mean shift estimated from `rows`, including the bootstrap error of the shift."""
    sample = _sample_each_direction(observed, swaps)
    edits = resampled_shifts(observed, site, sample, rows, subspace, RESAMPLES)
    resampled = logits_under(runner, observed, edits, sample.rows)  # [1 + resamples, swaps, outputs]

    contrasts = []
    measured = observed.baseline.measure_contrasts(swaps, after)
    for contrast, items in zip(measured, sample.by_contrast().values(), strict=True):
        draws = [observed.baseline.pooled.swap_statistics(sample.take(items), logits[items]) for logits in resampled]
        contrasts.append(
            replace(contrast, edit_errors=_bootstrap_errors(draws), degrees=min(contrast.degrees, RESAMPLES))
        )
    return contrasts


def resampled_shifts(
    observed: ObservedStates, site: Site, swaps: Swaps, rows: Indices, subspace: Subspace | None, count: int
) -> list[Edit]:
    """Return the shift estimated from `rows`, then the shifts of `count` resamples. Every call draws the same ones."""
    states = observed.states(site)
    edits = []
    for drawn in (rows, *_bootstrap(observed, rows, count)):
        means = value_means(observed, states, drawn)
        edits.append(
            mean_shift_edit(observed, site, swaps, means if subspace is None else part_within(subspace, means))
        )
    return edits


def _sample_each_direction(observed: ObservedStates, swaps: Swaps) -> Swaps:
    rng = observed.rng("shift rows")
    count = int(np.clip(swaps.units // 16, MIN_RESAMPLED_ROWS, MAX_RESAMPLED_ROWS))
    directions = codes(2 * swaps.contrast + swaps.forward)
    drawn = [rng.permutation(np.flatnonzero(directions == code))[:count] for code in range(directions.max() + 1)]
    return swaps.take(np.concatenate(drawn))


def _bootstrap(observed: ObservedStates, rows: Indices, count: int) -> Iterator[Indices]:
    """Yield resamples of whole groups or, without groups, of rows within each combination of concept and label."""
    rng = observed.rng("shift bootstrap")
    has_groups = observed.examples.group is not None
    key = observed.targets.group if has_groups else observed.concept * len(observed.rows) + observed.targets.label
    key = codes(key[rows])
    members = np.split(rows[np.argsort(key, kind="stable")], np.cumsum(np.bincount(key))[:-1])
    for _ in range(count):
        if has_groups:
            yield np.concatenate([members[index] for index in rng.integers(len(members), size=len(members))])
        else:
            yield np.concatenate([rng.choice(cell, len(cell)) for cell in members])


def _bootstrap_errors(draws: list[Statistics]) -> Statistics:
    """Return each statistic's root mean square deviation from the first draw, which is the shift that was used."""
    errors = {}
    for name in draws[0]:
        values = np.array([draw[name][0] for draw in draws])
        if name.endswith("square"):
            values = np.sqrt(np.maximum(values, 0))
        errors[name] = np.sqrt(((values[1:] - values[0]) ** 2).mean(0))
    return errors
