"""Is this subspace the one? The verdict on a candidate, which stands beside that on the model."""

from claimcard.card.card import SiteResult
from claimcard.card.evidence import USE, Verdict
from claimcard.card.findings import CandidateResult, CandidateVerdict, Profile
from claimcard.measure.shares import Share
from claimcard.verdict.sentences import named

CARRIES_MOST = 0.5
INERT_WITHIN = 0.25
MOST_OF_THE_SWAP = 0.8
HAS_AN_EFFECT = (*USE, Verdict.CONFIDENCE_ONLY)
CAVEATS = {
    "answer's direction": "But it carries other differences too, so it cannot be told from the answer's own direction.",
    "whole state": "But it spans so much of the layer that it would carry any effect.",
    "illusory": "But the intervention acts through a pathway that real inputs do not use.",
}


def decide_candidate(candidate: CandidateResult, site: SiteResult, profile: Profile) -> CandidateVerdict:
    if site.verdict not in HAS_AN_EFFECT:
        # A share of nearly nothing says nothing, so the candidate's own effect must be shown to be small.
        is_small = profile["patch"].figures.get("inside")
        return "inert" if is_small and site.verdict is not Verdict.INCONCLUSIVE else "inconclusive"
    if candidate.low > CARRIES_MOST:
        return "carries"
    if candidate.low >= -INERT_WITHIN and candidate.high <= INERT_WITHIN:
        return "inert"
    if candidate.low > INERT_WITHIN and candidate.high <= CARRIES_MOST:
        return "partial"
    return "inconclusive"


def headline(
    verdict: CandidateVerdict, candidate: CandidateResult, site: SiteResult, profile: Profile, concept: str
) -> str:
    """What a card's summary opens with when the candidate is the user's own."""
    text = finding(verdict, candidate, site, profile, named(concept), site.name)
    if candidate.auc is not None:
        text += f", and it separates the concept's values with an AUC of {candidate.auc:.2f}"
    return " ".join([f"{text}.", *caveats(verdict, site, profile)])


def finding(
    verdict: CandidateVerdict, candidate: CandidateResult, site: SiteResult, profile: Profile, name: str, place: str
) -> str:
    """A clause about the user's own candidate. `name` is the concept's, and `place` the site's."""
    yours = "Your direction" if profile.rank == 1 else "Your set of directions"
    share = f"{Share(candidate.share, candidate.low, candidate.high)} of the effect of {name} at {place}"
    if site.verdict not in HAS_AN_EFFECT:
        if verdict == "inert":
            return f"{yours} is inert: changing {name} along it at {place} hardly moves the output"
        return f"The test of {yours.lower()} is inconclusive: {place} shows no effect for it to carry"
    if verdict == "carries":
        return f"{yours} carries {share}"
    if verdict == "inconclusive":
        return f"The test of {yours.lower()} is inconclusive: it accounts for {share}"
    return f"{yours} {'is inert' if verdict == 'inert' else 'has a partial role'}: it accounts for {share}"


def caveats(verdict: CandidateVerdict | None, site: SiteResult, profile: Profile) -> list[str]:
    if verdict != "carries":
        return []
    found = [caveat for pattern, caveat in CAVEATS.items() if pattern in profile.patterns]
    if site.swap_share is not None and site.swap_share < MOST_OF_THE_SWAP:
        found.append(f"That layer accounts for only {site.swap_share:z.0%} of the total effect on the output.")
    return found
