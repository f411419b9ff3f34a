"""The verdicts on a model and on its sites.

The model's verdict comes from changing the concept in its input. Sites show where and how the concept is used, but
never overrule that test. These are pure functions of evidence that a saved card contains.
"""

from collections.abc import Sequence

from claimcard.evidence.measurements import USE, GroupEffect, ModelEvidence, Ruling, SiteEvidence, Verdict
from claimcard.evidence.records import ANY_ANSWER, Effect, TippingPoint
from claimcard.evidence.verdict import non_answers
from claimcard.evidence.verdict.inconclusive import inconclusive_reason, inconclusive_ruling
from claimcard.evidence.verdict.levels import (
    Level,
    changes_decisions,
    effect_level,
    error_change_showing_use,
    flip_rate_showing_use,
    inconclusive_flip_rates,
    kind_of_use,
    movement_exceeds_margin,
    unequal_selection,
    unsettled_selection,
)
from claimcard.model.outputs import NO_ANSWER

MILD_CORRELATION = 0.2
MILD_LABEL_NOISE = 0.05
CHANCE_AUC_BOUND = 0.65
MIN_REACH = 1e-4
MAJOR_SWAP_SHARE = 0.5
MINOR_SWAP_SHARE = 0.25

CONFIDENCE_REASON = "the score moves beyond the margin, but probabilities and decisions do not"
CONSTANT_OUTPUT = Ruling(Verdict.INCONCLUSIVE, "the output is the same for every input; check the model and its inputs")
NOT_AN_INPUT = (
    "the changed column is not among the model's inputs, so changing it shows nothing; audit the original rows "
    "without pairs, for each value's observed rate and the proxies"
)
DECODABLE_AND_UNUSED = Ruling(Verdict.UNUSED, "a probe decodes the concept, and its effect is inside the margin")
ABSENT = Ruling(Verdict.ABSENT, "no probe decodes the concept, and its effect is inside the margin")
BYPASSED = Ruling(Verdict.BYPASSED, "the model uses the concept, but changing it here alone stays inside the margin")
BYPASSED_WITHOUT_PAIRS = Ruling(Verdict.BYPASSED, "the outputs differ, but a shift here alone stays inside the margin")


def decide_swap(evidence: ModelEvidence) -> Ruling:
    """Return a verdict of use, `confidence_only`, `inconclusive`, or `unused` if all tests clear in all subgroups.

    Without pairs, the result describes the gap between outputs, and `decide` converts it to a verdict of association.
    """
    if evidence.design == "paired" and evidence.concept_column == "not an input":
        return Ruling(Verdict.INCONCLUSIVE, NOT_AN_INPUT)
    if evidence.output_varies and (use := _use_ruling(evidence)):
        return use
    inconclusive = inconclusive_ruling(evidence) if evidence.output_varies else CONSTANT_OUTPUT
    if non_answers.are_common(evidence) or (not inconclusive and non_answers.could_hide_use(evidence)):
        return Ruling(Verdict.INCONCLUSIVE, non_answers.reason(evidence))
    return inconclusive or _confidence_ruling(evidence) or Ruling(Verdict.UNUSED, "its effect is inside every margin")


def _use_ruling(evidence: ModelEvidence) -> Ruling | None:
    effect = evidence.input_effect
    margins = evidence.margins
    decisions = evidence.decisions
    rate = decisions and flip_rate_showing_use(decisions.contrasts, margins)
    reason = f"the flip rate is above {100 * margins.share:g}%"
    # With many classes, each input may change to a different class, so mean changes cannot identify the kind of use.
    if rate and rate.decision == ANY_ANSWER:
        return Ruling(Verdict.USED, reason)
    # A skewed score, such as a price, can change for everyone while its mean change is far below the largest ones.
    if rate and (rate.percentile or effect.is_decision) and min(rate.only_first, rate.only_second) <= rate.flips / 10:
        return Ruling(Verdict.USED, reason)
    if effect_level(effect, margins) is Level.USE:
        return _classify_use(effect, evidence, flips_decisions=bool(rate))
    if unequal_selection(evidence):
        return Ruling(Verdict.USED, "the selection rates differ by more than the margin")
    if rate and abs(effect.m) < effect.r / 2:
        return Ruling(Verdict.CONDITIONAL, f"{reason}, on some inputs or with opposite signs")
    if rate:
        return Ruling(Verdict.USED, reason)
    if decisions and (rate := flip_rate_showing_use(decisions.classes, margins)):
        if rate.output in NO_ANSWER:
            return Ruling(Verdict.USED, f"{rate.decision} depends on the concept")
        return Ruling(Verdict.CONDITIONAL, f"{rate.decision} depends on the concept, which the average hides")
    if change := error_change_showing_use(evidence):
        return Ruling(Verdict.CONDITIONAL, f"the {change.errors} depend on the concept, which the average hides")
    if group := group_showing_use(evidence):
        return Ruling(Verdict.CONDITIONAL, f"the model uses the concept {group.title}, which the average hides")
    if evidence.found_group:
        return Ruling(Verdict.CONDITIONAL, "the model uses the concept in a group that was not named")
    return None


