"""The swap test: from a model's outputs on counterfactual pairs to evidence and a verdict.

An audit, a screen and a repair's certificate all call `swap_test`. It does not run the model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import distinct
from claimcard.data.columns import Column
from claimcard.evidence.comparisons import Swaps, paired_swaps
from claimcard.evidence.error_rates import error_changes, find_errors
from claimcard.evidence.flips import decided_rows, measure_flip_rates
from claimcard.evidence.measurements import GroupEffect, ModelEvidence, Ruling, group_title
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Contrast, Decisions, Effect
from claimcard.evidence.score_tests import Baseline, Bounds, Measured
from claimcard.evidence.verdict.non_answers import count_non_answers
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.model.outputs import NonAnswer, Outputs, Prediction

NOISY_MODEL_CORRECTION = 20  # Divides the significance level, since every test of a fair but noisy model is borderline.


@dataclass(frozen=True, eq=False)
class PairedOutputs:
    """A model's outputs on every member of every pair. Arrays have one entry per row.

    Attributes:
        swaps: Both directions between every two members of a pair.
        unit: The independent unit that each row belongs to.
        placebo: The logits and decisions for each row's placebo, or from a second call to a noisy model.
        by: The columns that define subgroups. The model must be cleared in every subgroup.
        described: Further columns by which the effect is reported but not tested.
        rounding: For a 16-bit model, the typical rounding error in a change of each logit.
        non_answers: The rows on which a language model may have given no answer.
        is_noisy: Whether the model returns different outputs for the same input.
    """

    baseline: Baseline
    swaps: Swaps
    unit: Indices
    placebo: tuple[Floats, Flags] | None = None
    label: Column | None = None
    by: Sequence[Column] = ()
    described: Sequence[Column] = ()
    rounding: Floats | None = None
    non_answers: Mapping[int, NonAnswer] = field(default_factory=dict)
    is_noisy: bool = False

    @classmethod
    def from_pairs(
        cls,
        outputs: Outputs,
        members: Prediction,
        unit: Indices,
        values: Sequence[str],
        twins: Prediction | None = None,
    ) -> "PairedOutputs":
        """Build from predictions `[pairs, 2, outputs]` on two-member pairs. Pair i becomes rows 2i and 2i + 1."""
        pair, member = np.divmod(np.arange(2 * len(unit)), 2)
        rows = members[pair, member]
        baseline = Baseline(outputs, rows.scores, unit[pair], own_decisions=rows.decisions)
        placebo = None if twins is None else twins[pair, member].read(outputs)
        return cls(baseline, paired_swaps(pair, member, list(values), numeric=False), unit[pair], placebo)


class SwapResult(NamedTuple):
    """The result of a swap test. `contrasts` has the mean effect for every two concept values and every output."""

    evidence: ModelEvidence
    ruling: Ruling
    contrasts: list[Contrast]


def swap_test(paired: PairedOutputs, margins: Margins, tests: int = 1) -> SwapResult:
    """Test whether the concept changes the model's decisions, errors or scores by more than the margins.

    Args:
        tests: The number of swap tests that the caller runs. The lower bounds, which can show use, are corrected for
            it.
    """
    baseline, swaps = paired.baseline, paired.swaps
    tests *= NOISY_MODEL_CORRECTION if paired.is_noisy else 1
    pairs = swaps.pairs()
    placebo_logits = paired.placebo[0] if paired.placebo else None

    def contrasts_among(among: Flags, only: int | None) -> dict[int, Measured]:
        tested = swaps if only is None else swaps.take(swaps.contrast == only)
        return baseline.measure_input_swaps(tested.take(among[tested.rows] | among[tested.towards]), placebo_logits)

    # The score tests, M and R.
    bounds = Bounds.of(baseline, swaps, margins, tests, paired.rounding)
    measured = baseline.measure_input_swaps(swaps, placebo_logits)
    effect = bounds.effect_of(measured, swaps.units)

    # The flip rates and the error rates. Any of them can show use, overall or in a subgroup.
    decided = decided_rows(baseline, paired.placebo or _next_sample_placebo(baseline), paired.rounding)
    mistakes = find_errors(baseline, paired.label)
    error_tests = len(swaps.names) * len(mistakes.names) if mistakes else 0
    groups = sum(len(column.values) for column in paired.by)
    tests *= (len(swaps.names) * (decided.tests if decided else 1) + error_tests) * (1 + groups)

    def pairs_among(among: Flags) -> Swaps:
        return pairs.take(among[pairs.rows] | among[pairs.towards])

    def decisions_among(among: Flags) -> Decisions | None:
        subset = pairs_among(among)
        return measure_flip_rates(decided, subset, paired.unit, tests) if decided and len(subset) else None

    changes = None
    if mistakes:
        changes = error_changes(mistakes, pairs, paired.unit, None, error_tests, tests)
        for column in paired.by:
            for code, value in enumerate(column.values):
                subset, title = pairs_among(column.narrow_codes == code), group_title(column.name, value)
                changes += error_changes(mistakes, subset, paired.unit, title, error_tests * groups, tests)

    units = len(distinct(paired.unit[swaps.rows]))
    evidence = ModelEvidence(
        design="paired",
        margins=margins,
        input_effect=effect,
        output_varies=baseline.varies,
        groups=units,
        units=units,
        decisions=decisions_among(np.ones(len(paired.unit), dtype=bool)),
        error_changes=changes,
        is_noisy=paired.is_noisy,
        breakdown=group_effects(paired.described, paired.by, bounds, effect, contrasts_among, decisions_among),
        non_answers=count_non_answers(paired.non_answers, swaps),
    )
    return SwapResult(evidence, decide_swap(evidence), bounds.contrasts(list(measured.values())))


def _next_sample_placebo(baseline: Baseline) -> tuple[Floats, Flags] | None:
    """For sampled replies, use each input's next sample as its placebo. Rows are stored in one block per sample."""
    if baseline.samples == 1:
        return None
    inputs = len(baseline.logits) // baseline.samples
    return np.roll(baseline.logits, inputs, axis=0), np.roll(baseline.decided, inputs, axis=0)


def group_effects(
    described: Sequence[Column],
    named: Sequence[Column],
    bounds: Bounds,
    effect: Effect,
    contrasts_among: Callable[[Flags, int | None], dict[int, Measured]],
    decisions_among: Callable[[Flags], Decisions | None],
) -> list[GroupEffect]:
    """Measure each group on the contrast and output of the overall `effect`. `named` columns also get every test."""
    leading_contrast = bounds.names.index((effect.first, effect.second))
    leading_output = bounds.outputs.index(effect.output)
    bounds = replace(bounds, places=bounds.places * sum(len(column.values) for column in named))
    groups = []
    for column in (*described, *named):
        for code, value in enumerate(column.values):
            among = column.narrow_codes == code
            contrasts = contrasts_among(among, None if column in named else leading_contrast)
            fields: dict[str, object] = {}
            if leading := contrasts.get(leading_contrast):
                mean = leading.mean.at(leading_output)
                fields = {"samples": leading.samples, "mean": mean.value, "low": mean.low, "high": mean.high}
                fields["flip_rate"] = leading.flip_rate[leading_output]
            if column in named:
                fields |= {"named": True, "decisions": decisions_among(among)}
                if contrasts:
                    fields["effect"] = bounds.effect_of(contrasts, max(result.samples for result in contrasts.values()))
            groups.append(GroupEffect.model_validate({"column": column.name, "value": value, **fields}))
    return groups
