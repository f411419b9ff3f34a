"""Names and numbers as the first page gives them. Users' text is cut to a length that lets the page fit one sheet."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from claimcard.card.card import ClaimCard
from claimcard.core.record import Value
from claimcard.core.text import printable
from claimcard.verdict.counts import shown

NAME_WIDTH = 36
MOST_LISTED = 3
_NAME = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")


def clipped(text: str, width: int = NAME_WIDTH) -> str:
    """At most this many letters wide. The middle goes, since long names often differ only at one end."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    end = set_cell_size(text[::-1], width // 3).rstrip()[::-1]
    return f"{set_cell_size(text, width - width // 3 - 1).rstrip()}…{end}"


def quoted(value: Value) -> str:
    return f"'{clipped(value)}'" if isinstance(value, str) else shown(value)


def concept(card: ClaimCard) -> str:
    return "the tested attribute" if card.concept == "concept" else quoted(card.concept)


def shortened(sentence: str) -> str:
    """A sentence that quotes the user's names as Python does, with each of them cut short."""
    return _NAME.sub(lambda name: clipped(name[0], NAME_WIDTH + 2), sentence)


def listed(items: Sequence[str], joint: str = ", ") -> str:
    if len(items) > MOST_LISTED:
        return f"{joint.join(items[:MOST_LISTED])} and {len(items) - MOST_LISTED:,} more"
    return " and ".join(filter(None, [joint.join(items[:-1]), *items[-1:]]))


def amount(value: float, sign: str = "") -> str:
    """Three digits, and a large number in full."""
    return f"{value:{sign}z,.0f}" if abs(value) >= 1000 else f"{value:{sign}z.3g}"


def limit(card: ClaimCard) -> str:
    return f"{100 * card.margins.share:g}%"
