"""The card's plain sentences: what was found, and what to do next."""

from collections.abc import Sequence

from claimcard.auditing.decide import Ruling
from claimcard.auditing.evidence import USE, Setting, SiteEvidence, Verdict
from claimcard.auditing.levels import Level, level

ASSUMPTION = "Assuming that nothing confounds the concept given the label, and that it does not cause the label"
MAKE_PAIRS = (
    "Without pairs, use cannot be told from confounding. To drop that assumption, make pairs: copy each input, "
    "change only the concept, and give both rows one pair id."
)
NEXT_STEPS = {
    Verdict.USED: "If the model should not rely on this concept, retrain on data where it is balanced, and keep this "
    "audit as a regression test. To locate the use, audit narrower sites, such as the differing tokens (@diff).",
    Verdict.CONDITIONAL: "Claim no average effect. Break the effect down by the columns that may matter (--by), "
    "and audit those inputs apart.",
    Verdict.REDUNDANT: "Editing one site will not remove the use. If the concept is a nuisance, retrain on balanced "
    "data, and keep this audit as a regression test.",
    Verdict.CONFIDENCE_ONLY: "Decisions on these examples hold. If scores feed a threshold or a ranking, check the "
    "calibration for each concept value, and audit examples nearer the decision boundary.",
    Verdict.UNUSED: "Record the concept as retained information. Do not claim that the model relies on it.",
    Verdict.ABSENT: "Claim neither that these sites encode the concept nor that the model uses it.",
}


def named(concept: str) -> str:
    return "the concept" if concept == "concept" else repr(concept)


def summary(ruling: Ruling, sites: Sequence[SiteEvidence], setting: Setting, concept: str, output_kind: str) -> str:
    """The one sentence that a card opens with."""
    effect, name = setting.input_effect, named(concept)
    unit = "" if output_kind == "value" else " logits"
    change = f"from {effect.first!r} to {effect.second!r}"
    moved = f"{effect.output!r}" if effect.others else "the output"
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


def next_step(ruling: Ruling, setting: Setting) -> str:
    remedy = ruling.reason.rpartition("; ")[2]
    step = NEXT_STEPS.get(ruling.verdict, f"Claim neither use nor its absence. {remedy[0].upper()}{remedy[1:]}.")
    return f"{step} {MAKE_PAIRS}" if setting.design == "unpaired" else step
