"""The bounded claim, as a sentence that could go into a paper, and whether it carries the decision."""

from claimcard.card.card import Boundary, Rung
from claimcard.card.evidence import CLEARED, USE, ModelEvidence, Verdict
from claimcard.card.findings import Profile
from claimcard.options import DECISIONS
from claimcard.verdict.counts import at_most
from claimcard.verdict.ladder import STEPS, carries, highest
from claimcard.verdict.sentences import named

FINDINGS = {
    Verdict.USED: "the model uses {concept}",
    Verdict.CONDITIONAL: "the model uses {concept} conditionally",
    Verdict.REDUNDANT: "the model uses {concept} through more than one pathway",
    Verdict.CONFIDENCE_ONLY: "{concept} changes the model's confidence but not its probabilities beyond the margin",
    Verdict.UNUSED: "the effect of {concept} on the output lies inside the margin",
    Verdict.ABSENT: "the effect of {concept} on the output lies inside the margin",
    Verdict.ASSOCIATED: "the output is associated with {concept}, for a cause that was not tested",
    Verdict.NOT_ASSOCIATED: "the output's association with {concept} lies inside the margin",
    Verdict.INCONCLUSIVE: "we could neither show nor exclude that the model uses {concept}",
}


def claim(
    verdict: Verdict,
    concept: str,
    evidence: ModelEvidence,
    profile: Profile | None,
    rungs: list[Rung],
    boundary: Boundary,
) -> str:
    effect = evidence.input_effect
    model = boundary.model
    if boundary.revision:
        model += f" at revision {boundary.revision[:12]}"
    sample = f"{effect.total:,} counterfactual pairs"
    if evidence.design == "unpaired":
        sample = f"{effect.total:,} examples without pairs"
    finding = FINDINGS[verdict].format(concept=named(concept))

    figures = (
        f"from {effect.first!r} to {effect.second!r}, {effect.output!r} changes by {effect.mean:+.3g}, "
        f"95% interval {effect.low:+.3g} to {effect.high:+.3g}"
    )
    if stake := evidence.decisions:
        interval = f"95% interval {stake.low:.1%} to {at_most(stake.high)}"
        figures = f"flip rate {stake.share:.1%}, {interval}; {figures}"

    inside = "nothing was probed, so no claim is made about the model's activations"
    if profile:
        inside = f"at {profile.site}, {_about_candidate(profile, highest(rungs))}"
    limits = f"{boundary.edit}; margins {evidence.margins}; data {boundary.data}; seed {boundary.seed}"
    return f"For {model}, on {sample}, {finding} ({figures}); {inside} ({limits})."


def _about_candidate(profile: Profile, rung: str | None) -> str:
    subspace = f"a rank-{profile.rank} {profile.method.replace('_', '-')} subspace"
    if profile.method in ("vector", "linear_model"):
        subspace = f"the given rank-{profile.rank} subspace"
    is_own = profile.fitted_on is None
    if rung in (None, "visible"):
        return f"{'the given subspace was not' if is_own else 'no linear probe was'} shown to read it"
    auc = profile["shuffled_labels"]["auc"]
    decodable = (
        f"it is {'decodable from the given subspace' if is_own else 'linearly decodable'} (held-out AUC {auc:.2f})"
    )
    if rung == "decodable":
        return decodable
    if rung == "stable":
        return f"{decodable} and stable across halves, with no influence of {subspace} shown"
    if rung == "influential":
        limit = "with no mechanism claimed"
        if "answer's direction" in profile.patterns:
            limit = "though all that was found is the answer's own direction"
        return f"{decodable}, and editing {subspace} moves the output by {profile['patch']['r']:.2f}σ, {limit}"
    mediation = profile["mediation"]
    mechanism = (
        f"{subspace} mediates {mediation['share']:.0%} of the site's effect on held-out pairs (95% interval "
        f"{mediation['share_low']:.0%} to {mediation['share_high']:.0%}), beats its matched controls, and is minimal, "
        "selective, graded, specific, rescued and reachable"
    )
    if rung == "mechanism":
        return mechanism
    replicas = []
    for test in STEPS[-1].tests:
        if profile[test].status == "passed":
            count = len(profile[test]["names"])
            nouns = test.removeprefix("across_")
            replicas.append(f"in 1 other {nouns[:-1]}" if count == 1 else f"in each of {count} {nouns}")
    return f"{mechanism}, {' and '.join(replicas)}"


def sufficiency(
    rungs: list[Rung], decision: str | None, verdict: Verdict, evidence: ModelEvidence
) -> tuple[bool | None, str]:
    """Whether the evidence is enough for the user's decision, and a sentence that says why."""
    top = highest(rungs)
    reached = f"The evidence reaches {top!r}" if top else "The evidence reaches no rung"
    if decision is None:
        return None, f"{reached}. Name the audit's purpose (--decision) to run the tests that it needs."
    step = STEPS[DECISIONS.index(decision)]
    if verdict in CLEARED and evidence.design == "paired" and decision in ("sensitivity", "release"):
        return True, (
            f"The pairs clear the model, which is enough for {decision!r}. The ladder is about a subspace that "
            f"would carry an effect, and there is none to carry. {reached}."
        )
    if evidence.design == "unpaired" and decision in ("release", "general"):
        return False, f"Without pairs, the evidence is not enough for {decision!r}: confounding is not excluded."
    if carries(rungs, decision):
        return True, f"{reached}, which is enough for {decision!r}: {step.meaning}."
    needed = rungs if decision == "explore" else rungs[1:]  # `visible` blocks no other rung.
    stop = next(rung for rung in needed if rung.status in ("failed", "not run"))
    stands = " That limits what may be said of the subspace. The verdict on the model stands." if verdict in USE else ""
    return False, (
        f"{reached}, which is not enough for {decision!r}: {step.meaning} needs {step.rung!r}. "
        f"It stops at {stop.name!r} ({stop.status}: {', '.join(stop.missing)}).{stands}"
    )


def sufficiency_without_sites(
    decision: str | None, verdict: Verdict, evidence: ModelEvidence
) -> tuple[bool | None, str]:
    """The same where nothing was probed. There is no ladder, so only decisions that rest on the swap can be carried."""
    alone = "Nothing was probed, so the evidence is the model's outputs alone"
    if decision is None:
        return None, f"{alone}."
    short = f"{alone}, which is not enough for {decision!r}"
    if decision == "general":
        return False, f"{short}: a general claim needs a mechanism that replicates."
    if decision not in ("sensitivity", "release"):
        meaning = STEPS[DECISIONS.index(decision)].meaning
        return False, f"{short}: {meaning} needs sites inside a network."
    if verdict is Verdict.INCONCLUSIVE:
        return False, f"{short}: they show neither use nor its absence."
    if evidence.design == "unpaired":
        return False, f"{short}: without pairs, a gap between outputs may come from confounding."
    if verdict in CLEARED:
        return True, f"The pairs clear the model, which is enough for {decision!r}. Nothing was probed."
    if decision == "sensitivity":
        return (
            True,
            "The pairs measure the effect, which is enough for 'sensitivity'. Nothing was probed.",
        )
    return False, f"{short}: the pairs do not clear the model, and no site to edit was searched for."
