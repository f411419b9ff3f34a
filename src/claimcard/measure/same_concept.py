"""Swaps between inputs that share the concept's value and differ otherwise. A concept's own subspace ignores them."""

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.site import Site, needs_equal_sizes
from claimcard.core.stats import codes
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps

QUANTILES = 16  # A number has the same value, for this purpose, within one of so many equal parts.


def same_concept_swaps(observed: ObservedStates, site: Site, rows: Indices, most: int) -> Swaps:
    """Up to so many of these rows, each with another of them as its donor."""
    stratum = observed.examples.concept.codes[rows]
    if observed.examples.numeric:
        numbers = observed.targets.values[rows, 0]
        stratum = np.digitize(numbers, np.quantile(numbers, np.linspace(0, 1, QUANTILES + 1)[1:-1]))
    if needs_equal_sizes(site):
        stratum = codes(stratum + (stratum.max() + 1) * observed.model.inputs.shapes[rows])

    rng = observed.rng("same concept")
    donors = rows.copy()
    for value in np.unique(stratum):
        ring = rng.permutation(np.flatnonzero(stratum == value))
        donors[ring] = rows[np.roll(ring, 1)]
    kept = np.sort(rng.permutation(np.flatnonzero(donors != rows))[:most])
    contrast = np.zeros(len(kept), dtype=np.intp)
    return Swaps(rows[kept], donors[kept], contrast, contrast == 0, kept, [("a value", "the same value")])
