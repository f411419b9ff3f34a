"""The card's first sentence."""

from collections.abc import Sequence

from claimcard.auditing.decide import Ruling
from claimcard.auditing.evidence import USE, Setting, SiteEvidence, Verdict
from claimcard.auditing.levels import Level, level
from claimcard.core.outputs import Outputs

ASSUMPTION = "Assuming that nothing confounds the concept given the label, and that it does not cause the label"


def named(concept: str) -> str:
    return "the concept" if concept == "concept" else repr(concept)


def summary(ruling: Ruling, sites: Sequence[SiteEvidence], setting: Setting, concept: str, outputs: Outputs) -> str:
    """The one sentence that a card opens with."""
    effect, name = setting.input_effect, named(concept)
    output_kind = outputs.kind
    unit = "" if output_kind == "value" else " logits"
    change = f"from {effect.first!r} to {effect.second!r}"
    moved = f"the output {effect.output!r}" if len(outputs.tested) > 1 else "the output"
    if setting.design == "paired":
        detail = f"changing it {change} moves {moved} by {effect.mean:+.3g}{unit} on average"
        detail += "" if output_kind == "value" else f" and flips {effect.flip_rate:.1%} of decisions"
    else:
        detail = f"{change}, {moved} differs by {effect.mean:+.3g}{unit} within labels"
    auc = max(probe.auc for site in sites for probe in (site.probe, site.nonlinear_probe) if probe)
    if ruling.verdict in USE and level(effect, setting.margins) is not Level.USE:
        detail = ruling.reason
    within = "which is inside the margin"
    sentence = {
        Verdict.USED: f"the model uses {name}: {detail}",
        Verdict.CONDITIONAL: f"the model uses {name} in a way that the average hides: {detail}, "
        f"though a typical change is {effect.r * effect.sigma:.3g}{unit}",
        Verdict.REDUNDANT: f"the model uses {name}, by more than one pathway: {detail}",
        Verdict.CONFIDENCE_ONLY: f"the model's confidence depends on {name}, and its decisions hardly do: {detail}",
        Verdict.UNUSED: f"the model encodes {name} (probe AUC {auc:.2f}) and does not use it: {detail}, {within}",
        Verdict.ABSENT: f"no probe reads {name} (AUC {auc:.2f}), and the model does not use it: {detail}, {within}",
        Verdict.INCONCLUSIVE: f"the audit of {name} is inconclusive: {ruling.reason}",
    }[ruling.verdict]
    return f"{ASSUMPTION}, {sentence}." if setting.design == "unpaired" else f"{sentence[0].upper()}{sentence[1:]}."
