"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.core.text import printable
from claimcard.report import evidence
from claimcard.report.signing.examples import Pieces
from claimcard.report.signing.first_page import FirstPage, first_page
from claimcard.report.tables import Table

_ACTIVE = re.compile(r"[\\`*\[\]<>|$~&@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])")


def escape(text: str) -> str:
    """One line, with everything that could start markup, a link or a mention made plain."""
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def table(content: Table) -> str:
    rows = [[escape(cell) for cell in row] for row in (content.header, *content.rows)]
    rows.insert(1, ["---"] * len(content.header))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def paragraph(text: str) -> str:
    """As `escape`, for a line of its own, whose start could also open a list or a block."""
    return _BLOCK_START.sub(r"\1\\\2", escape(text).lstrip()) + "\n"


def card_text(card: ClaimCard) -> str:
    blocks = [
        f"## Audit of {escape(card.concept)}: {escape(card.verdict.value)}\n",
        *_opening(first_page(card)),
        "---\n",
    ]
    for section in evidence.sections(card):
        blocks.append(f"### {section.title}\n")
        blocks += [paragraph(part) if isinstance(part, str) else table(part) for part in section.parts]
        if section.terms:
            blocks.append(f"*{section.terms}*\n")
    return "\n".join(blocks)


def _opening(page: FirstPage) -> Iterator[str]:
    yield f"**{escape(page.headline)}** {escape(' '.join(page.answer))}\n"
    yield f"**What was asked.** {escape(' '.join(page.question))}\n"
    yield f"**How many decisions change, and for whom.** {escape(' '.join(page.changes))}\n"
    for caption, content in page.tables:
        yield paragraph(f"{caption}:")
        yield table(content)
    if page.examples:
        yield f"**Examples.** {page.examples_caption}\n"
    for example in page.examples:
        yield f"- {escape(example.title)}\n" + "".join(f"  - “{_marked(pieces)}”\n" for pieces in example.texts)
    yield f"**What to do.** {escape(' '.join(page.to_do))}\n"
    yield "**What was not tested.**\n"
    yield "".join(f"- {escape(line)}\n" for line in page.not_tested)
    yield " ".join(f"**{name}.** {escape(value)}" for name, value in page.facts) + "\n"


def _marked(pieces: Pieces) -> str:
    """Brackets mark the change. Asterisks would not, next to a space or to punctuation."""
    return escape("".join(f"[{text}]" if differs else text for text, differs in pieces))
