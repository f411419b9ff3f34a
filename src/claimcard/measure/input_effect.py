"""T, the total effect: what changing the concept in the input does. It comes from the unedited pass alone."""

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.measure.baseline import Measured
from claimcard.measure.observed import Observed
from claimcard.measure.output_gap import output_gap


def swapped_logits(observed: Observed) -> Floats:
    """With pairs: `[swaps, outputs]`, the logits after each swap, which are simply the partner's."""
    return observed.logits[observed.swaps.towards]


def input_contrasts(observed: Observed) -> dict[int, Measured]:
    if observed.is_paired:
        return observed.baseline.of_swapped_inputs(observed.swaps, observed.twins)
    return output_gaps(observed, np.ones(len(observed.rows), dtype=bool))


def output_gaps(observed: Observed, among: Flags, only: int | None = None) -> dict[int, Measured]:
    """Without pairs: each contrast, or `only` one, on the marked rows. Those with too few groups are left out."""
    contrasts = range(len(observed.swaps.names)) if only is None else [only]
    return {contrast: gap for contrast in contrasts if (gap := output_gap(observed, contrast, among)) is not None}
