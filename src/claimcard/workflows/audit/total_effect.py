"""The effect of changing the concept in the input, overall and within groups. It needs no further model calls.

This is the total effect, T, of causal mediation analysis. A card stores it as `input_effect`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags
from claimcard.core.stats import distinct
from claimcard.data.columns import Column, fold
from claimcard.evidence.design import compared_values
from claimcard.evidence.measurements import ModelEvidence, Scoring
from claimcard.evidence.observed import Observed
from claimcard.evidence.ranking import describe_ranking
from claimcard.evidence.records import Contrast, ContrastEffect, TippingPoint
from claimcard.evidence.subgroups import discover_subgroup, subgroup_rows, subgroup_swaps
from claimcard.evidence.swap_test import PairedOutputs, group_effects, swap_test
from claimcard.evidence.unpaired import input_contrasts, output_gaps, tipping_point
from claimcard.evidence.verdict.levels import Level, effect_level, exceeds_margin, flip_rate_showing_use, shows_use
from claimcard.evidence.verdict.non_answers import count_non_answers
from claimcard.evidence.verdict.rule import (
    MILD_CORRELATION,
    MILD_LABEL_NOISE,
    decide_swap,
    group_showing_use,
    groups_at_level,
)
from claimcard.model.input_columns import drops_columns
from claimcard.model.runner import endpoint_of, truncated_by_predictor

ROUNDING_TOLERANCE = 1e-9  # In σ.


@dataclass(frozen=True, eq=False)
class TotalEffect:
    """The evidence on the model as a whole, and a summary of every contrast.

    `focus` marks the swaps that the verdict is based on: those of a group that shows use, or else all of them.
    """

    evidence: ModelEvidence
    contrasts: list[Contrast]
    focus: Flags


def total_effect(observed: Observed) -> TotalEffect:
    evidence, contrasts = _paired_evidence(observed) if observed.is_paired else _unpaired_evidence(observed)
    examples = observed.examples
    unit_column = examples.group or examples.pair
    facts: dict[str, Any] = {
        "groups": len(distinct(unit_column.narrow_codes[observed.swaps.rows])) if unit_column else len(examples),
        "concept_column": _concept_column(observed),
        "scoring": _scoring(observed),
        "truncated_rows": _truncated_rows(observed),
        "truncated_replies": _truncated_replies(observed),
    }
    if examples.candidates:
        facts["ranking"] = describe_ranking(examples, observed.decided[:, 0], observed.units, observed.outputs.point)
    evidence = evidence.model_copy(update=facts)

    # If only a named group shows use, the sites and the examples on the card should be about that group.
    group = None if _shows_use_overall(evidence) else group_showing_use(evidence)
    focus = subgroup_swaps(observed, group)

    # Without pairs, test whether confounding could explain the result. With pairs, search for use in an unnamed group
    # before clearing the model.
    if not observed.is_paired:
        evidence = evidence.model_copy(update={"tipping_point": _tipping_point(observed, evidence)})
    elif not decide_swap(evidence).shows_use and (found := discover_subgroup(observed)):
        found_group, focus = found
        evidence = evidence.model_copy(update={"found_group": found_group})
    return TotalEffect(evidence, contrasts, focus)


def _labels(observed: Observed) -> list[Column]:
    return [column for column in observed.columns() if column not in observed.examples.by]


def _paired_evidence(observed: Observed) -> tuple[ModelEvidence, list[Contrast]]:
    paired = PairedOutputs(
        observed.baseline,
        observed.swaps,
        observed.units,
        observed.placebo,
        label=observed.examples.label,
        by=observed.examples.by,
        described=_labels(observed),
        rounding=observed.bounds.noise,
        non_answers=observed.outputs.non_answers,
        is_noisy=observed.is_noisy,
    )
    evidence, _, contrasts = swap_test(paired, observed.bounds.margins)
    return evidence, contrasts


def _unpaired_evidence(observed: Observed) -> tuple[ModelEvidence, list[Contrast]]:
    """Without pairs: measure the gaps between the concept values' outputs, within labels."""
    measured = input_contrasts(observed)
    bounds = replace(observed.bounds, places=1)
    effect = bounds.effect_of(measured, observed.swaps.units)
    gaps = partial(output_gaps, observed)
    units = len(distinct(observed.units))
    evidence = ModelEvidence(
        design="unpaired",
        margins=bounds.margins,
        input_effect=effect,
        output_varies=observed.baseline.varies,
        groups=units,
        units=units,
        breakdown=group_effects(_labels(observed), observed.examples.by, bounds, effect, gaps, lambda _: None),
        non_answers=count_non_answers(observed.outputs.non_answers, observed.swaps),
        is_noisy=observed.is_noisy,
    )
    return evidence, observed.bounds.contrasts(list(measured.values()))


