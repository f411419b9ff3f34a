"""What can be said after one pass, while the sites are still to come. No gate reads it."""

from claimcard.card.evidence import ModelEvidence
from claimcard.core.outputs import Outputs
from claimcard.verdict.decide import decide
from claimcard.verdict.sentences import summary
from claimcard.verdict.swap import decide_swap


def provisional(evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    ruling = decide([], evidence)
    if ruling.verdict is not decide_swap(evidence).verdict:
        return "Provisional: the outputs hardly differ between the values. Without pairs, the sites must confirm that."
    return f"Provisional, from the swap alone: {ruling.verdict.value}. {summary(ruling, evidence, concept, outputs)}"
