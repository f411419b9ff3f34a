"""What to do about a verdict."""

from collections.abc import Sequence
from itertools import groupby

from claimcard.card.card import Action, SiteResult
from claimcard.card.evidence import OBSERVED, USE, GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.verdict.sentences import capitalised, unclaimed

MAKE_PAIRS = (
    "Without pairs, use cannot be told from confounding. To drop that assumption, make pairs: copy each input, "
    "change only the concept, and give both rows one pair id (claimcard pairs)."
)
RETRAIN = "repair it (claimcard repair) or retrain on balanced data, and keep this audit as a regression test."
STEPS = {
    "record": "Record it as retained information.",
    "improve_data": "This sensitivity is unresolved. Improve the counterfactual data to cover larger changes.",
    "retrain": f"If the concept is a nuisance, {RETRAIN}",
    "narrow": "Narrow the claim to where it was shown, and investigate a conditional shortcut (--by names columns).",
    "check_calibration": "If scores feed a threshold or a ranking, check their calibration for each concept value. "
    "Audit examples nearer the decision boundary.",
    "keep": "This is no fault. Keep the audit as a regression test that the model goes on using the concept.",
    "investigate_neglect": "The model should use this concept. Check the pairs, and that the training data rewards it.",
    "make_pairs": MAKE_PAIRS,
    "review_proxies": "Review each value's observed rate, and decide whether the columns that carry the gap are "
    "legitimate inputs. Changing the concept's own column cannot show this.",
    "none": "Nothing. Claim neither that these sites encode the concept nor that the model uses it.",
}


def action(ruling: Ruling, sites: Sequence[SiteResult], evidence: ModelEvidence, role: str | None) -> Action:
    name, reason = _choose(ruling, sites, evidence, role)
    if name == "gather_evidence":
        _, _, remedy = ruling.reason.rpartition("; ")
        step = f"Claim neither use nor its absence. {capitalised(remedy)}."
    elif name == "retrain" and role:
        step = RETRAIN.capitalize()
    elif name == "record" and not sites:
        step = f"Record that the model was cleared, and keep this audit as a regression test. {_on_release(evidence)}"
    elif name == "record":
        step = f"{STEPS[name]} {_on_release(evidence)}"
    else:
        step = STEPS[name]
    return Action(name=name, reason=reason, step=step)


def _on_release(evidence: ModelEvidence) -> str:
    return "It does not block release" + (", for the cases that were cleared." if unclaimed(evidence) else ".")


def next_step(chosen: Action, evidence: ModelEvidence) -> str:
    needs_pairs = evidence.design == "unpaired" and chosen.name == "gather_evidence" and not evidence.concept_column
    return f"{chosen.step} {MAKE_PAIRS}" if needs_pairs else chosen.step


def _choose(ruling: Ruling, sites: Sequence[SiteResult], evidence: ModelEvidence, role: str | None) -> tuple[str, str]:
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return "gather_evidence", "The evidence shows neither use nor its absence."
    if ruling.verdict in OBSERVED and evidence.concept_column:
        return "review_proxies", "The concept can reach the model only through other columns."
    if ruling.verdict in OBSERVED:
        return "make_pairs", "A comparison of different cases shows neither use nor its absence."
    if ruling.verdict in USE:
        if uneven := _uneven(evidence):
            return "narrow", uneven
        if ruling.verdict is Verdict.CONDITIONAL:
            return "narrow", "The effect varies between inputs, and its average hides it."
        if role == "intended":
            return "keep", "The model uses a concept that it is meant to use."
        flips = evidence.input_effect.flip_rate
        if evidence.decisions and not (evidence.decisions.classes or evidence.decisions.percentile):
            flips = evidence.decisions.flips / evidence.decisions.pairs
        altered = f"{flips:.1%} of decisions" if flips else "the output"
        return "retrain", f"Valid changes of the concept alter {altered}."
    if role == "intended":
        return "investigate_neglect", "Valid changes of the concept leave the decisions as they are."
    if ruling.verdict is Verdict.CONFIDENCE_ONLY:
        return "check_calibration", "The concept moves the model's confidence, and hardly its decisions."
    if far := [site.name for site in sites if site.verdict is Verdict.OFF_MANIFOLD]:
        return "improve_data", f"Only edits far larger than the real changes move the output, first at {far[0]}."
    if ruling.verdict is Verdict.ABSENT:
        return "none", "The concept is neither decodable nor used."
    return "record", "Valid changes of the concept stay inside every margin."


def _uneven(evidence: ModelEvidence) -> str | None:
    """Whether a named column has a group whose effect is surely under half of another's, or of the opposite sign.

    Labels are left out, since even a plain shortcut moves a class's log-odds by different amounts in each.
    """
    effect = evidence.input_effect
    mean_margin, _ = evidence.margins.in_sigmas(effect.sigma)
    sign = 1 if effect.mean >= 0 else -1

    def bounds(group: GroupEffect) -> list[float]:
        """Its interval, turned so that the overall effect is positive."""
        return sorted(sign * end for end in (group.low, group.high) if end is not None)

    measured = filter(bounds, evidence.named_groups)
    for column, members in groupby(measured, key=lambda group: group.column):
        groups = list(members)
        most = max(groups, key=lambda group: bounds(group)[0])
        least = min(groups, key=lambda group: bounds(group)[1])
        floor = bounds(most)[0]
        ceiling = bounds(least)[1]
        if floor > mean_margin * effect.sigma and ceiling < floor / 2:
            return (
                f"The effect varies by {column!r}: {most.mean:+.3g} for {most.value!r}, and {least.mean:+.3g} "
                f"for {least.value!r}."
            )
    return None
