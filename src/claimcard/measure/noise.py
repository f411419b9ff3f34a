"""How much of a change between two outputs can be rounding, in a model of 16 bits."""

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.outputs import Outputs
from claimcard.measure.swaps import Swaps
from claimcard.models.observation import HALF_PRECISION, ModelFacts, OutputRunner
from claimcard.models.predictors.runner import spread_rows

COMPARED_PAIRS = 32


def rounding_noise(
    runner: OutputRunner, model: ModelFacts, outputs: Outputs, raw: Floats, pairs: Swaps | None
) -> Floats | None:
    """`[tested outputs]`: the root mean square error of a change of logit, beside the same weights run in float32.

    None for a model of more bits, and for written replies, whose scores do not move by degrees.
    """
    if model.dtype not in HALF_PRECISION or model.subject.interface.judge:
        return None
    rows = spread_rows(len(raw), 2 * COMPARED_PAIRS)
    if pairs is not None:
        chosen = spread_rows(len(pairs), COMPARED_PAIRS)
        rows = np.unique([pairs.rows[chosen], pairs.towards[chosen]])
    exact = runner.in_float32(rows)
    if exact is None:  # It could not be measured, so allow for one step of the outputs' own size.
        return np.full(len(outputs.tested), model.epsilon * abs(outputs.logits(raw)).max())
    errors = outputs.logits(raw[rows]) - outputs.logits(exact)
    # A change has the errors of two passes. What all rows share cancels in it.
    return np.sqrt(2) * errors.std(0, ddof=1)
