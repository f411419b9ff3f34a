"""Per-row values, such as a concept or a label, as sorted categories."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_characters
from claimcard.core.errors import InputError
from claimcard.core.record import Value

# East Asian keyboards also type ASCII at full width: ｂａｄ and １.
NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def fold(text: str) -> str:
    """The form in which names and values are matched and sorted."""
    return unicodedata.normalize("NFC", " ".join(text.translate(NARROW).split()).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    """`values[codes[row]]` is a row's value. Numbers sort by size, and texts by their folded form."""

    name: str
    values: list[Value]
    codes: Indices

    @classmethod
    def of(cls, name: str, cells: Any, rows: int) -> "Column":
        if isinstance(cells, str) or not hasattr(cells, "__len__"):
            raise InputError(f"{name} is {cells!r:.40}. Pass one value for each of the {rows} inputs.")
        items = cells.tolist() if hasattr(cells, "tolist") else [_plain(cell) for cell in cells]
        if len(items) != rows:
            raise InputError(f"{name} has {len(items)} values for {rows} inputs. Pass one for each input.")
        for row, item in enumerate(items):
            if not isinstance(item, Value) or item != item or item in (np.inf, -np.inf, ""):
                cause = "missing" if item is None or isinstance(item, Value) else f"{item!r:.40}"
                raise InputError(f"{name} is {cause} in row {row}. Give every row one number or text.")
        if len({isinstance(item, str) for item in items}) > 1:
            raise InputError(f"{name} mixes numbers and texts. Use one or the other.")
        values = sorted(set(items), key=lambda item: (fold(item), item) if isinstance(item, str) else item)
        for value in values if items and isinstance(items[0], str) else ():
            check_characters(str(value), f"A value of {name}")
        code = {value: index for index, value in enumerate(values)}
        return cls(name, values, np.array([code[item] for item in items], dtype=np.intp))

    def at(self, row: int) -> Value:
        return self.values[self.codes[row]]

    def taken(self, rows: Indices) -> "Column":
        return Column(self.name, self.values, self.codes[rows])

    def cells(self, rows: Indices) -> list[Value]:
        return [self.values[code] for code in self.codes[rows]]


def merge_spellings(cells: Sequence[str]) -> list[str]:
    """The cells, with one spelling for those that differ only in case, width and spaces."""
    spellings: dict[str, set[str]] = {}
    for cell in set(cells):
        trimmed = unicodedata.normalize("NFC", cell.strip())
        spellings.setdefault(fold(cell), set()).add(trimmed)
    chosen = {}
    for folded, found in spellings.items():
        if len(found) == 1:
            chosen[folded] = found.pop()
        else:
            # Lower case, from a spelling that does not depend on the order of the rows.
            plain = max(found).translate(NARROW).lower()
            chosen[folded] = " ".join(plain.split())
    return [chosen[fold(cell)] for cell in cells]


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
