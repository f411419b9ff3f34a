"""Changing the concept inside the model, and reading what that does to the outputs.

With pairs this is activation patching: a row gets its partner's state. Without pairs, a row's state is shifted by the
difference between the concept's mean states, taken within labels so that the shift does not carry the task.
"""

from collections.abc import Sequence

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Add, Edit, Patch, Run
from claimcard.core.site import Site, is_span
from claimcard.core.stats import means_by
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import mean_weights
from claimcard.measure.observed import check_finite
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner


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
