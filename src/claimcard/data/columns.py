"""Per-row values, such as a concept or a label, encoded as sorted categories."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_characters
from claimcard.core.errors import InputError
from claimcard.core.record import Value

# Maps full-width ASCII, such as ｂａｄ and １ from East Asian keyboards, to ordinary ASCII.
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def fold(text: str) -> str:
    """Normalise case, width, white space and Unicode form, for matching and sorting names and values."""
    return unicodedata.normalize("NFC", " ".join(text.translate(FULL_WIDTH_TO_ASCII).split()).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    """A categorical column: a row's value is `values[codes[row]]`. Strings are sorted by their `fold` form."""

    name: str
    values: list[Value]
    codes: Indices

    @classmethod
    def of(cls, name: str, cells: Any, rows: int) -> "Column":
        if isinstance(cells, str) or not hasattr(cells, "__len__"):
            raise InputError(f"{name} is {cells!r:.40}. Pass one value for each of the {rows} inputs.")
        items = cells.tolist() if hasattr(cells, "tolist") else [_to_python(cell) for cell in cells]
        if len(items) != rows:
            raise InputError(f"{name} has {len(items)} values for {rows} inputs. Pass one for each input.")
        for row, item in enumerate(items):
            if not isinstance(item, Value) or item != item or item in (np.inf, -np.inf, ""):
                cause = "missing" if item is None or isinstance(item, Value) else f"{item!r:.40}"
                raise InputError(f"{name} is {cause} in row {row}. Give every row a single number or string.")
        if len({isinstance(item, str) for item in items}) > 1:
            raise InputError(f"{name} mixes numbers and texts. Use one or the other.")
        values = sorted(set(items), key=lambda item: (fold(item), item) if isinstance(item, str) else item)
        for value in values if items and isinstance(items[0], str) else ():
            check_characters(str(value), f"A value of {name}")
        code = {value: index for index, value in enumerate(values)}
        return cls(name, values, np.array([code[item] for item in items], dtype=np.intp))

    def at(self, row: int) -> Value:
        return self.values[self.codes[row]]

    def take(self, rows: Indices) -> "Column":
        return Column(self.name, self.values, self.codes[rows])

    def cells(self, rows: Indices) -> list[Value]:
        return [self.values[code] for code in self.codes[rows]]


def merge_spellings(cells: Sequence[str]) -> list[str]:
    """Return the cells with one spelling for all those that differ only in case, width or spaces."""
    spellings: dict[str, set[str]] = {}
    for cell in set(cells):
        trimmed = unicodedata.normalize("NFC", cell.strip())
        spellings.setdefault(fold(cell), set()).add(trimmed)
    chosen = {}
    for folded, variants in spellings.items():
        if len(variants) == 1:
            chosen[folded] = variants.pop()
        else:
            # Use lower case. Taking the maximum makes the spelling independent of row order.
            plain = max(variants).translate(FULL_WIDTH_TO_ASCII).lower()
            chosen[folded] = " ".join(plain.split())
    return [chosen[fold(cell)] for cell in cells]


def _to_python(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
