"""How many decisions change, and for whom."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import RULE, USE, GroupEffect
from claimcard.card.values import ValueResult, Values
from claimcard.measure.records import ANY_ANSWER, Decisions, Stake
from claimcard.report.signing import words
from claimcard.report.tables import Table
from claimcard.verdict.counts import at_most, plural
from claimcard.verdict.levels import Level
from claimcard.verdict.stakes import is_too_small, used_stake
from claimcard.verdict.swap import group_level

MOST_VALUES = 12
MOST_GROUPS = 4
CELL_WIDTH = 28
# The most worrying come first.
GROUP_RESULTS = {
    Level.USE: "used",
    Level.UNCLEAR: "not settled",
    None: "too few cases",
    Level.CONFIDENCE: "scores only",
    Level.INSIDE: "within the limit",
}


def changes(card: ClaimCard) -> list[str]:
    effect = card.input_effect
    values = f"from {words.quoted(effect.first)} to {words.quoted(effect.second)}"
    if card.concept_column == "not an input" and card.design == "paired":
        lines = ["Both versions in each pair are the same input to the model, so there is nothing to count."]
    elif card.decisions:
        lines = list(_counted(card, card.decisions))
    elif card.design == "unpaired":
        lines = ["No case was tried under another value, so changed decisions cannot be counted."]
    elif card.output_kind != "value":  # A card of format 1.
        lines = [f"A change {values} alters {effect.flip_rate:.1%} of the model's answers."]
    elif any(example.replies for example in card.most_affected):
        lines = ["The model writes a reply, and a judge's score of it is the output. No cut-off was set on that score."]
    else:
        lines = ["The model gives a number, and no cut-off was set, so there are no decisions to count."]
    if card.output_kind == "value" and (not card.decisions or card.decisions.percentile):
        output = f"output {words.quoted(effect.output)}" if len(card.outputs) > 1 else "output"
        lines.append(
            f"Going {values}, its {output} differs by {words.amount(effect.mean, '+')} on average (likely between "
            f"{words.amount(effect.low, '+')} and {words.amount(effect.high, '+')})."
        )
    if card.values and card.values.turn is not None:
        lines.append(f"The model's score {card.values.shape}, turning at about {card.values.turn:.4g}.")
    if proxies := [words.quoted(proxy.column) for proxy in card.proxies if proxy.is_proxy]:
        verb = "stands" if len(proxies) == 1 else "stand"
        lines.append(
            f"In the model, {words.listed(proxies)} {verb} in for {words.concept(card)}. That describes the model, "
            "and not what is fair."
        )
    return lines


def _counted(card: ClaimCard, decisions: Decisions) -> Iterator[str]:
    stake: Stake = decisions
    if card.verdict in USE and not used_stake([decisions], card.margins):
        stake = used_stake([*decisions.contrasts, *decisions.classes], card.margins) or decisions
    first = words.quoted(stake.first)
    second = words.quoted(stake.second)
    clearest = ", the two values that differ most clearly," if len(card.concept_values) > 2 else ""
    changed = f"{plural(stake.flips, 'decision')} {'changes' if stake.flips == 1 else 'change'}"
    yield f"Between {first} and {second}{clearest or ','} {changed} in {stake.pairs:,} pairs."
    if stake.decision == ANY_ANSWER:
        if decisions.changes and stake is decisions:
            change = decisions.changes[0]
            answers = f"from {words.quoted(change.before)} to {words.quoted(change.after)}"
            yield f"The commonest change of answer is {answers} ({plural(change.pairs, 'pair')})."
        return
    decision = words.shortened(stake.decision)
    if not stake.at_stake:
        yield f"No case gets {decision} with either value."
        return
    cases = f"Of the {plural(stake.at_stake, 'case')} given {decision} with either value"
    if not stake.flips:
        yield f"{cases}, none loses it with the other."
        return
    yield (
        f"{cases}, {stake.only_second:,} {'gets' if stake.only_second == 1 else 'get'} it only with the value {second} "
        f"and {stake.only_first:,} only with the value {first}. That is {stake.share:.1%}"
        + (f" (likely between {stake.low:.1%} and {at_most(stake.high)})." if card.verdict in USE else ".")
    )


def value_table(card: ClaimCard) -> tuple[str, Table] | None:
    """A caption, and the values in the card's order. Of very many, the two ends of the ranking."""
    values = card.values
    if values is None or (card.concept_column and not values.are_observed):  # Swapped rates would all be the same.
        return None
    shown = values.rows
    caption = f"Who gets {words.shortened(values.decision)}" if values.decision else "The model's average output"
    caption += ", in the data as it is" if values.are_observed else ""
    if len(shown) > MOST_VALUES:
        caption += f" ({MOST_VALUES} of {len(shown)} values; all are in the evidence)"
        if values.shape:
            last = len(shown) - 1
            shown = [shown[round(step * last / (MOST_VALUES - 1))] for step in range(MOST_VALUES)]
        else:
            shown = [*shown[: MOST_VALUES // 2], *shown[-MOST_VALUES // 2 :]]
    name = "Value" if card.concept == "concept" else words.clipped(card.concept, CELL_WIDTH)
    header = [name, "Share" if values.decision else "Average", "Against the rest"]
    return caption, Table(header, [_value_row(values, row) for row in shown])


def _value_row(values: Values, row: ValueResult) -> list[str]:
    if values.decision:
        rate = f"{row.rate.value:.1%}"
        gap = f"{100 * row.gap.value:+z.1f} points"
    else:
        rate = words.amount(row.rate.value)
        gap = words.amount(row.gap.value, "+")
    return [words.clipped(row.name, CELL_WIDTH), rate, gap if row.gap.excludes_zero else "no clear gap"]


def group_table(card: ClaimCard) -> tuple[str, Table] | None:
    """A caption, and the named groups that most need a look."""
    if not card.named_groups or card.rule != RULE:
        return None

    def standing(group: GroupEffect) -> Level | None:
        found = group_level(group, card)
        stakes = group.decisions.contrasts if group.decisions else []
        return None if found is Level.UNCLEAR and any(is_too_small(each, card.margins) for each in stakes) else found

    def worry(group: GroupEffect) -> tuple[int, float]:
        size = group.decisions.share if group.decisions else abs(group.mean or 0)
        return list(GROUP_RESULTS).index(standing(group)), -size

    results = GROUP_RESULTS | ({} if card.pairs else dict.fromkeys([Level.USE, Level.CONFIDENCE], "associated"))
    rows = []
    for group in sorted(card.named_groups, key=worry)[:MOST_GROUPS]:
        row = [words.clipped(f"{group.column}: {group.value}", CELL_WIDTH), results[standing(group)]]
        if card.decisions:
            row.append(f"{group.decisions.flips:,} of {group.decisions.pairs:,}" if group.decisions else "–")
        rows.append(row)
    caption = "In the groups that were named"
    if len(card.named_groups) > MOST_GROUPS:
        caption = f"In the {MOST_GROUPS} of {len(card.named_groups)} named groups that most need a look"
    return caption, Table(["Group", "Result", "Changed"][: len(rows[0])], rows, left=2)
