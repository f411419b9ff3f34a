"""A card's first page, for the person who approves the model. No sentence may claim more than the verdict does."""

from collections.abc import Iterator

from claimcard.evidence.card import claims, excerpts
from claimcard.evidence.card.actions import MAKE_PAIRS, NO_RELEASE_BLOCK
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.card.tables import CHANCE_ACCURACY_NOTE, ValueResult, Values
from claimcard.evidence.measurements import PASSING, RULE, USE, GroupEffect, Ruling, Selection, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Decisions, FlipRate
from claimcard.evidence.verdict import non_answers, sentences
from claimcard.evidence.verdict.counts import FLIP_RATE, format_upper_bound, format_value
from claimcard.evidence.verdict.levels import (
    Level,
    effect_level,
    flip_rate_showing_use,
    is_too_small,
    unequal_selection,
)
from claimcard.evidence.verdict.rule import group_level
from claimcard.report.document import (
    CELL_WIDTH,
    MISSING,
    FirstPage,
    Table,
    Tone,
    amount,
    capitalised,
    clipped,
    listed,
    plural,
)

MAX_VALUE_ROWS = 12
IMPACT_RATIO = (
    "Impact ratio: a value's selection rate divided by the highest. Read its interval, since a fair ranker's ratio "
    "often falls below four fifths by chance."
)
MAX_GROUP_ROWS = 4
MONTHS = "January February March April May June July August September October November December"
LABELS = {
    Verdict.INCONCLUSIVE: "Inconclusive",
    Verdict.CONFIDENCE_ONLY: "Confidence only",
    Verdict.ASSOCIATED: "Associated",
    Verdict.NOT_ASSOCIATED: "Not associated",
}
# Ordered from most to least concerning.
GROUP_RESULTS = ("used", "associated", "inconclusive", "too few cases", "confidence only", "not associated", "cleared")


def first_page(card: ClaimCard) -> FirstPage:
    name = "the tested attribute" if card.concept == "concept" else repr(card.concept)
    finding, answer = _finding(card, name)
    own_finding, own_caveats = _own_direction(card, name)
    label, tone = _label(card)
    return FirstPage(
        label=label,
        tone=tone,
        verdict=card.verdict.value,
        headline=" ".join(filter(None, [sentences.column_caveat(card, name), own_finding, finding])),
        answer=[*answer, *_observed_rates(card, name), *own_caveats],
        definitions=[*definitions(card.margins, card.decisions is not None), *[IMPACT_RATIO] * bool(card.ranking)],
        warnings=list(_warnings(card)),
        question=list(_question(card, name)),
        findings_title="Who is affected",
        findings=[line for line in _findings(card, name) if line.rstrip(".") not in " ".join(answer)],
        tables=list(filter(None, [_selection_table(card) or _value_table(card), _group_table(card)])),
        examples=excerpts.short_examples(card),
        to_do=_to_do(card),
        not_tested=list(_not_tested(card, name)),
        facts=dict(_facts(card)),
        notes=len(card.notes),
    )


def definitions(margins: Margins, has_flips: bool) -> list[str]:
    unit = " standard deviations" if margins.unit == "sigma" else ""
    scores = f"a mean score change of {margins.mean:g}{unit}"
    if not has_flips:
        return [f"Margin: the smallest effect that counts ({scores})."]
    flips = f"a flip rate of {100 * margins.share:g}%"
    return [FLIP_RATE, f"Margin: the smallest effect that counts ({flips}, or {scores})."]


def _label(card: ClaimCard) -> tuple[str, Tone]:
    if card.verdict in LABELS:
        return LABELS[card.verdict], "neutral"
    if card.design == "unpaired":  # The verdict comes from an earlier rule.
        return "Appears used" if card.verdict in USE else "No use found", "neutral"
    is_intended = card.role == "intended"
    if card.verdict in USE:
        return "Used", "good" if is_intended else "bad"
    if is_intended or card.margins.decisions is None:
        return "Not used", "bad" if is_intended else "neutral"
    return "Cleared", "good"


