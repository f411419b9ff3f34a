"""Could an edit at this site move the output at all? Otherwise a null there shows nothing.

The last layer's state at a middle token can decode perfectly, and be unable to reach the output.
"""

from typing import NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Add, Patch
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import shuffle_within
from claimcard.geometry.fits import mean_weights
from claimcard.measure.interventions import changes_under
from claimcard.measure.records import Movement
from claimcard.measure.states import ObservedStates
from claimcard.models.runner import Runner


class Control(NamedTuple):
    """How far an edit at a site can move the output, and whether a stranger's state takes it to the stranger's own."""

    movement: Movement
    gives_donors_output: bool


def control_rows(observed: ObservedStates, count: int | None = None) -> Indices:
    count = count or observed.effort.control_rows[-1]
    return np.sort(observed.rng("control rows").permutation(observed.rows)[:count])


def positive_controls(runner: Runner, observed: ObservedStates, sites: list[Site], look: int) -> dict[Site, Control]:
    looks = observed.effort.control_rows
    rows = control_rows(observed, looks[look])
    changes = donor_changes = random_donor_changes(runner, observed, sites, rows)
    if not observed.is_paired and observed.targets.label.max():
        changes = label_shift_changes(runner, observed, sites, rows)
    controls = {}
    for site, change, donor_change in zip(sites, changes, donor_changes, strict=True):
        movement = observed.baseline.movement(rows, change, len(observed.sites) * len(looks))
        controls[site] = Control(movement, gives_donors_output(observed, site, rows, donor_change))
    return controls


def needs_more_rows(observed: ObservedStates, movement: Movement) -> bool:
    """Whether more rows are there to be run, and are likely to show that the margin is passed."""
    margin = observed.bounds.margins.in_sigmas(movement.sigma)[1]
    return bool(movement.floor <= margin < movement.value) and movement.rows != len(control_rows(observed))


def random_donors(observed: ObservedStates, site: Site, rows: Indices) -> Indices:
    """Another of the rows for each. A whole site takes its donor among inputs of the same size."""
    sizes = observed.model.inputs.shapes[rows] if needs_equal_sizes(site) else np.zeros_like(rows)
    return rows[shuffle_within(sizes, observed.rng("donors"))]


def random_donor_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """`[sites, rows, outputs]`: the change when a stranger's state is put at each site."""
    edits = [Patch(site, donors=random_donors(observed, site, rows)) for site in sites]
    with progress.stage("Running the positive control"):
        changes = changes_under(runner, observed, edits, rows)
    return np.array([0 * change if observed.is_rounding(change) else change for change in changes])


def label_shift_changes(runner: Runner, observed: ObservedStates, sites: list[Site], rows: Indices) -> Floats:
    """Without pairs: the change when each state is shifted to another label, as the concept is to another value."""
    label = observed.targets.label
    labels = label.max() + 1
    weights = mean_weights(np.eye(labels)[label], observed.concept)
    other_label = (label[rows] + observed.rng("labels").integers(1, labels, len(rows))) % labels
    edits = []
    for site in sites:
        means = weights @ observed.states(site)
        edits.append(Add(site, means[other_label] - means[label[rows]]))
    with progress.stage("Running the positive control"):
        return changes_under(runner, observed, edits, rows)


def gives_donors_output(observed: ObservedStates, site: Site, rows: Indices, change: Floats) -> bool:
    """Whether the strangers' states moved the output, and all the way to the strangers' own."""
    rows_that_moved = (abs(change) > 10 * observed.rounding).any(1).sum()
    donors_logits = observed.logits[random_donors(observed, site, rows)]
    return bool(rows_that_moved >= 3) and observed.is_rounding(observed.logits[rows] + change - donors_logits)
