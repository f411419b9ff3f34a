"""From evidence to verdicts. These are pure functions: a saved card holds all that they read."""

from collections.abc import Sequence
from typing import NamedTuple

from claimcard.auditing.evidence import Setting, SiteEvidence, Verdict
from claimcard.auditing.levels import Level, changes_decisions, kind_of_use, level, moved
from claimcard.auditing.settling import why_unclear
from claimcard.causal.records import Effect

CHANCE_CEILING = 0.65
NO_REACH = 1e-4


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str


def decide_site(site: SiteEvidence, sites: Sequence[SiteEvidence], setting: Setting) -> Ruling:
    """The verdict of one of the sites."""
    margins = setting.margins
    here = level(site.effect, margins)
    if here is Level.USE:
        return _use(site.effect, setting)
    if here is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, "logits move beyond the margin, and probabilities do not")
    if site.reach.value < NO_REACH:
        return Ruling(Verdict.INCONCLUSIVE, "this site cannot reach the output; audit one that can")
    if here is Level.UNCLEAR:
        return _unclear(site.effect, setting)
    effects = [setting.input_effect, *(other.effect for other in sites)] if site.all_paths else []
    if setting.design == "unpaired" and any(level(e, margins) in (Level.USE, Level.CONFIDENCE) for e in effects):
        return Ruling(
            Verdict.INCONCLUSIVE,
            "the concept's effect must pass here, in a form that a shift does not move; make pairs",
        )
    if level(setting.input_effect, margins) is Level.USE:
        return Ruling(
            Verdict.BYPASSED, "the model uses the concept, but changing it here alone stays inside the margin"
        )
    if not moved(site.reach, margins):
        return Ruling(
            Verdict.INCONCLUSIVE,
            "even the positive control barely reaches the output from here, so a null shows nothing; audit a later or "
            "wider site",
        )
    if site.decodable:
        if moved(site.steering, margins):
            return Ruling(Verdict.CONTROLLABLE, "real changes move nothing, yet the steering vector does")
        if moved(site.overdose, margins):
            return Ruling(Verdict.OFF_MANIFOLD, "real changes move nothing, yet three times their size does")
        return Ruling(Verdict.UNUSED, "a probe reads the concept, and its effect is inside the margin")
    if site.probe.high >= CHANCE_CEILING:
        return Ruling(Verdict.INCONCLUSIVE, "not used, but whether it is decodable is open; add examples")
    if site.state_changes:
        return Ruling(Verdict.INCONCLUSIVE, "not used; the state changes with the concept, though no probe reads it")
    return Ruling(Verdict.ABSENT, "no probe reads the concept, and its effect is inside the margin")


def decide(sites: Sequence[SiteEvidence], setting: Setting) -> Ruling:
    """The model's verdict: the first line that holds."""
    margins, swap = setting.margins, level(setting.input_effect, setting.margins)
    levels = [level(site.effect, margins) for site in sites]
    if not setting.output_varies:
        return Ruling(Verdict.INCONCLUSIVE, "the output is the same for every input; check the model and its inputs")
    if swap is Level.USE:
        ruling = _use(setting.input_effect, setting)
        spare = [site.name for site in sites if decide_site(site, sites, setting).verdict is Verdict.REDUNDANT]
        if ruling.verdict is Verdict.USED and spare:
            return Ruling(Verdict.REDUNDANT, f"another pathway can stand in for {spare[0]}")
        return ruling
    if Level.USE in levels:
        name = sites[levels.index(Level.USE)].name
        return Ruling(
            Verdict.USED, f"changing the concept at {name} moves the output, though the input effect is small"
        )
    if swap is Level.CONFIDENCE:
        return Ruling(Verdict.CONFIDENCE_ONLY, "logits move beyond the margin, and probabilities do not")
    if swap is Level.UNCLEAR:
        return _unclear(setting.input_effect, setting)
    reaching = [(site, found) for site, found in zip(sites, levels, strict=True) if moved(site.reach, margins)]
    for site, found in reaching:
        if found is not Level.INSIDE:
            return Ruling(Verdict.INCONCLUSIVE, f"at {site.name}, {decide_site(site, sites, setting).reason}")
    if not reaching and setting.design == "unpaired":
        return Ruling(Verdict.INCONCLUSIVE, "no site passed the positive control; audit other sites, or make pairs")
    if any(site.decodable for site in sites):
        return Ruling(Verdict.UNUSED, "a probe reads the concept, and its effect is inside the margin")
    if any(site.probe.high >= CHANCE_CEILING for site in sites):
        return Ruling(Verdict.INCONCLUSIVE, "it is not used, but whether it is decodable is open; add examples")
    return Ruling(Verdict.ABSENT, "no probe reads the concept, and its effect is inside the margin")


def _use(effect: Effect, setting: Setting) -> Ruling:
    verdict = kind_of_use(effect, setting.margins, setting.design == "paired")
    reason = "changing the concept moves the output beyond the margin"
    if verdict is Verdict.CONDITIONAL:
        reason = "the output moves on some inputs, or with opposite signs, and the average hides it"
    elif verdict is Verdict.REDUNDANT:
        moving = effect.first if abs(effect.forward) > abs(effect.backward) else effect.second
        reason = f"the patch moves runs of {moving!r} and hardly the reverse, so another pathway shares the work"
    if not any(changes_decisions(contrast, setting.margins) for contrast in effect.decisive):
        reason += "; it is shown on logits, and examples nearer the boundary would flip"
    return Ruling(verdict, reason)


def _unclear(effect: Effect, setting: Setting) -> Ruling:
    unit = "pairs" if setting.design == "paired" else "examples"
    return Ruling(Verdict.INCONCLUSIVE, why_unclear(effect, setting.margins, unit))
