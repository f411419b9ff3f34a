"""What can be said after one pass, while the sites are still to come. No gate reads it."""

from claimcard.card.evidence import ModelEvidence
from claimcard.core.outputs import Outputs
from claimcard.verdict.decide import decide
from claimcard.verdict.sentences import summary


def provisional(evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    ruling = decide([], evidence)
    source = "the pairs" if evidence.design == "paired" else "the outputs"
    return f"Provisional, from {source} alone: {ruling.verdict.value}. {summary(ruling, evidence, concept, outputs)}"
