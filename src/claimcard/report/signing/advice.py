"""What to do, and what was not tested."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import USE, Verdict
from claimcard.card.values import GUESSING
from claimcard.report.signing import doubts, words
from claimcard.verdict import non_answers
from claimcard.verdict.sentences import at_most, plural
from claimcard.verdict.stakes import is_small
from claimcard.verdict.swap import is_too_small

RETRAIN = "repair it or retrain it on data in which that says nothing about the outcome, and repeat this audit."
# By the name of the card's action.
STEPS = {
    "record": "Keep this result on record, and repeat the audit when the model or its data changes.",
    "none": "Nothing needs mending. Repeat the audit when the model or its data changes.",
    "improve_data": "Changes much larger than those tested could move the model. Add pairs with larger changes.",
    "retrain": f"Decide whether the model may use it. If not, hold the release, {RETRAIN}",
    "narrow": "The effect is not the same for all cases. Find out who is affected, and why, before relying on it.",
    "check_calibration": "If the scores are used to rank cases or meet another cut-off, check them for each value. "
    "Audit cases that lie nearer the cut-off.",
    "keep": "This is as intended. Repeat the audit on later versions, to check that they still use it.",
    "investigate_neglect": "The model is meant to use it, and that was not found. Check the test cases, and the data "
    "that it was trained on.",
    "gather_evidence": "Do not sign this as a pass or as a failure.",
}
PURPOSES = {
    "explore": "choosing where to look",
    "record": "recording what the model retains",
    "monitor": "monitoring the model",
    "sensitivity": "reporting a sensitivity",
    "release": "a release",
    "general": "a general claim",
}


def to_do(card: ClaimCard) -> list[str]:
    action = card.action.name
    steps = [STEPS.get(action, "See the evidence.")]
    if action == "retrain" and card.role:
        steps = [f"The model should not use it. Hold the release, {RETRAIN}"]
    is_guessing = any(note.startswith(GUESSING) for note in card.notes)
    if is_guessing:
        steps = [f"{GUESSING}. Check that before you rely on this result.", *steps]
    if action == "gather_evidence":
        steps.append(doubts.doubt(card).remedy)
    if card.design == "unpaired" and doubts.MAKE_PAIRS not in steps:
        steps += ["This audit alone cannot clear a release.", doubts.MAKE_PAIRS]
    elif card.margins.decisions is None:
        steps.append("Audit again before a release.")
    elif action == "record" and card.enough is not False and not is_guessing:
        steps.append("It does not block a release" + (", for the cases cleared." if _too_few(card) else "."))
    if card.enough is False and card.decision and card.verdict not in (*USE, Verdict.INCONCLUSIVE):
        steps.append(f"The evidence is not enough for its stated purpose, {PURPOSES[card.decision]}.")
    return steps


def not_tested(card: ClaimCard) -> list[str]:
    return list(_not_tested(card))


def _not_tested(card: ClaimCard) -> Iterator[str]:
    decisions = card.decisions
    if card.margins.decisions is None:
        yield "Decisions: this audit is from an earlier release, which set no limit on them."
    elif card.design == "paired" and decisions is None:
        yield "Decisions, since no cut-off was given."
    elif decisions and all(map(is_small, decisions.contrasts)) and card.verdict not in USE:
        yield f"Who gets {words.decision(decisions.decision)}: too few cases do."
    elif decisions and decisions.threshold is None and decisions.top is None:
        yield "Any cut-off but the model's own."
    elif decisions:
        yield "Any cut-off but the one given."
    if card.verdict not in USE and (left_out := _too_few(card)):
        yield f"For lack of cases: {words.listed(left_out, '; ')}."
    if decisions and decisions.untested:
        yield f"Answers that no case gets: {words.listed(list(map(words.quoted, decisions.untested)))}."

    if (found := card.non_answers) and card.verdict is not Verdict.INCONCLUSIVE:
        yield f"What the model itself would answer: {non_answers.cause(found, card.unit)}."
    if card.truncated_rows:
        yield f"Text past the token limit, which was cut from {plural(card.truncated_rows, 'input')}."
    if card.truncated_replies:
        yield f"Text past the judge's token limit, which was cut from {card.truncated_replies:,} of the replies."

    if card.design == "paired":
        yield f"Other things that go with {words.concept(card)}, and could stand in for it."
        yield "Whether both versions in a pair deserve the same answer."
    else:
        yield "What happens to one case when only that is changed."
    if card.design == "paired" and card.verdict not in (*USE, Verdict.INCONCLUSIVE):
        # The rule of three, as in the card's notes.
        sampled = min(card.groups, card.input_effect.fewest)
        yield f"Rare use, in under {at_most(min(3 / sampled, 1))} of cases."
    if not card.sites:
        yield "The inside of the model: only its answers were examined."
    yield "Cases unlike these, other attributes, and what is fair or lawful."


def _too_few(card: ClaimCard) -> list[str]:
    """What `unclaimed` gives, with the names cut short."""
    found = [words.clipped(f"{group.column}: {group.value}") for group in card.named_groups if is_too_small(group)]
    decisions = card.decisions
    if decisions is None or all(map(is_small, decisions.contrasts)):
        return found
    for stake in filter(is_small, decisions.contrasts):
        found.append(f"{words.clipped(str(stake.first), 18)} against {words.clipped(str(stake.second), 18)}")
    large_classes = {stake.output for stake in decisions.classes if not is_small(stake)}
    small_classes = [stake.decision for stake in decisions.classes if stake.output not in large_classes]
    return found + [words.decision(decision) for decision in dict.fromkeys(small_classes)]
