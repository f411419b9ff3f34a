"""What an audit may claim: the rungs of the claim ladder, the claim sentence, and the verdict on the candidate.

The ladder grades the evidence about the candidate subspace, and determines whether it suffices for the user's decision.
"""

from typing import Literal, NamedTuple

from claimcard.evidence.card.card import Boundary, Rung, SiteResult
from claimcard.evidence.card.findings import CandidateResult, CandidateVerdict, Profile
from claimcard.evidence.measurements import CLEARED, USE, ModelEvidence, Verdict
from claimcard.evidence.options import DECISIONS
from claimcard.evidence.records import MAX_MISS, MIN_CARRIED_SHARE, Share, carries
from claimcard.evidence.verdict.counts import format_upper_bound
from claimcard.evidence.verdict.sentences import concept_phrase

MAX_INERT_SHARE = 0.25
MIN_SWAP_SHARE = 0.8
HAS_AN_EFFECT = (*USE, Verdict.CONFIDENCE_ONLY)
CAVEATS = {
    "answer's direction": "But it carries other differences too, so it may just be the answer's own direction.",
    "whole state": "But it spans so much of the layer that it would carry any effect.",
    "illusory": "But the intervention acts through a pathway that real inputs do not use.",
}
FINDINGS = {
    Verdict.USED: "the model uses {concept}",
    Verdict.CONDITIONAL: "the model uses {concept} conditionally",
    Verdict.REDUNDANT: "the model uses {concept} through more than one pathway",
    Verdict.CONFIDENCE_ONLY: "{concept} changes the model's confidence but not its probabilities beyond the margin",
    Verdict.UNUSED: "the effect of {concept} on the output lies inside the margin",
    Verdict.ABSENT: "the effect of {concept} on the output lies inside the margin",
    Verdict.ASSOCIATED: "the output is associated with {concept}, for a cause that was not tested",
    Verdict.NOT_ASSOCIATED: "the output's association with {concept} lies inside the margin",
    Verdict.INCONCLUSIVE: "the audit could neither show nor exclude that the model uses {concept}",
}


class Step(NamedTuple):
    """A rung, the decision that it supports, and the tests that it requires.

    If `needs_all` is false, one passed test suffices as long as none fails. Tests in `if_run` are optional, but must
    not fail.
    """

    rung: str
    decision: str
    meaning: str
    tests: tuple[str, ...]
    needs_all: bool = True
    if_run: tuple[str, ...] = ()


STEPS = (
    Step("visible", "explore", "choosing where to look", ("projection",)),
    Step("decodable", "record", "noting retained information", ("shuffled_labels",)),
    Step("stable", "monitor", "monitoring the concept with a probe", ("stability",), if_run=("across_seeds",)),
    Step("influential", "sensitivity", "reporting a bounded sensitivity", ("patch",)),
    Step(
        "mechanism",
        "release",
        "acting on this subspace, as by deploying an edit",
        ("mediation", "minimal", "selective", "controls", "dose", "specificity", "rescue", "reachability", "illusion"),
    ),
    Step("replicated", "general", "a general claim", ("across_groups", "across_checkpoints"), False),
)


def climb_ladder(profile: Profile) -> list[Rung]:
    """Return each rung's status. A rung that is not reached blocks all higher ones, except for `visible`."""
    statuses = {finding.test: finding.status for finding in profile.findings}
    rungs = []
    has_stopped = False
    for step in STEPS:
        failed = [test for test in (*step.tests, *step.if_run) if statuses.get(test) == "failed"]
        lacking = [test for test in step.tests if statuses.get(test) not in ("passed", "failed")]
        if not step.needs_all and len(lacking) < len(step.tests):
            lacking = []
        status: Literal["reached", "failed", "not run", "blocked"] = "reached"
        if failed:
            status = "failed"
        elif lacking:
            status = "not run"
        elif has_stopped:
            status = "blocked"
        rungs.append(Rung(name=step.rung, status=status, decision=step.decision, missing=failed or lacking))
        if status != "reached" and step.rung != "visible":
            has_stopped = True
    return rungs


