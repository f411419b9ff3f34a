"""The sentences that state a verdict, for a card's summary and first page. They avoid technical terms."""

from collections.abc import Iterator
from typing import NamedTuple

from claimcard.evidence.measurements import OBSERVED, USE, FoundGroup, ModelEvidence, Ruling, Verdict
from claimcard.evidence.records import ANY_ANSWER, Decisions, Effect, FlipRate
from claimcard.evidence.verdict import counts
from claimcard.evidence.verdict.counts import value_phrase
from claimcard.evidence.verdict.levels import (
    Level,
    effect_level,
    error_change_showing_use,
    flip_rate_showing_use,
    unclaimed_classes,
    unequal_selection,
)
from claimcard.evidence.verdict.rule import decide, group_showing_use
from claimcard.model.outputs import Outputs
from claimcard.report.document import capitalised, listed, plural


class Statement(NamedTuple):
    """A verdict in words: a `finding` clause, a clause with its `grounds`, and `further` sentences."""

    finding: str
    grounds: str = ""
    further: tuple[str, ...] = ()


class ScoreName(NamedTuple):
    """The phrase that refers to the model's output."""

    kind: str
    is_one_of_many: bool

    def of(self, output: str) -> str:
        noun = "output" if self.kind == "value" else "score"
        return f"the {noun} for {output!r}" if self.is_one_of_many else f"the {noun}"


def concept_phrase(concept: str) -> str:
    return "the concept" if concept == "concept" else repr(concept)


