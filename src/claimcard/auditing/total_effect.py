"""What changing the concept in the input does, overall and in groups. It needs no further run of the model.

This is the total effect, T, of causal mediation analysis. A card stores it as `input_effect`.
"""

from dataclasses import dataclass

import numpy as np

from claimcard.auditing.groups import breakdown, rows_of, unnamed_group
from claimcard.auditing.non_answers import non_answers_among
from claimcard.card.evidence import ModelEvidence, Scoring
from claimcard.core.arrays import Flags
from claimcard.measure.design import compared_values
from claimcard.measure.input_effect import decisions_among, effect_of, input_contrasts
from claimcard.measure.observed import Observed
from claimcard.measure.records import Contrast, ContrastEffect, TippingPoint
from claimcard.measure.tipping import tipping_point
from claimcard.models.predictors.runner import truncated_by_predictor
from claimcard.models.subject import is_predictor
from claimcard.verdict.levels import Level, beyond, level, shows_use
from claimcard.verdict.stakes import used_stake
from claimcard.verdict.swap import MILD_CORRELATION, MILD_LABEL_NOISE, decide_swap, groups_at, using_group


@dataclass(frozen=True, eq=False)
class TotalEffect:
    """The evidence on the model as a whole, and every contrast in brief.

    `focus` marks the swaps that the verdict rests on: those of a group that shows use, or else all of them.
    """

    evidence: ModelEvidence
    contrasts: list[Contrast]
    focus: Flags


def total_effect(observed: Observed) -> TotalEffect:
    measured = input_contrasts(observed)
    effect = effect_of(observed, measured, observed.swaps.units)
    evidence = ModelEvidence(
        design=observed.design,
        margins=observed.bounds.margins,
        input_effect=effect,
        output_varies=observed.baseline.varies,
        groups=len(np.unique(observed.targets.group[observed.swaps.rows])),
        breakdown=breakdown(observed, effect),
        decisions=decisions_among(observed),
        non_answers=non_answers_among(observed.outputs.non_answers, observed.swaps),
        scoring=_scoring(observed),
        truncated_rows=_truncated_rows(observed),
        truncated_replies=_truncated_replies(observed),
    )
    # If only a named group shows use, the sites and the examples on the card should be about that group.
    group = None if _whole_shows_use(evidence) else using_group(evidence)
    focus = rows_of(observed, group)[observed.anchors(observed.swaps)]

    # Before use is claimed without pairs, ask what else would explain it. Before a clearance, search for hidden use.
    if not observed.is_paired:
        evidence = evidence.model_copy(update={"tipping_point": _tipping_point(observed, evidence)})
    elif not decide_swap(evidence).shows_use and (found := unnamed_group(observed)):
        found_group, focus = found
        evidence = evidence.model_copy(update={"found_group": found_group})
    return TotalEffect(evidence, observed.bounds.contrasts(list(measured.values())), focus)


def _scoring(observed: Observed) -> Scoring:
    outputs = observed.outputs
    point = outputs.point
    decided_by = "the largest output" if outputs.exclusive else "a probability above 0.5"
    if point.is_given:
        decided_by = f"the top {100 * point.top:g}% of scores" if point.top else f"a threshold of {point.threshold:g}"
    elif observed.baseline.has_own_decisions:
        decided_by = "the model's own predict"
    return Scoring(
        positive_class=outputs.names[outputs.positive] if outputs.is_binary else None,
        scale=outputs.scale or ("the model's output values" if outputs.kind == "value" else "probabilities"),
        decided_by=decided_by if outputs.decides else None,
    )


def _truncated_rows(observed: Observed) -> int:
    subject = observed.model.subject
    if is_predictor(subject):
        return truncated_by_predictor(subject.interface, observed.examples.inputs)
    tokens = observed.model.inputs.tokens or []
    return sum(row.is_cut for row in tokens[: len(observed.rows)]) // observed.data.samples


def _truncated_replies(observed: Observed) -> int:
    judge = observed.model.subject.interface.judge
    return sum(map(judge.truncates, observed.model.replies(observed.rows.tolist()))) if judge else 0


def _whole_shows_use(evidence: ModelEvidence) -> bool:
    stakes = [*evidence.decisions.contrasts, *evidence.decisions.classes] if evidence.decisions else []
    return level(evidence.input_effect, evidence.margins) is Level.USE or bool(used_stake(stakes, evidence.margins))


def _tipping_point(observed: Observed, evidence: ModelEvidence) -> TippingPoint | None:
    """Of the contrasts that pass a margin, that of the one which is hardest to explain away."""
    margins = evidence.margins
    for wanted in (Level.USE, Level.CONFIDENCE):
        parts = [(group.effect, group) for group in groups_at(wanted, evidence) if group.effect]
        points = []
        for effect, group in (
            [(evidence.input_effect, None)] if level(evidence.input_effect, margins) is wanted else parts
        ):
            for contrast in effect.decisive:
                moves_confidence = wanted is Level.CONFIDENCE and beyond(contrast.logit, contrast, margins)
                if moves_confidence or shows_use(contrast, margins):
                    points.append(_tipping_among(observed, contrast, rows_of(observed, group)))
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
    """How many times larger than a mild fault the least explanation is."""
    noise = np.inf if point.label_noise is None else point.label_noise
    return min(point.correlation / MILD_CORRELATION, noise / MILD_LABEL_NOISE)
