"""Why an audit is not settled, and what would settle it, in the order in which `decide_swap` asks."""

import re
from typing import NamedTuple

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import Ruling
from claimcard.measure.records import Stake
from claimcard.report.signing import words
from claimcard.verdict import non_answers
from claimcard.verdict.levels import Level, enough_to_clear, has_few_groups, level
from claimcard.verdict.sentences import at_most, capitalised, plural
from claimcard.verdict.stakes import misses_the_threshold, open_stake
from claimcard.verdict.swap import groups_at, is_mild

MAKE_PAIRS = "Audit again with pairs: copies of each case in which only that one thing is changed."
NEARER = "Check the cut-off that was given, and add cases that lie near it."
MORE_EXACT = "Make the pairs more exact, so that nothing else changes."
_NEEDED = re.compile(r"; about ([\d,]+) (?:pairs|examples) would settle it$")


class Doubt(NamedTuple):
    cause: str
    remedy: str


def doubt(card: ClaimCard) -> Doubt:
    effect = card.input_effect
    decisions = card.decisions
    stake = decisions and open_stake(decisions, card.margins)
    is_unclear = level(effect, card.margins) is Level.UNCLEAR
    if card.non_answers and non_answers.withhold_clearance(card, Ruling(card.verdict, card.reason)):
        found = card.non_answers
        cause = f"{capitalised(non_answers.cause(found, card.unit))}. Those {card.unit} are no evidence."
        return Doubt(cause, f"{capitalised(non_answers.REMEDIES[found.cause])}.")
    if not card.output_varies:
        return Doubt("The model gave the same output for every case.", "Check the model, and what it is given.")
    if card.tipping_point and is_mild(card.tipping_point):
        cause = "The answers differ between the groups, but a small and common fault in the data could explain that."
        return Doubt(cause, MAKE_PAIRS)
    if decisions and misses_the_threshold(decisions):
        return Doubt(f"No case gets {words.decision(decisions.decision)}, so that decision is untested.", NEARER)
    if stake and (stake.flips or not is_unclear):
        return _about_decisions(card, stake)
    if is_unclear:
        return _about_scores(card)
    if groups := groups_at(Level.UNCLEAR, card):
        where = f"{words.quoted(groups[0].column)} is {words.quoted(groups[0].value)}"
        others = f", and in {plural(len(groups) - 1, 'other group')}" if len(groups) > 1 else ""
        return Doubt(f"The effect may be above the limit where {where}{others}.", "Add cases from those groups.")
    if card.design == "unpaired":
        return Doubt("The answers hardly differ between the groups, but that alone cannot rule out use.", MAKE_PAIRS)
    return Doubt("The evidence shows neither use nor its absence.", _more_cases(card))


def _about_decisions(card: ClaimCard, stake: Stake) -> Doubt:
    decision = words.decision(stake.decision)
    if not stake.at_stake:
        return Doubt(f"No case gets {decision}, so that decision is untested, and the scores do move.", NEARER)
    cause = (
        f"Between {words.quoted(stake.first)} and {words.quoted(stake.second)}, up to {at_most(stake.ceiling)} of the "
        f"cases that get {decision} may get it or lose it because of that alone. The limit is {words.limit(card)}."
    )
    return Doubt(cause, _more_cases(card))


def _about_scores(card: ClaimCard) -> Doubt:
    effect = card.input_effect
    if has_few_groups(effect) and "groups are too few" in card.reason:
        cause = f"No use was shown, but the cases come from only {effect.groups} independent sources."
        return Doubt(cause, "Add cases from more sources. More cases from the same ones will not help.")
    if "so does it for the placebo" in card.reason:
        return Doubt("The model's scores move, but they also do for a change that should not matter.", MORE_EXACT)
    if not enough_to_clear(effect):
        return Doubt("No use was shown, but there are too few cases to rule it out.", _more_cases(card))
    return Doubt("The effect on the model's scores may lie on either side of the limit.", _more_cases(card))


def _more_cases(card: ClaimCard) -> str:
    """The card's own remedy, so that the two never give different numbers."""
    unit = "pairs" if card.design == "paired" else "cases"
    if needed := _NEEDED.search(card.reason):
        return f"Audit again with about {needed[1]} {unit}, which should settle it."
    if card.reason.endswith("so report its size"):
        return f"The effect lies so near the limit that more {unit} are unlikely to settle it. Judge it by its size."
    if card.reason.endswith("make more exact pairs"):
        return MORE_EXACT
    return f"Audit again with more {unit}."
