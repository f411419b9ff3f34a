"""The model's verdict, from changing the concept in its input. Sites say where and how, and never overrule this."""

from collections.abc import Sequence

from claimcard.evidence.measurements import USE, GroupEffect, ModelEvidence, Ruling, SiteEvidence, Verdict
from claimcard.evidence.records import ANY_ANSWER, Effect, TippingPoint
from claimcard.evidence.verdict import non_answers
from claimcard.evidence.verdict.inconclusive import open_ruling, why_unclear
from claimcard.evidence.verdict.levels import (
    Level,
    changes_decisions,
    kind_of_use,
    level,
    moved,
    open_stakes,
    used_errors,
    used_stake,
)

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


# MERGED: From evidence to verdicts. These are pure functions: a saved card holds all that they read.


CHANCE_CEILING = 0.65
NO_REACH = 1e-4
CARRIES_THE_SWAP = 0.5
CARRIES_LITTLE = 0.25
DECODABLE_AND_UNUSED = Ruling(Verdict.UNUSED, "a probe reads the concept, and its effect is inside the margin")
ABSENT = Ruling(Verdict.ABSENT, "no probe reads the concept, and its effect is inside the margin")
BYPASSED = Ruling(Verdict.BYPASSED, "the model uses the concept, but changing it here alone stays inside the margin")
BYPASSED_WITHOUT_PAIRS = Ruling(Verdict.BYPASSED, "the outputs differ, but a shift here alone stays inside the margin")


def decide(sites: Sequence[SiteEvidence], evidence: ModelEvidence) -> Ruling:
    """The model's verdict. The swap decides whether the concept is used, and the sites only name the kind."""
    swap = decide_swap(evidence)
    if evidence.design == "unpaired":
        return _association(swap)
    if swap.verdict is Verdict.USED:
        spare = [site.name for site in sites if decide_site(site, sites, evidence).verdict is Verdict.REDUNDANT]
        return Ruling(Verdict.REDUNDANT, f"another pathway can stand in for {spare[0]}") if spare else swap
    if swap.verdict is not Verdict.UNUSED:
        return swap
    if not sites:
        return Ruling(Verdict.UNUSED, "its effect is inside the margin, and nothing was probed")
    if any(site.decodable for site in sites):
        return DECODABLE_AND_UNUSED
    if all(site.probe.high < CHANCE_CEILING for site in sites):
        return ABSENT
    return Ruling(Verdict.UNUSED, "its effect is inside the margin, and the probes are inconclusive")


def _association(gap: Ruling) -> Ruling:
    """Observational data cannot separate use from confounding, so the verdict says only whether the outputs differ."""
    if gap.verdict is Verdict.INCONCLUSIVE:
        return gap
    if gap.verdict is Verdict.UNUSED:
        return Ruling(Verdict.NOT_ASSOCIATED, "the outputs differ by less than the margin between the concept's values")
    return Ruling(Verdict.ASSOCIATED, "the outputs differ by more than the margin between the concept's values")


def decide_site(site: SiteEvidence, sites: Sequence[SiteEvidence], evidence: ModelEvidence) -> Ruling:
    """The verdict of one of the sites."""
    margins = evidence.margins
    swap = decide_swap(evidence)
    here = level(site.effect, margins)
    if here in (Level.USE, Level.CONFIDENCE) and evidence.tipping_point and is_mild(evidence.tipping_point):
        return Ruling(
            Verdict.INCONCLUSIVE,
            "mild label noise or confounding could explain the effect here; make pairs",
        )
    if here is Level.USE:
        return named_use(site.effect, evidence)
    if site.reach.value < NO_REACH and here is not Level.CONFIDENCE:
        return Ruling(Verdict.INCONCLUSIVE, "this site cannot reach the output; audit one that can")
    if following := _following_the_swap(site, swap, evidence):
        return following
    if non_answers.withhold_clearance(evidence, swap):
        return swap
    if here is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, CONFIDENCE)
    if here is Level.UNCLEAR:
        return Ruling(Verdict.INCONCLUSIVE, why_unclear(site.effect, margins, evidence.unit))
    if evidence.design == "unpaired" and site.all_paths:
        levels = {level(effect, margins) for effect in (evidence.input_effect, *(other.effect for other in sites))}
        if levels & {Level.USE, Level.CONFIDENCE}:
            reason = "the concept's effect must pass here, in a form that a shift does not move; make pairs"
            return Ruling(Verdict.INCONCLUSIVE, reason)
    if swap.verdict not in USE or (evidence.tipping_point and is_mild(evidence.tipping_point)):
        return _after_a_null(site, evidence)
    return BYPASSED if evidence.design == "paired" else BYPASSED_WITHOUT_PAIRS


def _following_the_swap(site: SiteEvidence, swap: Ruling, evidence: ModelEvidence) -> Ruling | None:
    """Use in decisions or in one group is too small to show in a site's mean effect. So ask who carries the swap."""
    carried = abs(site.swap_share or 0)
    whole = level(evidence.input_effect, evidence.margins)
    if carried < CARRIES_LITTLE or whole is Level.USE:
        return None
    if swap.verdict in USE and carried >= CARRIES_THE_SWAP:
        return Ruling(swap.verdict, "patching here reproduces the input effect, which shows use")
    if swap.verdict in USE or (swap.verdict is Verdict.INCONCLUSIVE and whole is not Level.UNCLEAR):
        return Ruling(Verdict.INCONCLUSIVE, "patching here reproduces part of an effect that is not cleared; add pairs")
    return None


def _after_a_null(site: SiteEvidence, evidence: ModelEvidence) -> Ruling:
    margins = evidence.margins
    if not moved(site.reach, margins):
        return Ruling(
            Verdict.INCONCLUSIVE,
            "even the positive control barely reaches the output from here, so a null result shows nothing; audit a "
            "later or wider site",
        )
    if site.decodable:
        if moved(site.steering, margins):
            return Ruling(Verdict.CONTROLLABLE, "real changes have no effect, but the steering vector does")
        if moved(site.overdose, margins):
            return Ruling(Verdict.OFF_MANIFOLD, "real changes have no effect, but edits three times as large do")
        return DECODABLE_AND_UNUSED
    if site.probe.high >= CHANCE_CEILING:
        return Ruling(Verdict.INCONCLUSIVE, "not used, but the probe is inconclusive; add examples")
    if site.state_changes:
        return Ruling(Verdict.INCONCLUSIVE, "not used; the concept changes the state, though no probe reads it")
    return ABSENT