def _concept_column(observed: Observed) -> str | None:
    """Detect a concept column that never reaches the model, or that changes none of its outputs. Otherwise None."""
    examples = observed.examples
    if examples.recorded:
        return None
    swaps = observed.swaps
    columns = set(map(fold, examples.concept_columns))
    if not observed.is_paired:
        is_missing = columns and not (examples.inputs.is_text or columns & set(map(fold, examples.input_names)))
        return "not an input" if is_missing else None
    if examples.whole_rows:  # Columns that change with the concept may still reach the model.
        keys = examples.inputs.keys()
        if (keys[swaps.rows] == keys[swaps.towards]).all():
            return "not an input"
    is_column = examples.inputs.kind == "table" or bool(examples.original_values)
    # A forest that sums its trees on several threads can differ in the last bit between calls.
    change = observed.logits[swaps.towards] - observed.logits[swaps.rows]
    if not is_column or (abs(change) > ROUNDING_TOLERANCE * observed.sigma).any():
        return None
    if (
        observed.baseline.has_own_decisions
        and (observed.decided[swaps.rows] != observed.decided[swaps.towards]).mean() > 1e-3
    ):
        return None
    if examples.inputs.kind == "table":
        first, second = (examples.inputs.items.take(rows[:1000]).frame for rows in (swaps.rows, swaps.towards))
        columns = {fold(str(name)) for name in first if not first[name].equals(second[name])}
    return "not an input" if drops_columns(observed.model.subject.interface, examples.inputs, columns) else "no effect"


def _scoring(observed: Observed) -> Scoring:
    outputs = observed.outputs
    point = outputs.point
    decided_by = "the largest output" if outputs.exclusive else "a probability above 0.5"
    if point.within:
        decided_by = f"the top {point.top:g} of each {point.within!r}"
    elif point.is_given:
        decided_by = f"the top {100 * point.top:g}% of scores" if point.top else f"a threshold of {point.threshold:g}"
    elif observed.baseline.has_own_decisions:
        decided_by = "the reply" if endpoint_of(observed.model.subject.interface) else "the model's own predict"
    elif observed.examples.recorded and observed.baseline.is_decision:
        decided_by = "the recorded output"
    return Scoring(
        positive_class=outputs.names[outputs.positive] if outputs.is_binary else None,
        scale=outputs.scale or ("the model's output values" if outputs.kind == "value" else "probabilities"),
        decided_by=decided_by if outputs.decides else None,
    )


def _truncated_rows(observed: Observed) -> int:
    subject = observed.model.subject
    if subject.is_predictor:
        return truncated_by_predictor(subject.interface, observed.examples.inputs)
    tokens = observed.model.inputs.tokens or []
    return sum(row.is_cut for row in tokens[: len(observed.rows)]) // observed.data.samples


def _truncated_replies(observed: Observed) -> int:
    interface = observed.model.subject.interface
    judge = endpoint._reader.judge if (endpoint := endpoint_of(interface)) else interface.judge
    return sum(map(judge.truncates, observed.model.replies(observed.rows.tolist()))) if judge else 0


def _shows_use_overall(evidence: ModelEvidence) -> bool:
    rates = [*evidence.decisions.contrasts, *evidence.decisions.classes] if evidence.decisions else []
    return effect_level(evidence.input_effect, evidence.margins) is Level.USE or bool(
        flip_rate_showing_use(rates, evidence.margins)
    )


def _tipping_point(observed: Observed, evidence: ModelEvidence) -> TippingPoint | None:
    """Return the tipping point of the most robust contrast among those that exceed a margin."""
    margins = evidence.margins
    for target_level in (Level.USE, Level.CONFIDENCE):
        parts = [(group.effect, group) for group in groups_at_level(target_level, evidence) if group.effect]
        points = []
        for effect, group in (
            [(evidence.input_effect, None)] if effect_level(evidence.input_effect, margins) is target_level else parts
        ):
            for contrast in effect.decisive:
                changes_confidence = target_level is Level.CONFIDENCE and exceeds_margin(
                    contrast.logit, contrast, margins
                )
                if changes_confidence or shows_use(contrast, margins):
                    points.append(_tipping_among(observed, contrast, subgroup_rows(observed, group)))
        if points:
            return max(points, key=_robustness)
    return None


def _tipping_among(observed: Observed, contrast: ContrastEffect, among: Flags) -> TippingPoint:
    concept, values = compared_values(observed.examples, observed.targets)
    label = observed.targets.label
    is_first = among & (concept == values.index(contrast.first))
    is_second = among & (concept == values.index(contrast.second))
    shared_labels = np.intersect1d(label[is_first], label[is_second])
    rows = np.flatnonzero((is_first | is_second) & np.isin(label, shared_labels))
    output = observed.logits[rows, observed.outputs.tested.index(contrast.output)]
    return tipping_point(contrast, output, is_second[rows], observed.targets.take(rows))


def _robustness(point: TippingPoint) -> float:
    """Return the tipping point as a multiple of mild confounding or mild label noise, whichever is smaller."""
    noise = np.inf if point.label_noise is None else point.label_noise
    return min(point.correlation / MILD_CORRELATION, noise / MILD_LABEL_NOISE)
