"""The first page as plain text, which the page, the terminal and Markdown each lay out."""

from dataclasses import dataclass

from claimcard.card.card import ClaimCard
from claimcard.report.signing import advice, answer, counts, words
from claimcard.report.signing.examples import Example, examples
from claimcard.report.tables import Table
from claimcard.verdict.counts import plural

MONTHS = "January February March April May June July August September October November December"
EXAMPLES_CAPTION = "These changed most, so they are not typical."


@dataclass(frozen=True)
class FirstPage:
    """`tables` have their captions, and `facts` their names. The other lists are of sentences."""

    standing: str
    headline: str
    answer: list[str]
    question: list[str]
    changes: list[str]
    tables: list[tuple[str, Table]]
    examples: list[Example]
    to_do: list[str]
    not_tested: list[str]
    facts: list[tuple[str, str]]
    examples_caption: str = EXAMPLES_CAPTION


def first_page(card: ClaimCard) -> FirstPage:
    return FirstPage(
        standing=answer.standing(card),
        headline=answer.headline(card),
        answer=answer.answer(card),
        question=answer.question(card),
        changes=counts.changes(card),
        tables=list(filter(None, [counts.value_table(card), counts.group_table(card)])),
        examples=examples(card),
        to_do=advice.to_do(card),
        not_tested=advice.not_tested(card),
        facts=[("Model", _model(card)), *_decisions(card), ("Data", _data(card)), ("Date", _date(card))],
    )


def _model(card: ClaimCard) -> str:
    boundary = card.boundary
    revision = f", revision {boundary.revision[:12]}" if boundary.revision else ""
    text = f"{words.clipped(boundary.model, 70)}{revision} (ID {boundary.weights})."
    if card.values and card.values.errors:
        text += f" Its accuracy on this data is {card.values.errors.accuracy.value:.1%}."
    return text


def _decisions(card: ClaimCard) -> list[tuple[str, str]]:
    scoring = card.scoring
    if scoring is None or scoring.decided_by is None:
        return []
    positive = "" if scoring.positive_class is None else f" Positive class: {words.quoted(scoring.positive_class)}."
    return [("Decisions", f"By {scoring.decided_by}. Scale: {scoring.scale}.{positive}")]


def _data(card: ClaimCard) -> str:
    pairs = f" in {plural(card.pairs, 'pair')}" if card.pairs else ""
    if card.pairs and 2 * card.pairs > card.rows:
        pairs = f", which make {plural(card.pairs, 'pair')}"
    units = f"; {plural(card.units, 'independent unit')}" if card.units else ""
    return f"{plural(card.rows, 'row')}{pairs}{units} (ID {card.boundary.data})."


def _date(card: ClaimCard) -> str:
    if card.date is None:
        return "Unknown: no date was kept with this audit."
    month = MONTHS.split()[card.date.month - 1]  # `strftime` would follow the locale.
    return f"{card.date.day} {month} {card.date.year} (UTC)."
