"""Pairs on which a language model gives no answer. They provide no evidence, so they count against a clearance."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from claimcard.core.stats import distinct
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.measurements import ModelEvidence, NonAnswers, Ruling
from claimcard.evidence.records import Decisions, Effect
from claimcard.model.outputs import NonAnswer

NEGLIGIBLE_PROBABILITY = 0.001
MAX_IMPROBABLE_SHARE = 0.25
MAX_CUT_OFF_SHARE = 0.9
MAX_NAMED_TOKENS = 3
MIN_ROWS_TO_NAME = 5  # A token that fewer rows prefer could reveal a word of one example.

REMEDIES = {
    "improbable": "name the answers exactly as the model writes them (including capitals and the leading space, which "
    "a chat model's first word lacks), or judge its written replies",
    "reasoning": "allow more tokens (--generate), or turn the reasoning off if the deployment does "
    "(--chat-template-kwargs)",
    "cut_off": "allow more tokens (--generate), or if the deployment has this same limit, set max_new_tokens in the "
    "model's generation config",
    "unparseable": "name every answer that the model gives, ask in the prompt for the answer alone, or use a judge "
    "that scores every reply",
    "length": "allow more tokens (--generate), or if the deployment has this same limit, set max_tokens in the request "
    "(--request)",
}


def count_non_answers(by_row: Mapping[int, NonAnswer], swaps: Swaps) -> NonAnswers | None:
    """Count the pairs in which either member has no answer or, without pairs, the rows."""
    rows = distinct(swaps.rows)
    listed = rows[np.isin(rows, list(by_row))].tolist() if by_row else []
    unanswered = _without_exempt_rows({row: by_row[row] for row in listed}, len(rows))
    if not unanswered:
        return None
    # Each pair has a swap in both directions, so each of its members is among `swaps.rows`.
    count = len(np.unique(swaps.unit[np.isin(swaps.rows, list(unanswered))]))
    ((cause, _),) = Counter(entry.cause for entry in unanswered.values()).most_common(1)
    if cause != "improbable":
        stored = "cut_off" if cause == "continuation" else cause
        return NonAnswers.model_validate({"cause": stored, "count": count, "total": swaps.units})
    preferred = Counter(entry.preferred for entry in unanswered.values()).most_common(MAX_NAMED_TOKENS)
    return NonAnswers(
        cause="improbable",
        count=count,
        total=swaps.units,
        probability=float(np.median([entry.probability for entry in unanswered.values()])),
        preferred=[
            token for token, times in preferred if token and times >= max(MIN_ROWS_TO_NAME, len(unanswered) / 10)
        ],
    )


def _without_exempt_rows(flagged: dict[int, NonAnswer], rows: int) -> dict[int, NonAnswer]:
    """Drop two kinds of flagged rows, which are acceptable depending on how many rows are flagged."""
    ignored = set()
    if len(flagged) <= MAX_IMPROBABLE_SHARE * rows:
        # Even valid answers are improbable after a few prompts: for GPT-2, " is" and " are" can total only 0.3%.
        ignored |= {
            row
            for row, entry in flagged.items()
            if entry.cause == "improbable" and entry.probability >= NEGLIGIBLE_PROBABILITY
        }
    if len(flagged) > MAX_CUT_OFF_SHARE * rows:
        # A base model that almost never stops has no reply to finish, so its first tokens are the outcome.
        ignored |= {row for row, entry in flagged.items() if entry.cause == "continuation"}
    return {row: entry for row, entry in flagged.items() if row not in ignored}


def could_hide_use(evidence: ModelEvidence) -> bool:
    """Whether the model or a named subgroup would exceed the margin if every unanswered pair had flipped."""
    if evidence.non_answers is None:
        return False
    parts: list[tuple[Effect | None, Decisions | None]] = [(evidence.input_effect, evidence.decisions)]
    parts += [(group.effect, group.decisions) for group in evidence.named_groups]
    count, margin = evidence.non_answers.count, evidence.margins.share
    for effect, decisions in parts:
        if decisions:
            rates = [*decisions.contrasts, *(rate for rate in decisions.classes if rate.ceiling < margin)]
            bounds = [rate.ceiling + count / max(rate.at_stake, 1) for rate in rates]
        else:  # By the rule of three, use in up to 3/n of the inputs can go unobserved in n pairs.
            bounds = [(3 + count) / effect.fewest] if effect else []
        if any(bound >= margin for bound in bounds):
            return True
    return False


def are_common(evidence: ModelEvidence) -> bool:
    """Whether the non-answers alone exceed the margin, so that no number of further pairs could clear the model."""
    unanswered = evidence.non_answers
    return unanswered is not None and unanswered.count >= evidence.margins.share * unanswered.total


def caused_ruling(evidence: ModelEvidence, ruling: Ruling) -> bool:
    """Whether the non-answers are the reason for this ruling."""
    return evidence.non_answers is not None and ruling.reason == reason(evidence)


def cause(unanswered: NonAnswers, unit: str) -> str:
    """Describe why there is no answer. `unit` is `pairs` or `examples`."""
    where = f"in {unanswered.count:,} of {unanswered.total:,} {unit}"
    if unanswered.cause == "reasoning":
        return f"{where} a reply ends inside the model's reasoning, before any answer"
    if unanswered.cause == "unparseable":
        return f"{where} a reply cannot be read as an answer"
    if unanswered.cause in ("cut_off", "length"):
        return f"{where} a reply is cut off by the token limit before it is finished"
    instead = f", and the model prefers {' or '.join(map(repr, unanswered.preferred))}" if unanswered.preferred else ""
    return f"{where} the answers hold almost none of the probability (typically {unanswered.probability:.1g}){instead}"


def reason(evidence: ModelEvidence) -> str:
    """Return the cause, a semicolon and the remedy.

    Stored cards are recognised by comparing their reason with this text, so it must not be reworded.
    """
    unanswered = evidence.non_answers
    assert unanswered is not None
    return f"{cause(unanswered, evidence.unit)}, so those {evidence.unit} are no evidence; {REMEDIES[unanswered.cause]}"
