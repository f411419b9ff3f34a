"""Markdown in which users' text stays text."""

import re

from claimcard.core.text import printable
from claimcard.report.tables import Table

_ACTIVE = re.compile(r"[\\`*\[\]<>|$~&@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape(text: str) -> str:
    """One line, with everything that could start markup, a link or a mention made plain."""
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def table(content: Table) -> str:
    rows = [[escape(cell) for cell in row] for row in (content.header, *content.rows)]
    rows.insert(1, ["---"] * len(content.header))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
