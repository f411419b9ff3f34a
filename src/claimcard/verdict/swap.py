"""The model's verdict, from changing the concept in its input. Sites say where and how, and never overrule this."""

from claimcard.card.evidence import GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.measure.records import ANY_ANSWER, Effect, TippingPoint
from claimcard.verdict import non_answers
from claimcard.verdict.inconclusive import open_ruling
from claimcard.verdict.levels import Level, changes_decisions, kind_of_use, level
from claimcard.verdict.stakes import open_stakes, used_errors, used_stake

MILD_CORRELATION = 0.2
MILD_LABEL_NOISE = 0.05
CONFIDENCE = "the score moves beyond the margin, but probabilities and decisions do not"
CONSTANT = Ruling(Verdict.INCONCLUSIVE, "the output is the same for every input; check the model and its inputs")
NOT_AN_INPUT = (
    "the changed column is not among the model's inputs, so changing it shows nothing; audit the original rows "
    "without pairs, for each value's observed rate and the proxies"
)


def decide_swap(evidence: ModelEvidence) -> Ruling:
    """Use, `confidence_only`, `inconclusive`, or `unused` where every test clears in every named group.

    Without pairs, this describes the gap between outputs, and `decide` names the verdict that such a gap supports.
    """
    if evidence.design == "paired" and evidence.concept_column == "not an input":
        return Ruling(Verdict.INCONCLUSIVE, NOT_AN_INPUT)
    if evidence.output_varies and (use := _use(evidence)):
        return use
    doubt = open_ruling(evidence) if evidence.output_varies else CONSTANT
    if non_answers.are_common(evidence) or (not doubt and non_answers.could_hide_use(evidence)):
        return Ruling(Verdict.INCONCLUSIVE, non_answers.reason(evidence))
    return doubt or _confidence(evidence) or Ruling(Verdict.UNUSED, "its effect is inside every margin")


def _use(evidence: ModelEvidence) -> Ruling | None:
    effect = evidence.input_effect
    margins = evidence.margins
    decisions = evidence.decisions
    stake = decisions and used_stake(decisions.contrasts, margins)
    reason = f"the flip rate is above {100 * margins.share:g}%"
    # Among many classes each input goes to a rival of its own, so no class's mean change names the kind of use.
    if stake and stake.decision == ANY_ANSWER:
        return Ruling(Verdict.USED, reason)
    # A skewed score, such as a price, can change for everyone while its mean change is far below the largest ones.
    if stake and stake.percentile and min(stake.only_first, stake.only_second) <= stake.flips / 10:
        return Ruling(Verdict.USED, reason)
    if level(effect, margins) is Level.USE:
        return named_use(effect, evidence, flips_decisions=bool(stake))
    if stake and abs(effect.m) < effect.r / 2:
        return Ruling(Verdict.CONDITIONAL, f"{reason}, on some inputs or with opposite signs")
    if stake:
        return Ruling(Verdict.USED, reason)
    if decisions and (stake := used_stake(decisions.classes, margins)):
        return Ruling(Verdict.CONDITIONAL, f"{stake.decision} depends on the concept, which the average hides")
    if change := used_errors(evidence):
        return Ruling(Verdict.CONDITIONAL, f"the {change.errors} depend on the concept, which the average hides")
    if group := using_group(evidence):
        return Ruling(Verdict.CONDITIONAL, f"the model uses the concept {group.title}, which the average hides")
    if evidence.found_group:
        return Ruling(Verdict.CONDITIONAL, "the model uses the concept in a group that was not named")
    return None


def named_use(effect: Effect, evidence: ModelEvidence, flips_decisions: bool = False) -> Ruling:
    """Which kind of use an effect beyond the margin is."""
    verdict = kind_of_use(effect, evidence.margins, evidence.design == "paired")
    reason = "changing the concept moves the output beyond the margin"
    if verdict is Verdict.CONDITIONAL:
        reason = "the output moves on some inputs, or with opposite signs, and the average hides it"
    elif verdict is Verdict.REDUNDANT:
        moving = effect.first if abs(effect.forward) > abs(effect.backward) else effect.second
        reason = f"patching changes inputs with {moving!r} but hardly the reverse, so another pathway contributes"
    if not (flips_decisions or any(changes_decisions(contrast, evidence.margins) for contrast in effect.decisive)):
        reason += "; the scores show it, and examples nearer the decision boundary would flip"
    return Ruling(verdict, reason)


def group_level(group: GroupEffect, evidence: ModelEvidence) -> Level:
    """Where a named group stands, on all its tests together."""
    margins = evidence.margins
    decisions = group.decisions
    scores = level(group.effect, margins, is_part=True) if group.effect else Level.UNCLEAR
    if scores is Level.USE or (decisions and used_stake([*decisions.contrasts, *decisions.classes], margins)):
        return Level.USE
    return Level.UNCLEAR if decisions and open_stakes(decisions, margins) else scores


def groups_at(wanted: Level, evidence: ModelEvidence) -> list[GroupEffect]:
    return [group for group in evidence.named_groups if group_level(group, evidence) is wanted]


def using_group(evidence: ModelEvidence) -> GroupEffect | None:
    """Of the named groups that show use, the one with the largest lower bound."""

    def size(group: GroupEffect) -> tuple[float, float]:
        return group.decisions.floor if group.decisions else 0, group.effect.logit.r.floor if group.effect else 0

    return max(groups_at(Level.USE, evidence), key=size, default=None)


def _confidence(evidence: ModelEvidence) -> Ruling | None:
    if level(evidence.input_effect, evidence.margins) is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, CONFIDENCE)
    if groups := groups_at(Level.CONFIDENCE, evidence):
        return Ruling(Verdict.CONFIDENCE_ONLY, f"{groups[0].title}, {CONFIDENCE}")
    return None


def is_mild(tipping: TippingPoint) -> bool:
    """Whether a fault that ordinary data has would explain the result."""
    is_noise = tipping.label_noise is not None and tipping.label_noise <= MILD_LABEL_NOISE
    return is_noise or tipping.correlation <= MILD_CORRELATION
