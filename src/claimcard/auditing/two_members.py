"""The evidence on pairs of two members, from their outputs alone. A screen and a repair judge many sets of those."""

from collections.abc import Mapping

import numpy as np

from claimcard.auditing.non_answers import non_answers_among
from claimcard.card.evidence import ModelEvidence
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.margins import Margins
from claimcard.core.outputs import NonAnswer, Outputs
from claimcard.measure.baseline import Baseline
from claimcard.measure.bounds import Bounds
from claimcard.measure.decisions import decisions_of
from claimcard.measure.observed import leading_outputs
from claimcard.measure.swaps import within_pairs


def evidence_on_pairs(
    outputs: Outputs,
    raw: Floats,
    twins: Floats | None,
    group: Indices,
    values: tuple[str, str],
    margins: Margins,
    tests: int,
    non_answers: Mapping[int, NonAnswer] | None = None,
    own_decisions: Flags | None = None,
) -> ModelEvidence:
    """`raw` and `twins` are `[pairs, 2, outputs]`. Bounds that can show use allow for so many such `tests`.

    `non_answers` is by member, where pair i has the members 2i and 2i + 1.
    """
    count = len(raw)
    member_group = np.repeat(group, 2)
    swaps = within_pairs(np.repeat(np.arange(count), 2), np.tile([0, 1], count), list(values), numeric=False)
    own = None if own_decisions is None else own_decisions.reshape(2 * count, -1)
    baseline = Baseline(outputs, raw.reshape(2 * count, -1), member_group, own_decisions=own)
    twin_logits = None if twins is None else outputs.logits(twins.reshape(2 * count, -1))
    leading = leading_outputs(outputs, baseline.logits, swaps)
    bounds = Bounds(swaps.names, outputs.tested, baseline.sigma[0], margins, tests, leading)
    measured = baseline.of_swapped_inputs(swaps, twin_logits)
    decisions = None
    if outputs.decides:
        decisions = decisions_of(baseline, twin_logits, swaps.take(swaps.forward), member_group, tests)
    return ModelEvidence(
        design="paired",
        margins=margins,
        input_effect=bounds.effect([measured], count),
        output_varies=baseline.varies,
        groups=len(np.unique(group)),
        breakdown=[],
        decisions=decisions,
        non_answers=non_answers_among(non_answers or {}, swaps),
    )
