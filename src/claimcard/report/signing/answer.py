"""What was asked, and the answer. No sentence here may claim more than the card's verdict does."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import CLEARED, OBSERVED, RULE, USE, Verdict
from claimcard.measure.shares import Share
from claimcard.report.signing import words
from claimcard.verdict.candidate import HAS_AN_EFFECT, MOST_OF_THE_SWAP
from claimcard.verdict.counts import error_change
from claimcard.verdict.levels import Level, level
from claimcard.verdict.sentences import about_the_column, capitalised, clearance
from claimcard.verdict.stakes import used_errors, used_stake
from claimcard.verdict.swap import using_group

CAVEATS = {
    "answer's direction": "But it carries other differences too, so it stands for the model's answer itself.",
    "whole state": "But it covers so much of that place that it would carry any effect.",
    "illusory": "But the test reaches the answer by a route that real cases do not take.",
}


def question(card: ClaimCard) -> list[str]:
    name = words.concept(card)
    asked = [f"Does the model's answer depend on {name}?"]
    if card.design == "paired":
        asked.append(f"It was given {card.input_effect.total:,} pairs: versions of one case that differ only in that.")
    else:
        asked.append(f"Its answers were compared across {card.rows:,} different cases, each taken as it is.")
    if card.role == "intended":
        asked.append("The model is meant to use it.")
    if card.candidate and card.candidate.own:
        asked.append("And does it pass through your direction, the pattern inside the model that you supplied?")
    return asked


def standing(card: ClaimCard) -> str:
    """The verdict on the model, as a label."""
    if card.verdict is Verdict.INCONCLUSIVE:
        return "Not settled"
    if card.verdict is Verdict.CONFIDENCE_ONLY:
        return "Scores only"
    if card.verdict in OBSERVED:
        return "Associated" if card.verdict is Verdict.ASSOCIATED else "No association"
    if card.design == "unpaired":  # Under an earlier rule.
        return "Appears used" if card.verdict in USE else "No use found"
    if card.verdict in USE:
        return "Used"
    return "Not used" if card.role == "intended" or card.margins.decisions is None else "Cleared"


def headline(card: ClaimCard) -> str:
    return " ".join(
        filter(None, [about_the_column(card, words.concept(card)), _on_own_direction(card), _on_model(card)])
    )


def answer(card: ClaimCard) -> list[str]:
    """What the headline rests on, and how far it goes."""
    if card.rule != RULE:
        lines = [f"This verdict was given under an earlier rule ({card.rule!r}), and a new audit may not repeat it."]
        lines += ["This is not a pass."] if card.verdict is Verdict.INCONCLUSIVE else []
    elif card.verdict is Verdict.INCONCLUSIVE:
        lines = ["This is not a pass.", f"{capitalised(words.shortened(card.reason.rpartition('; ')[0]))}."]
    elif card.verdict in OBSERVED:
        lines = _association(card)
    elif card.verdict in USE:
        lines = [_use(card)]
    else:
        lines = [*map(words.shortened, clearance(card)), f"This holds for cases like these {card.pairs:,} pairs."]
    if card.concept_column:
        lines = [*_observed_rates(card), *lines]
    return [*lines, *_caveats_on_own_direction(card)]


def _on_model(card: ClaimCard) -> str:
    name = words.concept(card)
    is_paired = card.design == "paired"
    if card.verdict is Verdict.INCONCLUSIVE:
        return f"This audit could not settle whether the model uses {name}."
    if card.verdict in OBSERVED:
        return f"The model's answers {'differ' if card.verdict is Verdict.ASSOCIATED else 'hardly differ'} by {name}."
    if card.verdict in USE:
        where = " in some cases, which an average would hide" if card.verdict is Verdict.CONDITIONAL else ""
        return f"The model {'uses' if is_paired else 'appears to use'} {name}{where}."
    if card.verdict in CLEARED:
        return f"The model does not {'' if is_paired else 'appear to '}use {name} beyond the set limit."
    if is_paired:
        return f"How sure the model is depends on {name}, and its decisions hardly do."
    return f"How sure the model is appears to depend on {name}, and its decisions hardly do."


def _use(card: ClaimCard) -> str:
    decisions = card.decisions
    if decisions and (stake := used_stake([decisions, *decisions.contrasts], card.margins)):
        return (
            f"Of the cases that get {words.shortened(stake.decision)}, more than the limit of {words.limit(card)} "
            "get it or lose it because of that alone. Chance does not explain this."
        )
    if level(card.input_effect, card.margins) is not Level.USE:
        if decisions and (stake := used_stake(decisions.classes, card.margins)):
            return f"It decides who gets {words.shortened(stake.decision)} in over {words.limit(card)} of such cases."
        if change := used_errors(card):
            return f"It changes the model's errors: {words.shortened(error_change(change))}."
        if group := using_group(card):
            return f"The use is shown where {words.quoted(group.column)} is {words.quoted(group.value)}."
        if found := card.found_group:
            traits = " and ".join(words.clipped(trait.condition, 60) for trait in found.traits[:2])
            where = f", mostly those where {traits}" if traits else ""
            return f"The use is shown in a group that nobody had named: about {found.share:.0%} of the pairs{where}."
    score = "output" if card.output_kind == "value" else "score"
    moved = f"The model's {score} moves with it by more than the set limit, and chance does not explain this."
    if decisions and not decisions.percentile:
        moved += " The changed decisions alone would not show it, but cases nearer the cut-off would be affected."
    return moved


def _association(card: ClaimCard) -> list[str]:
    among = " among cases with the same true outcome" if any(not group.named for group in card.breakdown) else ""
    if card.verdict is Verdict.NOT_ASSOCIATED:
        return [
            f"The gap between the groups' scores{among} is within the set limit.",
            "This is not a pass: other differences between the groups could hide an effect.",
        ]
    group = None if level(card.input_effect, card.margins) is Level.USE else using_group(card)
    where = f" where {words.quoted(group.column)} is {words.quoted(group.value)}" if group else ""
    return [
        f"The gap between the groups' scores{among} is beyond the set limit{where}, and chance does not explain it.",
        f"The groups may differ in more than {words.concept(card)}, so this does not show the cause.",
    ]


def _observed_rates(card: ClaimCard) -> Iterator[str]:
    if not (card.values and card.values.are_observed):
        return
    yield f"In the data as it is, {words.shortened(card.values.summary[0].lower() + card.values.summary[1:])}"
    if proxies := [words.quoted(proxy.column) for proxy in card.proxies if proxy.is_proxy]:
        yield f"Part of that gap comes through {words.listed(proxies)}."


def _on_own_direction(card: ClaimCard) -> str | None:
    if not (card.candidate and card.candidate.own and card.profile):
        return None
    yours = "your direction" if card.profile.rank == 1 else "your set of directions"
    share = Share(card.candidate.share, card.candidate.low, card.candidate.high)
    effect = f"the effect of {words.concept(card)} at the place tested"
    if card.sites[card.profile.site].verdict not in HAS_AN_EFFECT:
        if card.candidate_verdict == "inert":
            return f"{capitalised(yours)} is inert: a change along it hardly moves the model's answer."
        return f"The test of {yours} is inconclusive: the place tested shows no effect for it to carry."
    if card.candidate_verdict == "carries":
        return f"{capitalised(yours)} carries {share} of {effect}."
    if card.candidate_verdict == "inconclusive":
        return f"The test of {yours} is inconclusive: it accounts for {share} of {effect}."
    role = "is inert" if card.candidate_verdict == "inert" else "has a partial role"
    return f"{capitalised(yours)} {role}: it accounts for {share} of {effect}."


def _caveats_on_own_direction(card: ClaimCard) -> Iterator[str]:
    if not (card.candidate and card.candidate.own and card.profile):
        return
    tested = f"Your direction was tested at {words.clipped(card.profile.site, 48)}"
    if card.candidate.auc is not None:
        tested += f", and tells two cases' values apart {card.candidate.auc:.0%} of the time (guessing gives 50%)"
    yield f"{tested}."
    if card.candidate_verdict == "carries":
        yield from (caveat for pattern, caveat in CAVEATS.items() if pattern in card.profile.patterns)
        swap_share = card.sites[card.profile.site].swap_share
        if swap_share is not None and swap_share < MOST_OF_THE_SWAP:
            yield f"That place accounts for only {swap_share:z.0%} of the whole effect."
