"""Markdown in which users' text stays text."""

import re

from claimcard.card.card import ClaimCard
from claimcard.core.text import printable
from claimcard.report import tables
from claimcard.report.tables import Table

_ACTIVE = re.compile(r"[\\`*\[\]<>|$~&@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape(text: str) -> str:
    """One line, with everything that could start markup, a link or a mention made plain."""
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def table(content: Table) -> str:
    rows = [[escape(cell) for cell in row] for row in (content.header, *content.rows)]
    rows.insert(1, ["---"] * len(content.header))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def card_text(card: ClaimCard) -> str:
    patterns = card.profile.patterns if card.profile else {}
    lines = [
        f"## Audit of {escape(card.concept)}: {escape(card.verdict.value)}\n",
        f"{escape(card.summary)}\n",
        f"**Action.** {escape(card.action.reason)} {escape(card.next_step)}\n",
        f"**Claim.** {escape(card.claim)}\n",
        f"**Ladder.** {tables.ladder_line(card)}. {escape(card.sufficiency)}\n",
        *(f"{escape(line)}\n" for line in (*tables.decision_lines(card), tables.effect_line(card))),
        *([table(stakes)] if (stakes := tables.stake_table(card)) else []),
        *(f"{escape(line)}\n" for line in (tables.found_group_lines(card.found_group) if card.found_group else ())),
        *([table(tables.site_table(card))] if card.sites else []),
        *(f"{escape(line)}\n" for line in tables.site_legend(card)),
        *([table(tables.breakdown_table(card))] if card.breakdown else []),
        *(
            [f"**Comparison.** {escape(found.summary)}\n", table(tables.comparison_table(found))]
            if (found := card.comparison)
            else []
        ),
        f"**Candidate.** {escape(tables.candidate_line(card))}\n",
        *([table(tables.finding_table(card))] if card.profile else []),
        *(f"**{escape(name.capitalize())}.** {escape(meaning)}\n" for name, meaning in patterns.items()),
        *(
            f"- Most affected, {escape(' '.join([tables.affected_title(e), *(f'“{t}”' for t in e.inputs)]))}"
            for e in card.most_affected
        ),
        *(f"- Note: {escape(note)}" for note in card.notes),
        *(f"- {name}: {escape(value)}" for name, value in tables.boundary_rows(card)),
    ]
    return "\n".join(lines) + "\n"