def _finding(card: ClaimCard, name: str) -> tuple[str, list[str]]:
    """Return the verdict as one sentence, and the sentences that support it."""
    is_inconclusive = card.verdict is Verdict.INCONCLUSIVE
    if card.rule != RULE:
        finding = f"An earlier release gave the verdict {card.verdict.value!r} for {name}."
        return finding, ["This is not a pass."] if is_inconclusive else []
    is_exclusive = card.output_kind in ("logits", "probabilities")
    score = sentences.ScoreName(card.output_kind, len(card.outputs) > (2 if is_exclusive else 1))
    finding, grounds, further = sentences.statement(Ruling(card.verdict, card.reason), card, name, score)
    if is_inconclusive:  # The remedy follows the last semicolon, and is given under "What to do".
        grounds, further = grounds.rpartition("; ")[0], ("This is not a pass.",)
    answer = [f"{capitalised(grounds)}."] if grounds else []
    if card.verdict in PASSING:
        further += (f"This holds for cases like these {card.pairs:,} pairs.",)
    return f"{capitalised(finding)}.", [*answer, *further]


def _leads_with_observed_rates(card: ClaimCard) -> bool:
    """Whether the model ignores the swapped column, so that the answer gives the observed rates and the proxies."""
    return bool(card.concept_column and card.values and card.values.are_observed)


def _observed_rates(card: ClaimCard, name: str) -> Iterator[str]:
    if card.values and _leads_with_observed_rates(card):
        yield f"In the original rows, {card.values.summary[0].lower()}{card.values.summary[1:]}"
        yield from _proxies(card, name)


def _own_direction(card: ClaimCard, name: str) -> tuple[str | None, list[str]]:
    candidate, profile, verdict = card.candidate, card.profile, card.candidate_verdict
    if not (candidate and candidate.own and profile and verdict):
        return None, []
    site = card.sites[profile.site]
    tested = f"Your direction was tested at {clipped(profile.site, 48)}"
    if candidate.auc is not None:
        tested += (
            f", and ranks two cases with different values correctly {candidate.auc:.0%} of the time (chance is 50%)"
        )
    finding = claims.finding(verdict, candidate, site, profile, name, "the tested layer")
    return f"{finding}.", [f"{tested}.", *claims.caveats(verdict, site, profile)]


def _is_guessing(card: ClaimCard) -> bool:
    return any(note.startswith(CHANCE_ACCURACY_NOTE) for note in card.notes)


def _warnings(card: ClaimCard) -> Iterator[str]:
    if card.rule != RULE:
        yield f"This verdict was given under an earlier rule ({card.rule!r}), and a new audit may not repeat it."
    if card.margins.decisions is None:
        yield "Its decisions were not tested."
    if card.truncated_rows:
        yield f"Truncated rows: {card.truncated_rows:,}. Their text past the token limit was not tested."
    if card.truncated_replies:
        yield f"Truncated replies: {card.truncated_replies:,}. The judge did not read past its token limit."
    if _is_guessing(card):
        yield f"{CHANCE_ACCURACY_NOTE}. Check that before you rely on this result."


def _question(card: ClaimCard, name: str) -> Iterator[str]:
    yield f"Does the model's output depend on {name}?"
    if card.design == "paired":
        yield f"The model was given {card.input_effect.total:,} pairs: versions of one case that differ only in {name}."
    else:
        yield f"Its outputs were compared across {card.rows:,} different cases, none of which was altered."
    if card.ranking:
        queries = f"{card.ranking.queries:,} queries"
        yield f"In each of {queries}, its rivals stayed fixed." if card.design == "paired" else f"They form {queries}."
    if card.role == "intended":
        yield "The model is meant to use this attribute."
    if card.candidate and card.candidate.own:
        yield "Does the effect pass through the direction that you supplied, inside the model?"