def highest_rung(rungs: list[Rung]) -> str | None:
    return next((rung.name for rung in reversed(rungs) if rung.status == "reached"), None)


def _supports(rungs: list[Rung], decision: str) -> bool:
    """Whether the decision's rung, or a higher one, was reached."""
    return any(rung.status == "reached" for rung in rungs[DECISIONS.index(decision) :])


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
    finding = FINDINGS[verdict].format(concept=concept_phrase(concept))

    statistics = (
        f"from {effect.first!r} to {effect.second!r}, {effect.output!r} changes by {effect.mean:+.3g}, "
        f"95% interval {effect.low:+.3g} to {effect.high:+.3g}"
    )
    if rate := evidence.decisions:
        interval = f"95% interval {rate.low:.1%} to {format_upper_bound(rate.high)}"
        statistics = f"flip rate {rate.share:.1%}, {interval}; {statistics}"

    internals = "nothing was probed, so no claim is made about the model's activations"
    if profile:
        internals = f"at {profile.site}, {_about_candidate(profile, highest_rung(rungs))}"
    limits = f"{boundary.edit}; margins {evidence.margins}; data {boundary.data}; seed {boundary.seed}"
    return f"For {model}, on {sample}, {finding} ({statistics}); {internals} ({limits})."


def _about_candidate(profile: Profile, rung: str | None) -> str:
    subspace = f"a rank-{profile.rank} {profile.method.replace('_', '-')} subspace"
    if profile.method in ("vector", "linear_model"):
        subspace = f"the given rank-{profile.rank} subspace"
    is_own = profile.fitted_on is None
    if rung in (None, "visible"):
        return f"{'the given subspace was not' if is_own else 'no linear probe was'} shown to decode it"
    auc = profile["shuffled_labels"]["auc"]
    how = "decodable from the given subspace, with a fitted sign" if is_own else "linearly decodable"
    decodable = f"it is {how} (held-out AUC {auc:.2f})"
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
    rungs: list[Rung], decision: str | None, verdict: Verdict, evidence: ModelEvidence, profile: Profile
) -> tuple[bool | None, str]:
    """Return whether the evidence is enough for the user's decision, and a sentence that explains why."""
    top = highest_rung(rungs)
    reached = f"The evidence reaches {top!r}" if top else "The evidence reaches no rung"
    if decision is None:
        return None, f"{reached}. Name the audit's purpose (--decision) to run the tests that it needs."
    step = STEPS[DECISIONS.index(decision)]
    if verdict in CLEARED and evidence.design == "paired" and decision in ("sensitivity", "release"):
        return True, (
            f"The pairs clear the model, which is enough for {decision!r}. The ladder grades a subspace that "
            f"carries an effect, and this model shows none beyond the margin. {reached}."
        )
    if evidence.design == "unpaired" and decision in ("release", "general"):
        return False, f"Without pairs, the evidence is not enough for {decision!r}: confounding is not excluded."
    if decision == "monitor" and _supports(rungs, decision):
        finding = profile["monitoring"]
        is_enough = finding.status == "passed"
        link = "and the probe is" if is_enough else "but the probe is not shown to be"
        return is_enough, f"{reached}, {link} enough for 'monitor', which needs a recall above half. {finding.summary}"
    if _supports(rungs, decision):
        return True, f"{reached}, which is enough for {decision!r}: {step.meaning}."
    needed = rungs if decision == "explore" else rungs[1:]  # `visible` blocks no other rung.
    stop = next(rung for rung in needed if rung.status in ("failed", "not run"))
    caveat = " That limits what may be said of the subspace. The verdict on the model stands." if verdict in USE else ""
    return False, (
        f"{reached}, which is not enough for {decision!r}: {step.meaning} needs {step.rung!r}. "
        f"It stops at {stop.name!r} ({stop.status}: {', '.join(stop.missing)}).{caveat}"
    )


