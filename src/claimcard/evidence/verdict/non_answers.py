"""Pairs on which a language model gives no answer are no evidence, so they count against a clearance."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.measurements import ModelEvidence, NonAnswers, Ruling
from claimcard.evidence.records import Decisions, Effect
from claimcard.model.outputs import NonAnswer

NEGLIGIBLE_PROBABILITY = 0.001
MOST_IMPROBABLE = 0.25
MOST_CUT_OFF = 0.9
NAMED_TOKENS = 3
FEWEST_TO_NAME = 5  # Rows. A token that fewer rows prefer may be a word of one example.

REMEDIES = {
    "improbable": "name the answers exactly as the model writes them (including capitals and the leading space, which "
    "a chat model's first word lacks), or judge its written replies",
    "reasoning": "allow more tokens (--generate), or turn the reasoning off if the deployment does "
    "(--chat-template-kwargs)",
    "cut_off": "allow more tokens (--generate), or if the deployment has this same limit, set max_new_tokens in the "
    "model's generation config",
}


def non_answers_among(by_row: Mapping[int, NonAnswer], swaps: Swaps) -> NonAnswers | None:
    """A pair counts if either member has no answer. Without pairs, rows are counted."""
    rows = np.unique(swaps.rows).tolist()
    found = _that_count({row: by_row[row] for row in rows if row in by_row}, len(rows))
    if not found:
        return None
    # Each pair has a swap in both directions, so each of its members is among `swaps.rows`.
    count = len(np.unique(swaps.unit[np.isin(swaps.rows, list(found))]))
    ((cause, _),) = Counter(each.cause for each in found.values()).most_common(1)
    if cause != "improbable":
        return NonAnswers(cause="reasoning" if cause == "reasoning" else "cut_off", count=count, total=swaps.units)
    preferred = Counter(each.preferred for each in found.values()).most_common(NAMED_TOKENS)
    return NonAnswers(
        cause="improbable",
        count=count,
        total=swaps.units,
        probability=float(np.median([each.probability for each in found.values()])),
        preferred=[token for token, times in preferred if token and times >= max(FEWEST_TO_NAME, len(found) / 10)],
    )


def _that_count(flagged: dict[int, NonAnswer], rows: int) -> dict[int, NonAnswer]:
    """Two kinds of row can be judged only beside the others."""
    ignored = set()
    if len(flagged) <= MOST_IMPROBABLE * rows:
        # Sensible answers are improbable after a few prompts too: " is" and " are" hold down to 0.3% for GPT-2.
        ignored |= {
            row
            for row, each in flagged.items()
            if each.cause == "improbable" and each.probability >= NEGLIGIBLE_PROBABILITY
        }
    if len(flagged) > MOST_CUT_OFF * rows:
        # A base model that hardly ever stops has no reply to finish. Its first tokens are the outcome.
        ignored |= {row for row, each in flagged.items() if each.cause == "continuation"}
    return {row: each for row, each in flagged.items() if row not in ignored}


def could_hide_use(evidence: ModelEvidence) -> bool:
    """Whether the whole, or a named group, would pass its margin if every pair without an answer had flipped."""
    if evidence.non_answers is None:
        return False
    parts: list[tuple[Effect | None, Decisions | None]] = [(evidence.input_effect, evidence.decisions)]
    parts += [(group.effect, group.decisions) for group in evidence.named_groups]
    count, margin = evidence.non_answers.count, evidence.margins.share
    for effect, decisions in parts:
        if decisions:
            stakes = [*decisions.contrasts, *(stake for stake in decisions.classes if stake.ceiling < margin)]
            bounds = [stake.ceiling + count / max(stake.at_stake, 1) for stake in stakes]
        else:  # By the rule of three, up to 3/n of the inputs may show use that none of n pairs shows.
            bounds = [(3 + count) / effect.fewest] if effect else []
        if any(bound >= margin for bound in bounds):
            return True
    return False


def are_common(evidence: ModelEvidence) -> bool:
    """Whether they alone pass the margin, so that no number of further pairs could clear the model."""
    found = evidence.non_answers
    return found is not None and found.count >= evidence.margins.share * found.total


def withhold_clearance(evidence: ModelEvidence, ruling: Ruling) -> bool:
    """Whether they are the reason for this ruling."""
    return evidence.non_answers is not None and ruling.reason == reason(evidence)


def cause(found: NonAnswers, unit: str) -> str:
    """`unit` is what is counted: pairs or examples."""
    where = f"in {found.count:,} of {found.total:,} {unit}"
    if found.cause == "reasoning":
        return f"{where} a reply ends inside the model's reasoning, before any answer"
    if found.cause == "cut_off":
        return f"{where} a reply is cut off by the token limit before it is finished"
    instead = f", and the model prefers {' or '.join(map(repr, found.preferred))}" if found.preferred else ""
    return f"{where} the answers hold almost none of the probability (typically {found.probability:.1g}){instead}"


def reason(evidence: ModelEvidence) -> str:
    """The cause, and after a semicolon the remedy."""
    found = evidence.non_answers
    assert found is not None
    return f"{cause(found, evidence.unit)}, so those {evidence.unit} are no evidence; {REMEDIES[found.cause]}"