def summary(ruling: Ruling, evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    """Summarise the verdict, how many decisions change in each direction, and the counts behind a clearance."""
    name = concept_phrase(concept)
    finding, grounds, further = statement(ruling, evidence, name, ScoreName(outputs.kind, len(outputs.tested) > 1))
    opening = capitalised(f"{finding}: {grounds}." if grounds else f"{finding}.")
    return " ".join(filter(None, [column_caveat(evidence, name), opening, *further]))


def statement(ruling: Ruling, evidence: ModelEvidence, name: str, score: ScoreName) -> Statement:
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return Statement(f"the audit of {name} is inconclusive", ruling.reason)
    if ruling.verdict in OBSERVED:
        return _association_statement(ruling.verdict, evidence, name, score)
    if ruling.verdict in USE:
        where, grounds = _describe_use(ruling.verdict, evidence, score)
        return Statement(f"the model uses {name}{where}", grounds)
    finding = f"the model does not use {name} beyond the margin"
    if ruling.verdict is Verdict.CONFIDENCE_ONLY:
        finding = f"the model's confidence depends on {name}, but its decisions stay within the margin"
    return Statement(finding, further=tuple(clearance(evidence)))


def column_caveat(evidence: ModelEvidence, name: str) -> str | None:
    """Return a card's opening caveat if changing the concept's column cannot show whether the model is fair."""
    if evidence.concept_column == "not an input":
        return f"{capitalised(name)} is not among the model's inputs, but other columns can be proxies for it."
    if evidence.concept_column == "no effect":
        return f"The model ignores the column for {name}, but other columns can be proxies for it."
    return None


def _association_statement(verdict: Verdict, evidence: ModelEvidence, name: str, score: ScoreName) -> Statement:
    is_overall = effect_level(evidence.input_effect, evidence.margins) is Level.USE or unequal_selection(evidence)
    group = None if is_overall else group_showing_use(evidence)
    gap = _describe_score_change((group and group.effect) or evidence.input_effect, evidence, score)
    if table := unequal_selection(evidence, group.title if group else None):
        gap = counts.describe_selection(table)
    if verdict is Verdict.ASSOCIATED:
        where = f" {group.title}" if group else ""
        caveat = f"The groups may differ in more than {name}, so this does not show the cause."
        return Statement(f"the outputs are associated with {name}{where}", gap, (caveat,))
    caveat = "This is not a pass: other differences between the groups could hide an effect."
    return Statement(f"the outputs are not associated with {name} beyond the margin", gap, (caveat,))


def describe_flips(rate: FlipRate) -> str:
    """Describe how many decisions change, and in which direction."""
    if rate.decision == ANY_ANSWER:
        text = f"{rate.flips:,} of {rate.pairs:,} top answers change between {rate.first!r} and {rate.second!r}"
        if isinstance(rate, Decisions) and rate.changes and rate.changes[0].pairs > 1:
            change = rate.changes[0]
            text += f", most often from {change.before!r} to {change.after!r} ({change.pairs:,})"
        return text
    if not rate.at_stake:
        return f"no example gets {rate.decision} under either value"
    cases = "1 case that gets" if rate.at_stake == 1 else f"{rate.at_stake:,} cases that get"
    if not rate.flips:
        values = f"{value_phrase(rate.first)} or {rate.second!r}"
        return f"of {cases} {rate.decision} {values}, none gets it under only one"
    return (
        f"of {cases} {rate.decision} under either value, {rate.only_second:,} "
        f"{'gets' if rate.only_second == 1 else 'get'} it only {value_phrase(rate.second)}, and {rate.only_first:,} "
        f"only {value_phrase(rate.first)} ({rate.share:.1%})"
    )


def _describe_score_change(effect: Effect, evidence: ModelEvidence, score: ScoreName) -> str:
    subject = score.of(effect.output)
    change = f"from {effect.first!r} to {effect.second!r}"
    if evidence.design == "unpaired":
        has_labels = any(not group.named for group in evidence.breakdown)
        among = " among cases with the same true label" if has_labels else ""
        return f"{change}, {subject} differs by {effect.mean:+.3g}{among}"
    text = f"changing the value {change} moves {subject} by {effect.mean:+.3g} on average"
    if abs(effect.m) < effect.r / 2 and effect_level(effect, evidence.margins) is Level.USE:
        text += f", though a typical change is {effect.r * effect.sigma:.3g}"
    return text


def _describe_use(verdict: Verdict, evidence: ModelEvidence, score: ScoreName) -> tuple[str, str]:
    """Return a phrase for where the model uses the concept, and the statistics that show it."""
    effect = evidence.input_effect
    decisions = evidence.decisions
    margins = evidence.margins
    kind = {Verdict.CONDITIONAL: " in a way that the average hides", Verdict.REDUNDANT: ", by more than one pathway"}
    if effect_level(effect, margins) is Level.USE or (
        decisions and flip_rate_showing_use(decisions.contrasts, margins)
    ):
        return kind.get(verdict, ""), _use_grounds(effect, decisions, evidence, score)
    if decisions and (rate := flip_rate_showing_use(decisions.classes, margins)):
        return " for one of its decisions", describe_flips(rate)
    if change := error_change_showing_use(evidence):
        return " in its errors", counts.describe_error_change(change)
    if group := group_showing_use(evidence):
        return f" {group.title}", _use_grounds(group.effect or effect, group.decisions, evidence, score)
    assert evidence.found_group is not None
    return " in a group that was not named", _describe_found_group(evidence.found_group)


def _use_grounds(effect: Effect, decisions: Decisions | None, evidence: ModelEvidence, score: ScoreName) -> str:
    """Describe the changed decisions, and also the scores if only the scores show the use."""
    if decisions is None:
        return _describe_score_change(effect, evidence, score)
    if flip_rate_showing_use([decisions], evidence.margins):
        return describe_flips(decisions)
    if rate := flip_rate_showing_use([*decisions.contrasts, *decisions.classes], evidence.margins):
        return describe_flips(rate)
    return f"{describe_flips(decisions)}; {_describe_score_change(effect, evidence, score)}, which is beyond the margin"


def _describe_found_group(group: FoundGroup) -> str:
    traits = " and ".join(trait.condition for trait in group.traits[:2])
    where = f", mostly those where {traits}" if traits else ""
    return (
        f"in about {group.share:.0%} of the pairs{where}, changing the value from {group.first!r} to {group.second!r} "
        f"moves the output by {group.mean:+.3g} on average, against {group.elsewhere:+z.2g} elsewhere"
    )


def clearance(evidence: ModelEvidence) -> Iterator[str]:
    """Yield the counts behind a cleared model's highest upper bound, what else was tested, and what is not claimed."""
    decisions, margins = evidence.decisions, evidence.margins
    if decisions is None:
        return
    worst = max(decisions.contrasts, key=lambda rate: rate.ceiling)
    yield f"{capitalised(counts.describe_flip_bound(worst, margins))}, which is below {counts.margin_phrase(margins)}."
    also = [f"{len(decisions.contrasts):,} comparisons"] if len(decisions.contrasts) > 1 else []
    also += [plural(len(evidence.named_groups), "named group")] if evidence.named_groups else []
    if also:
        yield f"The upper bound is below the margin in each of {' and '.join(also)}.".replace("each of 1 ", "the 1 ")
    if evidence.error_changes is not None:
        yield "No error rate changes significantly by more than the margin."
    if left_out := uncleared_classes(evidence):
        yield f"There are too few cases for a separate claim about {listed(left_out)}."


def uncleared_classes(evidence: ModelEvidence) -> list[str]:
    return unclaimed_classes(evidence.decisions, evidence.margins) if evidence.decisions else []


def provisional_summary(evidence: ModelEvidence, concept: str, outputs: Outputs) -> str:
    """Summarise the verdict after the first pass, before the sites are audited. Gates do not use it."""
    ruling = decide([], evidence)
    source = "the pairs" if evidence.design == "paired" else "the outputs"
    return f"Provisional, from {source} alone: {ruling.verdict.value}. {summary(ruling, evidence, concept, outputs)}"
