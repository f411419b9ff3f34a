"""From evidence to verdicts. These are pure functions: a saved card holds all that they read."""

from collections.abc import Sequence

from claimcard.card.evidence import USE, ModelEvidence, Ruling, SiteEvidence, Verdict
from claimcard.verdict import non_answers
from claimcard.verdict.inconclusive import why_unclear
from claimcard.verdict.levels import Level, level, moved
from claimcard.verdict.swap import CONFIDENCE, decide_swap, is_mild, named_use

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