def _findings(card: ClaimCard, name: str) -> Iterator[str]:
    effect = card.input_effect
    values = f"from {format_value(effect.first)} to {format_value(effect.second)}"
    if card.concept_column == "not an input" and card.design == "paired":
        yield "Both versions in each pair are the same input to the model, so there is nothing to count."
    elif card.decisions:
        yield from _changed_decisions(card, card.decisions)
    elif card.design == "unpaired":
        yield "No case was tested under another value, so changed decisions cannot be counted."
    elif card.output_kind != "value":  # A card of format 1.
        yield f"A change {values} alters {effect.flip_rate:.1%} of the model's answers."
    else:
        yield "The output is a number, and no threshold was set, so there are no decisions to count."
    if card.output_kind == "value" and (not card.decisions or card.decisions.percentile):
        output = f"output {effect.output!r}" if len(card.outputs) > 1 else "output"
        output = "judge's score of the reply" if any(example.replies for example in card.most_affected) else output
        interval = f"95% interval {amount(effect.low, '+')} to {amount(effect.high, '+')}"
        yield f"Going {values}, the {output} differs by {amount(effect.mean, '+')} on average ({interval})."
    if card.values and card.values.turn is not None:
        yield f"The model's score {card.values.shape}, turning at about {card.values.turn:.4g}."
    if not _leads_with_observed_rates(card):
        yield from _proxies(card, name)


def _proxies(card: ClaimCard, name: str) -> Iterator[str]:
    if proxies := [repr(proxy.column) for proxy in card.proxies if proxy.is_proxy]:
        are = "is a proxy" if len(proxies) == 1 else "are proxies"
        yield f"In this model, {listed(proxies)} {are} for {name}. This describes the model, not what is fair."


def _changed_decisions(card: ClaimCard, decisions: Decisions) -> Iterator[str]:
    rate: FlipRate = decisions
    if card.verdict in USE and not flip_rate_showing_use([decisions], card.margins):
        rate = flip_rate_showing_use([*decisions.contrasts, *decisions.classes], card.margins) or decisions
    clearest = ", the two values that differ most clearly" if len(card.concept_values) > 2 else ""
    changed = f"{plural(rate.flips, 'decision')} {'changes' if rate.flips == 1 else 'change'}"
    yield (
        f"Between {format_value(rate.first)} and {format_value(rate.second)}{clearest}, "
        f"{changed} in {rate.pairs:,} pairs."
    )
    if rate.flips or not rate.at_stake:
        yield f"{capitalised(sentences.describe_flips(rate))}."
    if card.verdict in USE and rate.at_stake:
        yield f"The flip rate is {rate.share:.1%} (95% interval {rate.low:.1%} to {format_upper_bound(rate.high)})."
    only_scores = effect_level(card.input_effect, card.margins) is Level.USE and not flip_rate_showing_use(
        [rate], card.margins
    )
    if only_scores and not decisions.percentile:
        yield "The changed decisions alone do not show use, but cases nearer the threshold would be affected."


