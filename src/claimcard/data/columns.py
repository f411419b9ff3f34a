"""Per-row values, such as a concept or a label, encoded as sorted categories."""

import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Indices, Narrow, narrowed
from claimcard.core.constants import check_characters
from claimcard.core.errors import InputError
from claimcard.core.record import Value
from claimcard.data.coded import Coded, as_cells

# Maps full-width ASCII, such as ｂａｄ and １ from East Asian keyboards, to ordinary ASCII.
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def fold(text: str) -> str:
    """Normalise case, width, white space and Unicode form, for matching and sorting names and values."""
    return unicodedata.normalize("NFC", " ".join(text.translate(FULL_WIDTH_TO_ASCII).split()).casefold())


@dataclass(frozen=True, eq=False)
class Column:
    """A categorical column: a row's value is `values[codes[row]]`. Strings are sorted by their `fold` form.

    A column of ids may have millions of values, so both are stored compactly: as `entries`, like those of `Coded`, and
    as `narrow_codes`, whose type is too small for arithmetic.
    """

    name: str
    entries: Any
    narrow_codes: Narrow

    @classmethod
    def of(cls, name: str, cells: Any, rows: int) -> "Column":
        """Validate and encode one cell for each row. `cells` may be another column, whose unused values are dropped."""
        is_sorted = isinstance(cells, Column)
        cells = cells.coded if is_sorted else cells
        if isinstance(cells, str) or not hasattr(cells, "__len__"):
            raise InputError(f"{name} is {cells!r:.40}. Pass one value for each of the {rows} inputs.")
        coded = Coded.of(cells).without_unused()
        if len(coded) != rows:
            raise InputError(f"{name} has {len(coded)} values for {rows} inputs. Pass one for each input.")
        if is_sorted:
            return cls(name, coded.entries, coded.codes)
        entries = _typed_entries(name, coded.entries)
        if (is_invalid := _invalid_entries(entries)).any():
            row = int(is_invalid[coded.codes].argmax())
            item = Coded(entries, coded.codes)[row]
            cause = "missing" if item is None or isinstance(item, Value) else f"{item!r:.40}"
            raise InputError(f"{name} is {cause} in row {row}. Give every row a single number or string.")
        if not isinstance(entries, np.ndarray):
            values, code = _sorted_texts(entries)
        elif entries.dtype == object and any(isinstance(entry, str) for entry in entries):
            raise InputError(f"{name} mixes numbers and texts. Use one or the other.")
        else:
            _, first, code = np.unique(entries, return_index=True, return_inverse=True)
            values = entries[first]
        return cls(name, values, narrowed(code)[coded.codes])

    @cached_property
    def values(self) -> list[Value]:
        return self.entries.tolist()

    @property
    def count(self) -> int:
        """The number of values."""
        return len(self.entries)

    @property
    def codes(self) -> Indices:
        return self.narrow_codes.astype(np.intp)

    @property
    def coded(self) -> Coded:
        """Every row's value."""
        return Coded(self.entries, self.narrow_codes)

    def at(self, row: int) -> Value:
        return self.coded[row]

    def take(self, rows: Indices) -> "Column":
        return Column(self.name, self.entries, self.narrow_codes[rows])

    def cells(self, rows: Indices) -> list[Value]:
        return self.coded.take(rows)[:]


def _typed_entries(name: str, entries: Any) -> Any:
    """Convert Python objects to an array of one type, if they have one."""
    if not isinstance(entries, np.ndarray) or entries.dtype != object:
        return entries
    items = entries.tolist()
    if any(hasattr(kind, "tolist") for kind in set(map(type, items))):
        items = list(map(_to_python, items))
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return _arrow_texts(items, name)
    if kinds in ({int}, {float}, {bool}):
        with suppress(OverflowError):
            return np.array(items, dtype=kinds.pop())
    return as_cells(items)


def _arrow_texts(texts: list[str], name: str) -> Any:
    import pyarrow as pa

    try:
        return pa.array(texts, pa.large_string())
    except UnicodeEncodeError as error:
        check_characters(error.object, f"A value of {name}")
        raise


def _invalid_entries(entries: Any) -> Flags:
    if not isinstance(entries, np.ndarray):
        import pyarrow.compute as pc

        return np.asarray(pc.binary_length(entries)) == 0
    if entries.dtype != object:
        return ~np.isfinite(entries)
    return np.array(
        [not isinstance(item, Value) or item != item or item in (np.inf, -np.inf, "") for item in entries], dtype=bool
    )


def _sorted_texts(texts: Any) -> tuple[Any, Indices]:
    """Return the distinct texts, sorted by their `fold` form, and each text's position among them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    keys = pa.table({"folded": _with_unusual_mapped(pc.ascii_lower(texts), fold), "text": texts})
    order = pc.sort_indices(keys, [(key, "ascending") for key in keys.column_names])
    ordered = texts.take(order)
    is_new = np.append(True, pc.not_equal(ordered[1:], ordered[:-1]))
    code = np.empty(len(texts), dtype=np.intp)
    code[order.to_numpy()] = is_new.cumsum() - 1
    return ordered.filter(is_new), code


def _with_unusual_mapped(texts: Any, function: Callable[[str], str]) -> Any:
    """Apply a function to the texts that have a space or a character that is not printable ASCII."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_unusual = pc.match_substring_regex(texts, "[^!-~]")
    mapped = pa.array(map(function, Coded.listed(texts.filter(is_unusual))), texts.type)
    return pc.replace_with_mask(texts, is_unusual, mapped)


def trimmed_ids(name: str, cells: Coded) -> Coded:
    """Strip the spaces around each id, and convert full-width characters."""
    texts = _typed_entries(name, cells.entries)
    return Coded(_with_unusual_mapped(texts, lambda text: text.strip().translate(FULL_WIDTH_TO_ASCII)), cells.codes)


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
