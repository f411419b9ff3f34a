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
    """What a card opens with when the candidate is the user's own."""
    yours = "Your direction" if profile.rank == 1 else "Your subspace"
    effect = f"the effect of {named(concept)} at {site.name}"
    share = Share(candidate.share, candidate.low, candidate.high)
    if site.verdict not in HAS_AN_EFFECT:
        text = f"{yours} is inert: changing {named(concept)} along it at {site.name} hardly moves the output"
        if verdict != "inert":
            text = f"The test of {yours.lower()} is inconclusive: {site.name} shows no effect for it to carry"
    elif verdict == "carries":
        text = f"{yours} carries {share} of {effect}"
    elif verdict == "inconclusive":
        text = f"The test of {yours.lower()} is inconclusive: it accounts for {share} of {effect}"
    else:
        standing = "is inert" if verdict == "inert" else "has a partial role"
        text = f"{yours} {standing}: it accounts for {share} of {effect}"
    if candidate.auc is not None:
        text += f", and it tells the concept's values apart with an AUC of {candidate.auc:.2f}"

    sentences = [f"{text}."]
    if verdict == "carries":
        sentences += _caveats(site, profile)
    return " ".join(sentences)


def _caveats(site: SiteResult, profile: Profile) -> list[str]:
    caveats = []
    if "answer's direction" in profile.patterns:
        caveats.append("But it carries other differences too, so it cannot be told from the answer's own direction.")
    if "whole state" in profile.patterns:
        caveats.append("But it spans so much of the site that it would carry any effect.")
    if "illusory" in profile.patterns:
        caveats.append("But the patch gets there by a pathway that real inputs do not use.")
    if site.swap_share is not None and site.swap_share < MOST_OF_THE_SWAP:
        caveats.append(f"That site accounts for {site.swap_share:z.0%} of the concept's effect on the model.")
    return caveats