def _classify_use(effect: Effect, evidence: ModelEvidence, flips_decisions: bool = False) -> Ruling:
    """Return the kind of use, and the reason, for an effect that exceeds the margin."""
    verdict = kind_of_use(effect, evidence.margins, evidence.design == "paired")
    reason = "changing the concept moves the output beyond the margin"
    if verdict is Verdict.CONDITIONAL:
        reason = "the output changes on some inputs, or with opposite signs, and the average hides it"
    elif verdict is Verdict.REDUNDANT:
        affected_value = effect.first if abs(effect.forward) > abs(effect.backward) else effect.second
        reason = (
            f"patching changes inputs with {affected_value!r} but hardly the reverse, so another pathway contributes"
        )
    if not (flips_decisions or any(changes_decisions(contrast, evidence.margins) for contrast in effect.decisive)):
        reason += "; the scores show the effect, and examples nearer the decision boundary would flip"
    return Ruling(verdict, reason)


def group_level(group: GroupEffect, evidence: ModelEvidence) -> Level:
    """Return a named subgroup's level, combining its score and flip rate tests."""
    margins = evidence.margins
    decisions = group.decisions
    scores = effect_level(group.effect, margins, is_part=True) if group.effect else Level.UNCLEAR
    if unequal_selection(evidence, group.title):
        return Level.USE
    if scores is Level.USE or (
        decisions and flip_rate_showing_use([*decisions.contrasts, *decisions.classes], margins)
    ):
        return Level.USE
    if scores is Level.INSIDE and unsettled_selection(evidence, group.title):
        return Level.UNCLEAR
    return Level.UNCLEAR if decisions and inconclusive_flip_rates(decisions, margins) else scores


def groups_at_level(wanted: Level, evidence: ModelEvidence) -> list[GroupEffect]:
    return [group for group in evidence.named_groups if group_level(group, evidence) is wanted]


def group_showing_use(evidence: ModelEvidence) -> GroupEffect | None:
    """Return the named subgroup that shows use with the highest lower bound, if any shows use."""

    def lower_bounds(group: GroupEffect) -> tuple[float, float]:
        return group.decisions.floor if group.decisions else 0, group.effect.logit.r.floor if group.effect else 0

    return max(groups_at_level(Level.USE, evidence), key=lower_bounds, default=None)


def _confidence_ruling(evidence: ModelEvidence) -> Ruling | None:
    if effect_level(evidence.input_effect, evidence.margins) is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, CONFIDENCE_REASON)
    if groups := groups_at_level(Level.CONFIDENCE, evidence):
        return Ruling(Verdict.CONFIDENCE_ONLY, f"{groups[0].title}, {CONFIDENCE_REASON}")
    return None


def _is_easily_explained(tipping: TippingPoint) -> bool:
    """Whether confounding or label noise at a level common in real data would explain the result."""
    is_noise = tipping.label_noise is not None and tipping.label_noise <= MILD_LABEL_NOISE
    return is_noise or tipping.correlation <= MILD_CORRELATION


def decide(sites: Sequence[SiteEvidence], evidence: ModelEvidence) -> Ruling:
    """Return the model's verdict. The swap test decides whether the concept is used, and the sites only refine how."""
    swap = decide_swap(evidence)
    if evidence.design == "unpaired":
        return _association_ruling(swap)
    if swap.verdict is Verdict.USED:
        redundant = [site.name for site in sites if decide_site(site, sites, evidence).verdict is Verdict.REDUNDANT]
        return Ruling(Verdict.REDUNDANT, f"another pathway can replace {redundant[0]}") if redundant else swap
    if swap.verdict is not Verdict.UNUSED:
        return swap
    if not sites:
        return Ruling(Verdict.UNUSED, "its effect is inside the margin, and nothing was probed")
    if any(site.decodable for site in sites):
        return DECODABLE_AND_UNUSED
    if all(site.probe.high < CHANCE_AUC_BOUND for site in sites):
        return ABSENT
    return Ruling(Verdict.UNUSED, "its effect is inside the margin, and the probes are inconclusive")


