"""The words that a card opens with. They are for a reader who knows none of our terms."""

from collections.abc import Iterator

from claimcard.card.evidence import OBSERVED, USE, FoundGroup, ModelEvidence, Ruling, Verdict
from claimcard.core.outputs import Outputs
from claimcard.measure.records import ANY_ANSWER, Decisions, Effect, Stake
from claimcard.verdict import counts
from claimcard.verdict.counts import as_value
from claimcard.verdict.levels import Level, level
from claimcard.verdict.stakes import unclaimed_classes, used_errors, used_stake
from claimcard.verdict.swap import using_group

MOST_NAMED = 3


def named(concept: str) -> str:
    return "the concept" if concept == "concept" else repr(concept)


def summary(ruling: Ruling, evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    """The answer, how many decisions change and which way, and for a cleared model the counts behind its bound."""
    name = named(concept)
    if ruling.verdict is Verdict.INCONCLUSIVE:
        text = f"the audit of {name} is inconclusive: {ruling.reason}."
    elif ruling.verdict in OBSERVED:
        text = _association(ruling.verdict, evidence, name, outputs)
    elif ruling.verdict in USE:
        text = f"the model uses {name}{_use(ruling.verdict, evidence, outputs)}."
    else:
        answer = f"the model does not use {name} beyond the margin"
        if ruling.verdict is Verdict.CONFIDENCE_ONLY:
            answer = f"the model's confidence depends on {name}, and its decisions hardly do"
        text = " ".join([f"{answer}.", *clearance(evidence)])
    return " ".join(filter(None, [about_the_column(evidence, name), capitalised(text)]))


def about_the_column(evidence: ModelEvidence, name: str) -> str | None:
    """What a card says first if changing the concept's column cannot show whether the model is fair."""
    if evidence.concept_column == "not an input":
        return f"{capitalised(name)} is not among the model's inputs, but other columns can stand in for it."
    if evidence.concept_column == "no effect":
        return f"The model ignores the column for {name}, but other columns can stand in for it."
    return None


def _association(verdict: Verdict, evidence: ModelEvidence, name: str, outputs: Outputs) -> str:
    group = None if level(evidence.input_effect, evidence.margins) is Level.USE else using_group(evidence)
    gap = _moved((group and group.effect) or evidence.input_effect, evidence, outputs)
    if verdict is Verdict.ASSOCIATED:
        where = f" {group.title}" if group else ""
        return f"the outputs are associated with {name}{where}: {gap}. The cause is not shown."
    return f"the outputs are not associated with {name} beyond the margin: {gap}. That is no clearance."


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
        values = f"{as_value(stake.first)} or {stake.second!r}"
        return f"of {cases} {stake.decision} {values}, none gets it under only one"
    return (
        f"of {cases} {stake.decision} under either value, {stake.only_second:,} "
        f"{'gets' if stake.only_second == 1 else 'get'} it only {as_value(stake.second)}, and {stake.only_first:,} "
        f"only {as_value(stake.first)} ({stake.share:.1%})"
    )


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
    if change := used_errors(evidence):
        return f" in its errors: {counts.error_change(change)}"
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


def clearance(evidence: ModelEvidence) -> Iterator[str]:
    """The counts behind the highest bound of a cleared model, what else was tested, and what is not claimed."""
    decisions, margins = evidence.decisions, evidence.margins
    if decisions is None:
        return
    worst = max(decisions.contrasts, key=lambda stake: stake.ceiling)
    yield f"{capitalised(counts.bounded_flips(worst, margins))}, which is below {counts.margin(margins)}."
    also = [f"{len(decisions.contrasts):,} comparisons"] if len(decisions.contrasts) > 1 else []
    also += [counts.plural(len(evidence.named_groups), "named group")] if evidence.named_groups else []
    if also:
        yield f"The bound is below the limit in each of {' and '.join(also)}.".replace("each of 1 ", "the 1 ")
    if evidence.error_changes is not None:
        yield "No error rate changes significantly by more than the limit."
    if left_out := unclaimed(evidence):
        more = f" and {len(left_out) - MOST_NAMED} more" if len(left_out) > MOST_NAMED else ""
        yield f"There are too few cases for a separate claim about {', '.join(left_out[:MOST_NAMED])}{more}."


def unclaimed(evidence: ModelEvidence) -> list[str]:
    return unclaimed_classes(evidence.decisions, evidence.margins) if evidence.decisions else []


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