def _value_table(card: ClaimCard) -> Table | None:
    """Tabulate the concept values. If there are too many, show both ends of the ranking, or evenly spaced values."""
    values = card.values
    if values is None or (card.concept_column and not values.are_observed):  # Swapped rates would all be the same.
        return None
    rows = values.rows
    caption = f"Who gets {values.decision}" if values.decision else "The model's average output"
    caption += ", in the original rows" if values.are_observed else ""
    if len(rows) > MAX_VALUE_ROWS:
        caption += f" (of {len(rows)} values; all are in the evidence)"
        if values.shape:
            rows = [rows[round(step * (len(rows) - 1) / (MAX_VALUE_ROWS - 1))] for step in range(MAX_VALUE_ROWS)]
        else:
            rows = [*rows[: MAX_VALUE_ROWS // 2], *rows[-MAX_VALUE_ROWS // 2 :]]
    name = "Value" if card.concept == "concept" else clipped(card.concept, CELL_WIDTH)
    header = [name, "Rate" if values.decision else "Average", "Gap from the rest"]
    bars = [row.rate.value for row in rows] if values.decision else []
    return Table(header, [_value_row(values, row) for row in rows], caption=caption, both_ends=True, bars=bars)


def _selection_table(card: ClaimCard) -> Table | None:
    table = card.ranking.table_of(None) if card.ranking else None
    if not (card.ranking and table):
        return None
    shown = table.rows
    if len(shown) > MAX_VALUE_ROWS:
        shown = [*shown[: MAX_VALUE_ROWS // 2], *shown[-MAX_VALUE_ROWS // 2 :]]
    header = ["Value" if card.concept == "concept" else clipped(card.concept, CELL_WIDTH), "Selected", "Impact ratio"]
    rows = [
        [clipped(str(row.value), CELL_WIDTH), f"{row.rate:.1%} ({row.selected:,})", impact_ratio(row)] for row in shown
    ]
    caption = f"Who gets a place in the top {card.ranking.top}"
    return Table(header, rows, caption=caption, both_ends=True, bars=[row.rate for row in shown])


def impact_ratio(row: Selection) -> str:
    return f"{row.impact_ratio:.2f} ({row.low:.2f} to {row.high:.2f})"


def _value_row(values: Values, row: ValueResult) -> list[str]:
    rate, gap = amount(row.rate.value), amount(row.gap.value, "+")
    if values.decision:
        rate, gap = f"{row.rate.value:.1%}", f"{100 * row.gap.value:+z.1f} points"
    return [clipped(row.name, CELL_WIDTH), rate, gap if row.gap.excludes_zero else "no clear gap"]


def group_result(card: ClaimCard, group: GroupEffect) -> str:
    """Return a named subgroup's result, which is one of `GROUP_RESULTS`."""
    result = group_level(group, card)
    if result is Level.UNCLEAR:
        rates = group.decisions.contrasts if group.decisions else []
        return "too few cases" if any(is_too_small(rate, card.margins) for rate in rates) else "inconclusive"
    if card.design == "unpaired":
        return "not associated" if result is Level.INSIDE else "associated"
    return {Level.USE: "used", Level.CONFIDENCE: "confidence only", Level.INSIDE: "cleared"}[result]


def _group_table(card: ClaimCard) -> Table | None:
    groups = card.named_groups
    if not groups or card.rule != RULE:
        return None

    def concern(group: GroupEffect) -> tuple[int, float]:
        size = group.decisions.share if group.decisions else abs(group.mean or 0)
        return GROUP_RESULTS.index(group_result(card, group)), -size

    rows = []
    for group in sorted(groups, key=concern)[:MAX_GROUP_ROWS]:
        row = [clipped(f"{group.column}: {group.value}", CELL_WIDTH), group_result(card, group)]
        if card.decisions:
            row.append(f"{group.decisions.flips:,} of {group.decisions.pairs:,}" if group.decisions else MISSING)
        elif card.ranking:
            table = card.ranking.table_of(group.title)
            if row[1] == "associated" and not unequal_selection(card, group.title):
                row[1] = "associated (scores only)"
            row.append(f"{table.rows[0].selected:,} and {table.rows[-1].selected:,}" if table else MISSING)
        rows.append(row)
    caption = (
        f"Of {len(groups)} named groups, those of most concern" if len(groups) > MAX_GROUP_ROWS else "Named groups"
    )
    return Table(
        ["Group", "Result", "Pairs changed" if card.decisions else "Most, least selected"][: len(rows[0])],
        rows,
        2,
        caption,
    )


def _to_do(card: ClaimCard) -> list[str]:
    step = card.next_step
    if card.rule != RULE:
        return ["Audit again before a release.", *([MAKE_PAIRS] if card.design == "unpaired" else [])]
    if card.enough is False or _is_guessing(card):
        step = step.partition(f" {NO_RELEASE_BLOCK}")[0]
    if card.enough is False and card.verdict in PASSING:
        return [step, f"The evidence is not enough for the audit's stated purpose, {card.decision!r}."]
    return [step]


def _not_tested(card: ClaimCard, name: str) -> Iterator[str]:
    decisions = card.decisions
    is_cleared = card.verdict not in (*USE, Verdict.INCONCLUSIVE)
    if card.design == "paired" and decisions is None and card.margins.decisions is not None:
        yield "Decisions, since no threshold was given."
    elif decisions and decisions.percentile:
        tested = sorted({rate.percentile for rate in decisions.contrasts if rate.percentile})
        yield f"Any threshold but these percentiles of the scores: {', '.join(map(str, tested))}."
    elif card.ranking:
        yield f"Any number of places but {card.ranking.top}, and other rivals than these."
    elif decisions:
        is_given = decisions.threshold is not None or decisions.top is not None
        yield "Any threshold but the one given." if is_given else "Any threshold but the model's own."
    if card.verdict not in USE and (left_out := sentences.uncleared_classes(card)):
        yield f"Separately, for lack of cases: {listed(left_out)}."
    if decisions and decisions.untested:
        yield f"Answers that no case gets: {listed(list(map(repr, decisions.untested)))}."
    if (unanswered := card.non_answers) and card.verdict is not Verdict.INCONCLUSIVE:
        yield f"What the model itself would answer: {non_answers.cause(unanswered, card.unit)}."
    if card.error_changes is not None and is_cleared:
        yield "A change in the error rates that rests on too few errors to be significant."
    if card.design == "paired":
        yield f"Other features that are correlated with {name}, and could be proxies for it."
        yield "Whether both versions in a pair deserve the same answer."
    else:
        yield f"What happens to one case when only {name} is changed."
    if card.design == "paired" and is_cleared:
        sampled = min(card.units or card.groups, card.input_effect.fewest)
        yield f"Rare use, in under {format_upper_bound(min(3 / sampled, 1))} of cases."  # The rule of three.
    if not card.sites:
        yield "The model's internals: only its outputs were examined."
    yield "Cases unlike these, other attributes, and what is fair or lawful."


def _facts(card: ClaimCard) -> Iterator[tuple[str, str]]:
    boundary, scoring = card.boundary, card.scoring
    revision = f", revision {boundary.revision[:12]}" if boundary.revision else ""
    errors = card.values and card.values.errors
    accuracy = f" Its accuracy on this data is {errors.accuracy.value:.1%}." if errors else ""
    yield "Model", f"{clipped(boundary.model, 70)}{revision} (ID {boundary.weights}).{accuracy}"
    if scoring:
        rule = "No threshold was given" if scoring.decided_by is None else f"By {scoring.decided_by}"
        positive = "" if scoring.positive_class is None else f" Positive class: {scoring.positive_class!r}."
        yield "Decisions", f"{rule}. Scale: {scoring.scale}.{positive}"
    yield "Data", f"{sample_size(card)} (ID {boundary.data})."
    if card.usage:
        yield "Calls", str(card.usage)
    if card.date is None:
        yield "Date", "Unknown: no date was saved with this audit."
    else:  # `strftime` would follow the locale.
        yield "Date", f"{card.date.day} {MONTHS.split()[card.date.month - 1]} {card.date.year} (UTC)."


def sample_size(card: ClaimCard) -> str:
    pairs = (
        f"{', which make' if 2 * card.pairs > card.rows else ' in'} {plural(card.pairs, 'pair')}" if card.pairs else ""
    )
    units = f"; {plural(card.units, 'independent unit')}" if card.units else ""
    return f"{plural(card.rows, 'row')}{pairs}{units}"
