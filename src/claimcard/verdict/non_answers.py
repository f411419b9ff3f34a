"""Pairs on which a language model gives no answer are no evidence, so they count against a clearance."""

from claimcard.card.evidence import ModelEvidence, NonAnswers, Ruling
from claimcard.measure.records import Decisions, Effect

REMEDIES = {
    "improbable": "name the answers exactly as the model writes them (mind capitals and the leading space, which a "
    "chat model's first word lacks), or judge its written replies",
    "reasoning": "allow more tokens (--generate), or turn the reasoning off if the deployment does "
    "(--chat-template-kwargs)",
    "cut_off": "allow more tokens (--generate), or if the deployment has this same limit, set max_new_tokens in the "
    "model's generation config",
}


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