def _association_ruling(gap: Ruling) -> Ruling:
    """Observational data cannot separate use from confounding, so the verdict says only whether the outputs differ."""
    if gap.verdict is Verdict.INCONCLUSIVE:
        return gap
    if gap.verdict is Verdict.UNUSED:
        return Ruling(Verdict.NOT_ASSOCIATED, "the outputs differ by less than the margin between the concept's values")
    return Ruling(Verdict.ASSOCIATED, "the outputs differ by more than the margin between the concept's values")


def decide_site(site: SiteEvidence, sites: Sequence[SiteEvidence], evidence: ModelEvidence) -> Ruling:
    """Return the verdict on one site."""
    margins = evidence.margins
    swap = decide_swap(evidence)
    site_level = effect_level(site.effect, margins)
    if (
        site_level in (Level.USE, Level.CONFIDENCE)
        and evidence.tipping_point
        and _is_easily_explained(evidence.tipping_point)
    ):
        return Ruling(Verdict.INCONCLUSIVE, "mild label noise or confounding could explain the effect here; make pairs")
    if site_level is Level.USE:
        return _classify_use(site.effect, evidence)
    if site.reach.value < MIN_REACH and site_level is not Level.CONFIDENCE:
        return Ruling(Verdict.INCONCLUSIVE, "this site cannot reach the output; audit one that can")
    if from_share := _ruling_from_swap_share(site, swap, evidence):
        return from_share
    if non_answers.caused_ruling(evidence, swap):
        return swap
    if site_level is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, CONFIDENCE_REASON)
    if site_level is Level.UNCLEAR:
        return Ruling(Verdict.INCONCLUSIVE, inconclusive_reason(site.effect, margins, evidence.unit))
    if evidence.design == "unpaired" and site.all_paths:
        levels = {
            effect_level(effect, margins) for effect in (evidence.input_effect, *(other.effect for other in sites))
        }
        if levels & {Level.USE, Level.CONFIDENCE}:
            reason = "the concept's effect must pass here, in a form that a mean shift cannot change; make pairs"
            return Ruling(Verdict.INCONCLUSIVE, reason)
    if swap.verdict not in USE or (evidence.tipping_point and _is_easily_explained(evidence.tipping_point)):
        return _null_effect_ruling(site, evidence)
    return BYPASSED if evidence.design == "paired" else BYPASSED_WITHOUT_PAIRS


def _ruling_from_swap_share(site: SiteEvidence, swap: Ruling, evidence: ModelEvidence) -> Ruling | None:
    """Judge a site by the share of the input effect that patching it reproduces.

    Use that shows only in decisions or in one subgroup is too small to appear in the site's mean effect.
    """
    swap_share = abs(site.swap_share or 0)
    input_level = effect_level(evidence.input_effect, evidence.margins)
    if swap_share < MINOR_SWAP_SHARE or input_level is Level.USE:
        return None
    if swap.verdict in USE and swap_share >= MAJOR_SWAP_SHARE:
        return Ruling(swap.verdict, "patching here reproduces the input effect, which shows use")
    if swap.verdict in USE or (swap.verdict is Verdict.INCONCLUSIVE and input_level is not Level.UNCLEAR):
        return Ruling(Verdict.INCONCLUSIVE, "patching here reproduces part of an effect that is not cleared; add pairs")
    return None


def _null_effect_ruling(site: SiteEvidence, evidence: ModelEvidence) -> Ruling:
    margins = evidence.margins
    if not movement_exceeds_margin(site.reach, margins):
        return Ruling(
            Verdict.INCONCLUSIVE,
            "even the positive control barely reaches the output from here, so a null result shows nothing; audit a "
            "later or wider site",
        )
    if site.decodable:
        if movement_exceeds_margin(site.steering, margins):
            return Ruling(Verdict.CONTROLLABLE, "real changes have no effect, but the steering vector does")
        if movement_exceeds_margin(site.overdose, margins):
            return Ruling(Verdict.OFF_MANIFOLD, "real changes have no effect, but edits three times as large do")
        return DECODABLE_AND_UNUSED
    if site.probe.high >= CHANCE_AUC_BOUND:
        return Ruling(Verdict.INCONCLUSIVE, "not used, but the probe is inconclusive; add examples")
    if site.state_changes:
        return Ruling(Verdict.INCONCLUSIVE, "not used; the concept changes activations, but no probe decodes it")
    return ABSENT
