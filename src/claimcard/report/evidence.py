"""A card's evidence as sections of sentences and tables, for the terminal and for Markdown."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from claimcard.card.card import ClaimCard
from claimcard.report import site_tables, tables, value_tables
from claimcard.report.tables import Table
from claimcard.report.terms import Explainer

Part = str | Table


class Section(NamedTuple):
    """`terms` explains those that first appear here."""

    title: str
    terms: str | None
    parts: list[Part]


def sections(card: ClaimCard) -> Iterator[Section]:
    explainer = Explainer()
    for title, possible in _contents(card):
        if parts := [part for part in possible if part]:
            yield Section(title, explainer.line(" ".join([title, *map(_words, parts)])), parts)


def _words(part: Part) -> str:
    if isinstance(part, str):
        return part
    return " ".join(" ".join(row) for row in (part.header, *part.rows))


def _contents(card: ClaimCard) -> Iterator[tuple[str, list[Part | None]]]:
    verdict = f"Verdict: {card.verdict.value} ({card.reason})."
    measured = [*tables.decision_lines(card), tables.effect_line(card)]
    yield "The evidence", [card.summary, verdict, *measured, tables.stake_table(card)]

    by_value: list[Part | None] = [*value_tables.value_lines(card), value_tables.value_table(card)]
    for title, table in value_tables.other_value_tables(card):
        by_value += [f"{title}:", table]
    yield "By value", [*by_value, value_tables.accuracy_line(card), value_tables.error_table(card)]
    yield "Proxies", [*value_tables.proxy_lines(card), value_tables.proxy_table(card)]
    if card.found_group:
        yield "A group that was not named", [*tables.found_group_lines(card.found_group)]
    if card.breakdown:
        yield "By group", [tables.breakdown_table(card)]
    if card.sites:
        yield "Sites", [site_tables.site_table(card), *site_tables.site_legend(card)]
    if found := card.comparison:
        yield "Comparison", [found.summary, tables.comparison_table(found), *tables.comparison_legend(found)]
    if card.profile:
        patterns = [f"{name.capitalize()}: {meaning}" for name, meaning in card.profile.patterns.items()]
        findings = tables.finding_table(card)
        yield "Candidate", [tables.candidate_line(card), findings, *patterns, tables.skipped_line(card)]
    ladder = f"Ladder: {tables.ladder_line(card)}" if card.ladder else None
    yield "Claim", [ladder, card.sufficiency, card.claim]

    affected: list[Part | None] = []
    for example in card.most_affected:
        affected.append(tables.affected_title(example))
        for text, reply in zip_longest(example.inputs, example.replies):
            affected.append(f"“{text}”" if reply is None else f"“{text}” The reply: “{reply.strip()}”")
    yield "Most affected", affected
    yield "Notes", [*card.notes]
    yield "Boundary", [f"{name}: {value}" for name, value in tables.boundary_rows(card)]
    yield "Next", [card.action.reason, card.next_step]
