"""What was asked, and the answer. No sentence here may claim more than the card's verdict does."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import CLEARED, USE, Verdict
from claimcard.measure.shares import Share
from claimcard.report.signing import doubts, words
from claimcard.verdict.candidate import HAS_AN_EFFECT, MOST_OF_THE_SWAP
from claimcard.verdict.levels import Level, level
from claimcard.verdict.sentences import MANY_GROUPS, at_most, capitalised, counted_ceiling, plural
from claimcard.verdict.stakes import is_small, used_stake
from claimcard.verdict.swap import is_too_small, using_group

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
    if card.design == "unpaired":
        return "Appears used" if card.verdict in USE else "No use found"
    if card.verdict in USE:
        return "Used"
    return "Not used" if card.role == "intended" or card.margins.decisions is None else "Cleared"


def headline(card: ClaimCard) -> str:
    return " ".join(filter(None, [_on_own_direction(card), _on_model(card)]))


def answer(card: ClaimCard) -> list[str]:
    """What the headline rests on, and how far it goes."""
    if card.verdict is Verdict.INCONCLUSIVE:
        lines = ["This is not a pass.", doubts.doubt(card).cause]
    elif card.verdict in USE:
        lines = [_use(card)]
    else:
        lines = list(_clearance(card))
    if card.design == "unpaired":
        name = words.concept(card)
        outcome = "among cases with the same true outcome, " if any(not g.named for g in card.breakdown) else ""
        lines.append(
            f"This assumes that, {outcome}nothing else that matters differs along with {name}, and that it does not "
            "itself cause the outcome.".replace("that, nothing", "that nothing", 1)
        )
    return [*lines, *_caveats_on_own_direction(card)]


def _on_model(card: ClaimCard) -> str:
    name = words.concept(card)
    is_paired = card.design == "paired"
    if card.verdict is Verdict.INCONCLUSIVE:
        return f"This audit could not settle whether the model uses {name}."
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
            f"Of the cases that get {words.decision(stake.decision)}, more than the limit of {words.limit(card)} get "
            "it or lose it because of that alone. Chance does not explain this."
        )
    if level(card.input_effect, card.margins) is not Level.USE:
        if decisions and (stake := used_stake(decisions.classes, card.margins)):
            return f"It decides who gets {words.decision(stake.decision)} in over {words.limit(card)} of such cases."
        if group := using_group(card):
            return f"The use is shown where {words.quoted(group.column)} is {words.quoted(group.value)}."
        if found := card.found_group:
            traits = " and ".join(words.clipped(trait.condition, 60) for trait in found.traits[:2])
            where = f", mostly those where {traits}" if traits else ""
            return f"The use is shown in a group that nobody had named: about {found.share:.0%} of the pairs{where}."
    score = "output" if card.output_kind == "value" else "score"
    moved = f"The model's {score} moves with it by more than the set limit, and chance does not explain this."
    if decisions:
        moved += " The changed decisions alone would not show it, but cases nearer the cut-off would be affected."
    return moved


def _clearance(card: ClaimCard) -> Iterator[str]:
    """Below which limit, and for whom."""
    effect = card.input_effect
    stakes = [stake for stake in card.decisions.contrasts if not is_small(stake)] if card.decisions else []
    if stakes:
        worst = max(stakes, key=lambda stake: stake.ceiling)
        yield (
            f"Of the cases that get {words.decision(worst.decision)}, at most "
            f"{at_most(worst.ceiling, card.margins.share)} get it or lose it because of that alone, allowing for "
            f"chance. The limit is {words.limit(card)}."
        )
        if counted := counted_ceiling(stakes):
            yield f"(Counting alone would allow {counted}. The bound also uses how near each case is to the cut-off.)"
    else:
        mean_limit, _ = card.margins.in_sigmas(effect.sigma)
        score = "probabilities" if card.verdict is Verdict.CONFIDENCE_ONLY else "scores"
        in_units = ""
        if card.output_kind == "value":
            score = "outputs"
            in_units = f", or {words.amount(mean_limit * effect.sigma)}"
        yield (
            f"On average it moves the model's {score} by less than the limit: {100 * mean_limit:.3g}% of how much "
            f"they usually vary between cases{in_units}."
        )
    whom = f"cases like these {effect.total:,}"
    if card.groups < min(MANY_GROUPS, effect.fewest):
        whom = f"the {plural(card.groups, 'set')} of related cases that were tested, and no others"
    held = sum(not is_too_small(group) for group in card.named_groups)
    yield f"This holds for {whom}" + (f", and separately for {plural(held, 'named group')}." if held else ".")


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