def sufficiency_without_sites(
    decision: str | None, verdict: Verdict, evidence: ModelEvidence
) -> tuple[bool | None, str]:
    """Like `sufficiency`, for an audit without sites, which supports only decisions based on the input effect."""
    outputs_only = "Nothing was probed, so the evidence is the model's outputs alone"
    if decision is None:
        return None, f"{outputs_only}."
    insufficient = f"{outputs_only}, which is not enough for {decision!r}"
    if decision == "general":
        return False, f"{insufficient}: a general claim needs a mechanism that replicates."
    if decision not in ("sensitivity", "release"):
        meaning = STEPS[DECISIONS.index(decision)].meaning
        return False, f"{insufficient}: {meaning} needs sites inside a network."
    if verdict is Verdict.INCONCLUSIVE:
        return False, f"{insufficient}: the outputs show neither use nor its absence."
    if evidence.design == "unpaired":
        return False, f"{insufficient}: without pairs, a gap between outputs may come from confounding."
    if verdict in CLEARED:
        return True, f"The pairs clear the model, which is enough for {decision!r}. Nothing was probed."
    if decision == "sensitivity":
        return True, "The pairs measure the effect, which is enough for 'sensitivity'. Nothing was probed."
    return False, f"{insufficient}: the pairs do not clear the model, and no site to edit was searched for."


def decide_candidate(candidate: CandidateResult, site: SiteResult, profile: Profile) -> CandidateVerdict:
    if site.verdict not in HAS_AN_EFFECT:
        # A share of a negligible effect is meaningless, so the candidate's own effect must be shown to be small.
        is_small = profile["patch"].figures.get("inside")
        return "inert" if is_small and site.verdict is not Verdict.INCONCLUSIVE else "inconclusive"
    if candidate.low > MIN_CARRIED_SHARE:
        return "carries" if carries(candidate.low, candidate.miss or 0) else "partial"
    if candidate.low >= -MAX_INERT_SHARE and candidate.high <= MAX_INERT_SHARE:
        return "inert"
    if candidate.low > MAX_INERT_SHARE and candidate.high <= MIN_CARRIED_SHARE:
        return "partial"
    return "inconclusive"


def headline(
    verdict: CandidateVerdict, candidate: CandidateResult, site: SiteResult, profile: Profile, concept: str
) -> str:
    """Return the opening of a card's summary when the user supplied the candidate."""
    text = finding(verdict, candidate, site, profile, concept_phrase(concept), site.name)
    if candidate.auc is not None:
        text += f", and it separates the concept's values with an AUC of {candidate.auc:.2f}"
        if (candidate.auc_high or 1) < 0.5:
            text += ", so its sign is inverted"
    return " ".join([f"{text}.", *caveats(verdict, site, profile)])


def finding(
    verdict: CandidateVerdict, candidate: CandidateResult, site: SiteResult, profile: Profile, name: str, place: str
) -> str:
    """Return a clause about the user's candidate. `name` refers to the concept, and `place` to the site."""
    yours = "Your direction" if profile.rank == 1 else "Your set of directions"
    share = f"{Share(candidate.share, candidate.low, candidate.high)} of the effect of {name} at {place}"
    if site.verdict not in HAS_AN_EFFECT:
        if verdict == "inert":
            return f"{yours} is inert: changing {name} along it at {place} hardly moves the output"
        return f"The test of {yours.lower()} is inconclusive: {place} shows no effect for it to carry"
    if verdict == "carries":
        return f"{yours} carries {share}"
    if verdict == "partial" and candidate.low > MIN_CARRIED_SHARE and (candidate.miss or 0) > MAX_MISS:
        share += f" on average, but misses the effect on each pair by {candidate.miss:.0%}"
    if verdict == "inconclusive":
        return f"The test of {yours.lower()} is inconclusive: it accounts for {share}"
    return f"{yours} {'is inert' if verdict == 'inert' else 'has a partial role'}: it accounts for {share}"


def caveats(verdict: CandidateVerdict | None, site: SiteResult, profile: Profile) -> list[str]:
    if verdict != "carries":
        return []
    sentences = [caveat for pattern, caveat in CAVEATS.items() if pattern in profile.patterns]
    if site.swap_share is not None and site.swap_share < MIN_SWAP_SHARE:
        sentences.append(f"That layer accounts for only {site.swap_share:z.0%} of the total effect on the output.")
    return sentences
