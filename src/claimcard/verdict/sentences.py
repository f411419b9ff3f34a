"""The words that a card opens with. They are for a reader who knows none of our terms."""

import math
from collections.abc import Iterator, Sequence

from claimcard.card.evidence import USE, FoundGroup, ModelEvidence, Ruling, Verdict
from claimcard.core.outputs import Outputs
from claimcard.core.record import Value
from claimcard.measure.records import ANY_ANSWER, Decisions, Effect, Stake
from claimcard.verdict.levels import Level, level
from claimcard.verdict.stakes import FEWEST_AT_STAKE, is_small, used_stake
from claimcard.verdict.swap import is_too_small, using_group

ASSUMPTION = "Assuming that nothing confounds the concept given the label, and that it does not cause the label"
MANY_GROUPS = 100
MOST_NAMED = 3


def named(concept: str) -> str:
    return "the concept" if concept == "concept" else repr(concept)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def at_most(bound: float, limit: float = math.inf) -> str:
    """An upper bound as a percentage, rounded up and never to 0. It gains digits rather than seem to reach `limit`."""
    for digits in range(1, 7):
        steps = 10 ** (digits + 2)
        rounded = max(math.ceil(round(bound * steps, 6)), 1) / steps
        if rounded < limit or bound >= limit:
            break
    return f"{rounded:.{digits}%}"


def counted_ceiling(cleared: Sequence[Stake]) -> str | None:
    """The bound from counts alone, where a reader would see that it is above the bound that clears."""
    counted_bound = max(stake.high for stake in cleared)
    bound = max(stake.ceiling for stake in cleared)
    return at_most(counted_bound) if counted_bound > bound and at_most(counted_bound) != at_most(bound) else None


