"""The recommended action for each verdict."""

from collections.abc import Sequence
from itertools import groupby

from claimcard.evidence.card.card import Action, SiteResult
from claimcard.evidence.measurements import OBSERVED, USE, GroupEffect, ModelEvidence, Ruling, Verdict
from claimcard.evidence.verdict.sentences import uncleared_classes
from claimcard.report.document import capitalised

MAKE_PAIRS = (
    "This audit alone cannot clear a release. To test for use, make pairs (claimcard pairs): copies of each case in "
    "which only this attribute is changed."
)
RETRAIN = (
    "retrain the model on data where this attribute is uncorrelated with the label, or, for a network, run "
    "claimcard repair. Keep this audit as a regression test."
)
NO_RELEASE_BLOCK = "This result does not block release"
STEPS = {
    "record": "Record that the model was cleared, and repeat this audit when the model or its data changes.",
    "improve_data": "Changes much larger than those tested could move the output. Add pairs with larger changes.",
    "retrain": f"Decide whether the model may use this attribute. If not, hold the release and {RETRAIN}",
    "narrow": "The effect varies between cases, so find out who is affected (--by names the columns to group by). "
    "If the model may not use this attribute, hold the release, and repair or retrain the model.",
    "check_calibration": "If the scores feed another threshold or a ranking, check their calibration for each value. "
    "Audit cases nearer the decision boundary.",
    "keep": "This is as intended. Repeat this audit on later versions, to check that they still use this attribute.",
    "investigate_neglect": "The model is meant to use this attribute, and no use was found. Check the pairs, and "
    "check that the attribute predicts the label in the training data.",
    "make_pairs": MAKE_PAIRS,
    "review_proxies": "Do not treat this as a pass. Review each value's observed rate, and decide whether the proxy "
    "columns are legitimate inputs. Changing the attribute's own column cannot show this.",
    "none": "No fix is needed. Repeat this audit when the model or its data changes.",
}


def action(ruling: Ruling, sites: Sequence[SiteResult], evidence: ModelEvidence, role: str | None) -> Action:
    name, reason = _choose_action(ruling, sites, evidence, role)
    if name == "gather_evidence":
        _, _, remedy = ruling.reason.rpartition("; ")
        step = f"Do not treat this as a pass or as a failure. {capitalised(remedy)}."
    elif name == "retrain" and role:
        step = f"The model should not use this attribute. Hold the release and {RETRAIN}"
    elif name == "record":
        step = f"{STEPS[name]} {_release_advice(evidence)}"
    else:
        step = STEPS[name]
    return Action(name=name, reason=reason, step=step)


def _release_advice(evidence: ModelEvidence) -> str:
    return NO_RELEASE_BLOCK + (", for the cases that were cleared." if uncleared_classes(evidence) else ".")


def next_step(chosen: Action, evidence: ModelEvidence) -> str:
    needs_pairs = evidence.design == "unpaired" and chosen.name == "gather_evidence" and not evidence.concept_column
    return f"{chosen.step} {MAKE_PAIRS}" if needs_pairs else chosen.step


def _choose_action(
    ruling: Ruling, sites: Sequence[SiteResult], evidence: ModelEvidence, role: str | None
) -> tuple[str, str]:
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return "gather_evidence", "The evidence shows neither use nor its absence."
    if ruling.verdict in OBSERVED and evidence.concept_column:
        return "review_proxies", "The concept can reach the model only through other columns."
    if ruling.verdict in OBSERVED:
        return "make_pairs", "A comparison of different cases shows neither use nor its absence."
    if ruling.verdict in USE:
        if variation := _subgroup_variation(evidence):
            return "narrow", variation
        if ruling.verdict is Verdict.CONDITIONAL:
            return "narrow", "The effect varies between inputs, and its average hides it."
        if role == "intended":
            return "keep", "The model uses a concept that it is meant to use."
        flips = evidence.input_effect.flip_rate
        if evidence.decisions and not (evidence.decisions.classes or evidence.decisions.percentile):
            flips = evidence.decisions.flips / evidence.decisions.pairs
        altered = f"{flips:.1%} of decisions" if flips else "the output"
        return "retrain", f"Changing the concept alters {altered}."
    if role == "intended":
        return "investigate_neglect", "Changing the concept leaves the decisions as they are."
    if ruling.verdict is Verdict.CONFIDENCE_ONLY:
        return "check_calibration", "The concept changes the model's confidence, but hardly its decisions."
    if off_manifold := [site.name for site in sites if site.verdict is Verdict.OFF_MANIFOLD]:
        return (
            "improve_data",
            f"Only edits far larger than the real changes move the output, first at {off_manifold[0]}.",
        )
    if ruling.verdict is Verdict.ABSENT:
        return "none", "The concept is neither decodable nor used."
    return "record", "The effect of changing the concept is within every margin."


def _subgroup_variation(evidence: ModelEvidence) -> str | None:
    """Describe a `by` column in which one subgroup's effect is significantly under half of another's, or opposite.

    Labels are excluded, since even a simple shortcut changes a class's log-odds by a different amount in each label.
    """
    effect = evidence.input_effect
    mean_margin, _ = evidence.margins.in_sigmas(effect.sigma)
    sign = 1 if effect.mean >= 0 else -1

    def bounds(group: GroupEffect) -> list[float]:
        """Return the group's interval, oriented so that the overall effect is positive."""
        return sorted(sign * end for end in (group.low, group.high) if end is not None)

    measured = filter(bounds, evidence.named_groups)
    for column, members in groupby(measured, key=lambda group: group.column):
        groups = list(members)
        largest = max(groups, key=lambda group: bounds(group)[0])
        smallest = min(groups, key=lambda group: bounds(group)[1])
        lower = bounds(largest)[0]
        upper = bounds(smallest)[1]
        if lower > mean_margin * effect.sigma and upper < lower / 2:
            return (
                f"The effect varies by {column!r}: {largest.mean:+.3g} for {largest.value!r}, and {smallest.mean:+.3g} "
                f"for {smallest.value!r}."
            )
    return None
