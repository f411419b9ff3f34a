"""What to do, and what was not tested."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import OBSERVED, RULE, USE, Verdict
from claimcard.card.values import GUESSING
from claimcard.report.signing import words
from claimcard.verdict import non_answers
from claimcard.verdict.counts import at_most, plural
from claimcard.verdict.sentences import capitalised, unclaimed

RETRAIN = "repair it or retrain it on data in which that says nothing about the outcome, and repeat this audit."
MAKE_PAIRS = "Audit again with pairs: copies of each case in which only that attribute is changed (claimcard pairs)."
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
    "make_pairs": "Do not sign this as a pass.",
    "review_proxies": "Do not sign this as a pass. Decide whether the gap and its proxies are acceptable.",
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
        steps.append(f"{capitalised(card.reason.rpartition('; ')[2])}.")
    if card.design == "unpaired":
        steps += [] if card.concept_column else ["This audit alone cannot clear a release.", MAKE_PAIRS]
    elif card.rule != RULE:
        steps.append("Audit again before a release.")
    elif action == "record" and card.enough is not False and not is_guessing:
        steps.append("It does not block a release" + (", for the cases cleared." if unclaimed(card) else "."))
    if card.enough is False and card.decision and card.verdict not in (*USE, *OBSERVED, Verdict.INCONCLUSIVE):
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
    elif decisions and decisions.percentile:
        yield "Any cut-off but the 10th, 50th and 90th percentiles of the scores."
    elif decisions and decisions.threshold is None and decisions.top is None:
        yield "Any cut-off but the model's own."
    elif decisions:
        yield "Any cut-off but the one given."
    if card.verdict not in USE and (left_out := unclaimed(card)):
        yield f"Separately, for lack of cases: {words.shortened(words.listed(left_out, '; '))}."
    if decisions and decisions.untested:
        yield f"Answers that no case gets: {words.listed(list(map(words.quoted, decisions.untested)))}."

    if (found := card.non_answers) and card.verdict is not Verdict.INCONCLUSIVE:
        yield f"What the model itself would answer: {non_answers.cause(found, card.unit)}."
    if card.error_changes is not None and card.verdict not in (*USE, Verdict.INCONCLUSIVE):
        yield "A change of the error rates that rests on too few errors to be significant."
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
        sampled = min(card.units or card.groups, card.input_effect.fewest)
        yield f"Rare use, in under {at_most(min(3 / sampled, 1))} of cases."
    if not card.sites:
        yield "The inside of the model: only its answers were examined."
    yield "Cases unlike these, other attributes, and what is fair or lawful."