def summary(ruling: Ruling, evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    """The answer, how many decisions change and which way, and for a cleared model the margin and for whom."""
    name = named(concept)
    if ruling.verdict is Verdict.INCONCLUSIVE:
        text = f"the audit of {name} is inconclusive: {ruling.reason}."
        if evidence.decisions and evidence.decisions.flips and "cases that get" not in ruling.reason:
            text += f" {capitalised(counted(evidence.decisions))}."
    elif ruling.verdict in USE:
        text = f"the model uses {name}{_use(ruling.verdict, evidence, outputs)}."
    else:
        answer = f"the model does not use {name} beyond the margin"
        if ruling.verdict is Verdict.CONFIDENCE_ONLY:
            answer = f"the model's confidence depends on {name}, and its decisions hardly do"
        figures = _measured(evidence.input_effect, evidence.decisions, evidence, outputs)
        text = " ".join([f"{answer}: {figures}.", *_scope(ruling.verdict, evidence)])
    return f"{ASSUMPTION}, {text}" if evidence.design == "unpaired" else capitalised(text)


def counted(stake: Stake) -> str:
    """How many decisions change, and which way."""
    if stake.decision == ANY_ANSWER:
        text = f"{stake.flips:,} of {stake.pairs:,} top answers change between {stake.first!r} and {stake.second!r}"
        if isinstance(stake, Decisions) and stake.changes and stake.changes[0].pairs > 1:
            change = stake.changes[0]
            text += f", most often from {change.before!r} to {change.after!r} ({change.pairs:,})"
        return text
    if not stake.at_stake:
        return f"no example gets {stake.decision} under either value"
    cases = "1 case that gets" if stake.at_stake == 1 else f"{stake.at_stake:,} cases that get"
    if not stake.flips:
        values = f"{_as(stake.first)} or {stake.second!r}"
        return f"of {cases} {stake.decision} {values}, none gets it under only one"
    return (
        f"of {cases} {stake.decision} under either value, {stake.only_second:,} "
        f"{'gets' if stake.only_second == 1 else 'get'} it only {_as(stake.second)}, and {stake.only_first:,} only "
        f"{_as(stake.first)} ({stake.share:.1%})"
    )


def _as(value: Value) -> str:
    """A bare number would read as one more count."""
    return f"as {value!r}" if isinstance(value, str) else f"with the value {value}"


def _moved(effect: Effect, evidence: ModelEvidence, outputs: Outputs) -> str:
    noun = "output" if outputs.kind == "value" else "score"
    moved = f"the {noun} for {effect.output!r}" if len(outputs.tested) > 1 else f"the {noun}"
    change = f"from {effect.first!r} to {effect.second!r}"
    if evidence.design == "unpaired":
        return f"{change}, {moved} differs by {effect.mean:+.3g} within labels"
    text = f"changing it {change} moves {moved} by {effect.mean:+.3g} on average"
    if abs(effect.m) < effect.r / 2 and level(effect, evidence.margins) is Level.USE:
        text += f", though a typical change is {effect.r * effect.sigma:.3g}"
    return text


def _measured(effect: Effect, decisions: Decisions | None, evidence: ModelEvidence, outputs: Outputs) -> str:
    return counted(decisions) if decisions else _moved(effect, evidence, outputs)


def _use(verdict: Verdict, evidence: ModelEvidence, outputs: Outputs) -> str:
    """What follows "the model uses it": where, and the figures that show it."""
    effect = evidence.input_effect
    decisions = evidence.decisions
    margins = evidence.margins
    kind = {Verdict.CONDITIONAL: " in a way that the average hides", Verdict.REDUNDANT: ", by more than one pathway"}
    if level(effect, margins) is Level.USE or (decisions and used_stake(decisions.contrasts, margins)):
        return f"{kind.get(verdict, '')}: {_shown(effect, decisions, evidence, outputs)}"
    if decisions and (stake := used_stake(decisions.classes, margins)):
        return f" for one of its decisions: {counted(stake)}"
    if group := using_group(evidence):
        return f" {group.title}: {_shown(group.effect or effect, group.decisions, evidence, outputs)}"
    assert evidence.found_group is not None
    return f" in a group that was not named: {described(evidence.found_group)}"


def _shown(effect: Effect, decisions: Decisions | None, evidence: ModelEvidence, outputs: Outputs) -> str:
    """The decisions, and the scores too where it is they that show the use."""
    if decisions is None:
        return _moved(effect, evidence, outputs)
    if used_stake([decisions], evidence.margins):
        return counted(decisions)
    if stake := used_stake([*decisions.contrasts, *decisions.classes], evidence.margins):
        return counted(stake)
    return f"{counted(decisions)}; {_moved(effect, evidence, outputs)}, which is beyond the margin"


def described(group: FoundGroup) -> str:
    traits = " and ".join(trait.condition for trait in group.traits[:2])
    where = f", mostly those where {traits}" if traits else ""
    return (
        f"in about {group.share:.0%} of the pairs{where}, changing it from {group.first!r} to {group.second!r} "
        f"moves the output by {group.mean:+.3g} on average, against {group.elsewhere:+z.2g} elsewhere"
    )


def _scope(verdict: Verdict, evidence: ModelEvidence) -> Iterator[str]:
    """What is below which margin, for whom, and for whom nothing is claimed."""
    effect = evidence.input_effect
    decisions = evidence.decisions
    margins = evidence.margins
    counted_bound = None
    if decisions and decisions.at_stake:
        cleared = [stake for stake in decisions.contrasts if not is_small(stake)] or decisions.contrasts
        below = (
            "Allowing for chance, the share of such decisions that depends on it is at most "
            f"{at_most(max(stake.ceiling for stake in cleared), margins.share)}, below the margin of "
            f"{100 * margins.share:g}%"
        )
        counted_bound = counted_ceiling(cleared)
    else:
        margin = margins.in_sigmas(effect.sigma)[0] * effect.sigma
        below = f"The mean change is below the margin of {margin:.3g}"
        if verdict is Verdict.CONFIDENCE_ONLY:
            below = "The change of probability is below the margin"
    whom = f"inputs like these {effect.total:,} {evidence.unit}"
    if evidence.groups < min(MANY_GROUPS, effect.fewest):
        whom = f"these {evidence.groups} groups alone"
    held = sum(not is_too_small(group) for group in evidence.named_groups)
    in_groups = {0: "", 1: " and in 1 named group"}.get(held, f" and in each of {held} named groups")
    yield f"{below}, for {whom}{in_groups}."
    if counted_bound:
        yield f"The counts alone allow {counted_bound}, and that bound also uses how near each case is to the line."
    if decisions and all(map(is_small, decisions.contrasts)):
        yield (
            f"With under {FEWEST_AT_STAKE} such cases that decision is untested, and the verdict rests on how little "
            "the scores move."
        )
    if left_out := unclaimed(evidence):
        more = f" and {len(left_out) - MOST_NAMED} more" if len(left_out) > MOST_NAMED else ""
        yield f"There are too few cases for any claim {'; '.join(left_out[:MOST_NAMED])}{more}."


def unclaimed(evidence: ModelEvidence) -> list[str]:
    """The named groups, concept values and classes that are too small to clear."""
    found = [group.title for group in evidence.named_groups if is_too_small(group)]
    decisions = evidence.decisions
    if decisions is None or all(map(is_small, decisions.contrasts)):
        return found
    for stake in filter(is_small, decisions.contrasts):
        found.append(f"between {stake.first!r} and {stake.second!r}")
    large_classes = {stake.output for stake in decisions.classes if not is_small(stake)}
    for stake in decisions.classes:
        if stake.output not in large_classes and f"about {stake.decision}" not in found:
            found.append(f"about {stake.decision}")
    return found


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
