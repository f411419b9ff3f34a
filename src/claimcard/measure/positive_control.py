"""Could an edit at this site move the output at all? Otherwise a null there shows nothing.

The last layer's state at a middle token can decode perfectly, and be unable to reach the output.
"""

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Add, Patch
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import shuffle_within
from claimcard.geometry.fits import mean_weights
from claimcard.measure.interventions import changes_under
from claimcard.measure.observed import Observed
from claimcard.models.runner import Runner

CONTROL_ROWS = 256


def control_rows(observed: Observed) -> Indices:
    return np.sort(observed.rng("control rows").permutation(observed.rows)[:CONTROL_ROWS])


def random_donors(observed: Observed, site: Site, rows: Indices) -> Indices:
    """Another of the rows for each. A whole site takes its donor among inputs of the same size."""
    sizes = observed.model.inputs.shapes[rows] if needs_equal_sizes(site) else np.zeros_like(rows)
    return rows[shuffle_within(sizes, observed.rng("donors"))]


def random_donor_changes(runner: Runner, observed: Observed, rows: Indices) -> Floats:
    """`[sites, rows, outputs]`: the change when a stranger's state is put at each site."""
    edits = [Patch(site, donors=random_donors(observed, site, rows)) for site in observed.sites]
    with progress.stage("Running the positive control"):
        changes = changes_under(runner, observed, edits, rows)
    return np.array([0 * change if observed.is_rounding(change) else change for change in changes])


def label_shift_changes(runner: Runner, observed: Observed, rows: Indices) -> Floats:
    """Without pairs: the change when each state is shifted to another label, as the concept is to another value."""
    label = observed.targets.label
    labels = label.max() + 1
    weights = mean_weights(np.eye(labels)[label], observed.concept)
    other_label = (label[rows] + observed.rng("labels").integers(1, labels, len(rows))) % labels
    edits = []
    for site in observed.sites:
        means = weights @ observed.states(site)
        edits.append(Add(site, means[other_label] - means[label[rows]]))
    with progress.stage("Running the positive control"):
        return changes_under(runner, observed, edits, rows)


def gives_donors_output(observed: Observed, site: Site, rows: Indices, change: Floats) -> bool:
    """Whether the strangers' states moved the output, and all the way to the strangers' own."""
    rows_that_moved = (abs(change) > 10 * observed.rounding).any(1).sum()
    donors_logits = observed.logits[random_donors(observed, site, rows)]
    return bool(rows_that_moved >= 3) and observed.is_rounding(observed.logits[rows] + change - donors_logits)
