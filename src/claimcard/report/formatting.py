"""Numbers and names as reports show them."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from claimcard.core.text import printable

MISSING = "–"
NAME_WIDTH = 36
CELL_WIDTH = 28
MOST_LISTED = 3
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")


def number(value: float, digits: int = 2) -> str:
    """A signed number that does not show rounding as a minus sign."""
    return f"{value:+z.{digits}f}"


def span(low: float, high: float, digits: int = 2) -> str:
    return f"{number(low, digits)} to {number(high, digits)}"


def amount(value: float, sign: str = "") -> str:
    """Three significant digits, or a large number in full."""
    return f"{value:{sign}z,.0f}" if abs(value) >= 1000 else f"{value:{sign}z.3g}"


def optional(value: float | None, spec: str = "z.2f") -> str:
    return MISSING if value is None else format(value, spec)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str]) -> str:
    """`a, b and c`, or the first few items and a count of the others."""
    if len(items) > MOST_LISTED:
        return f"{', '.join(items[:MOST_LISTED])} and {len(items) - MOST_LISTED:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def clipped(text: str, width: int = NAME_WIDTH) -> str:
    """The text in at most `width` columns. The middle is removed, since long names often differ only at one end."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    end = set_cell_size(text[::-1], width // 3).rstrip()[::-1]
    return f"{set_cell_size(text, width - width // 3 - 1).rstrip()}…{end}"


def with_short_names(sentence: str, width: int = NAME_WIDTH) -> str:
    """The sentence, with each name that `repr` quoted clipped to `width`."""
    return _QUOTED.sub(lambda name: clipped(name[0], width + 2), sentence)
