"""The model's verdict, from swapping the concept in its input. Sites say where and how, and never overrule this."""

from claimcard.card.evidence import GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.measure.records import ANY_ANSWER, Effect, TippingPoint
from claimcard.verdict import inconclusive, non_answers
from claimcard.verdict.levels import Level, changes_decisions, kind_of_use, level
from claimcard.verdict.stakes import is_small, misses_the_threshold, open_stake, used_stake

FEWEST_IN_GROUP = 30
MILD_CORRELATION = 0.2
MILD_LABEL_NOISE = 0.05
CONFIDENCE = "the score moves beyond the margin, and probabilities and decisions do not"


def decide_swap(evidence: ModelEvidence) -> Ruling:
    """Use, `confidence_only`, `inconclusive`, or `unused` where every scale and every group is inside its margin."""
    ruling = _by_the_effect(evidence)
    if ruling.shows_use:
        return ruling
    would_clear = ruling.verdict is not Verdict.INCONCLUSIVE
    if non_answers.are_common(evidence) or (would_clear and non_answers.could_hide_use(evidence)):
        return Ruling(Verdict.INCONCLUSIVE, non_answers.reason(evidence))
    return ruling


def _by_the_effect(evidence: ModelEvidence) -> Ruling:
    if not evidence.output_varies:
        return Ruling(Verdict.INCONCLUSIVE, "the output is the same for every input; check the model and its inputs")
    ruling = _use(evidence) or _open_question(evidence) or _confidence(evidence)
    if ruling is None:
        return Ruling(Verdict.UNUSED, "its effect is inside every margin")
    if evidence.tipping_point and is_mild(evidence.tipping_point) and ruling.verdict is not Verdict.INCONCLUSIVE:
        return Ruling(Verdict.INCONCLUSIVE, _explained_away(evidence.tipping_point))
    return ruling


def _use(evidence: ModelEvidence) -> Ruling | None:
    effect = evidence.input_effect
    margins = evidence.margins
    decisions = evidence.decisions
    stake = decisions and used_stake(decisions.contrasts, margins)
    reason = f"over {100 * margins.share:g}% of the decisions at stake depend on the concept"
    if stake and stake.decision == ANY_ANSWER:
        # Among many classes each input goes to a rival of its own, so one class's mean change names no kind of use.
        return Ruling(Verdict.USED, reason)
    if level(effect, margins) is Level.USE:
        return named_use(effect, evidence, flips_decisions=bool(stake))
    if stake and abs(effect.m) < effect.r / 2:
        return Ruling(Verdict.CONDITIONAL, f"{reason}, on some inputs or with opposite signs")
    if stake:
        return Ruling(Verdict.USED, reason)
    if decisions and (stake := used_stake(decisions.classes, margins)):
        return Ruling(Verdict.CONDITIONAL, f"{stake.decision} depends on the concept, which the whole hides")
    if group := using_group(evidence):
        return Ruling(Verdict.CONDITIONAL, f"the model uses the concept {group.title}, which the whole hides")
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
        reason = f"the patch moves runs of {moving!r} and hardly the reverse, so another pathway shares the work"
    if not (flips_decisions or any(changes_decisions(contrast, evidence.margins) for contrast in effect.decisive)):
        reason += "; it is shown on the scores, and examples nearer the boundary would flip"
    return Ruling(verdict, reason)


def group_level(group: GroupEffect, evidence: ModelEvidence) -> Level:
    """Where a named group stands, on all the scales together."""
    margins = evidence.margins
    decisions = group.decisions
    scores = level(group.effect, margins, is_part=True) if group.effect else Level.INSIDE
    if scores is Level.USE or (decisions and used_stake([*decisions.contrasts, *decisions.classes], margins)):
        return Level.USE
    if decisions and open_stake(decisions, margins, is_part=True):
        return Level.UNCLEAR
    return Level.INSIDE if is_too_small(group) else scores


def is_too_small(group: GroupEffect) -> bool:
    """Such a group can show use, and otherwise the card makes no claim for it."""
    if group.decisions:
        return all(map(is_small, group.decisions.contrasts))
    return group.effect is None or group.effect.total < FEWEST_IN_GROUP


def groups_at(wanted: Level, evidence: ModelEvidence) -> list[GroupEffect]:
    return [group for group in evidence.named_groups if group_level(group, evidence) is wanted]


def using_group(evidence: ModelEvidence) -> GroupEffect | None:
    """Of the named groups that show use, the one where most is at stake."""

    def size(group: GroupEffect) -> tuple[float, float]:
        return group.decisions.floor if group.decisions else 0, group.effect.logit.r.floor if group.effect else 0

    return max(groups_at(Level.USE, evidence), key=size, default=None)


def _open_question(evidence: ModelEvidence) -> Ruling | None:
    """What keeps a model that shows no use from being cleared."""
    effect = evidence.input_effect
    margins = evidence.margins
    decisions = evidence.decisions
    stake = decisions and open_stake(decisions, margins)
    if decisions and misses_the_threshold(decisions):
        reason = f"no example gets {decisions.decision}, so that decision is untested; {inconclusive.NEARER}"
    elif stake and (stake.flips or level(effect, margins) is not Level.UNCLEAR):
        reason = inconclusive.why_stake_is_open(stake, effect, margins)
    elif level(effect, margins) is Level.UNCLEAR:
        reason = inconclusive.why_unclear(effect, margins, evidence.unit)
    elif groups := groups_at(Level.UNCLEAR, evidence):
        reason = inconclusive.why_group_is_open(groups, margins, evidence.unit)
    else:
        return None
    return Ruling(Verdict.INCONCLUSIVE, reason)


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


def _explained_away(tipping: TippingPoint) -> str:
    return (
        f"the outputs differ beyond the margin, but {inconclusive.tipping_words(tipping)} would give that gap "
        "in a model that ignores the concept; make pairs"
    )
