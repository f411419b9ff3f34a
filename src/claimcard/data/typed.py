"""A file's columns as a `DataFrame`, with numbers, truth values, categories and missing cells."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claimcard.core.errors import listing
from claimcard.data.columns import fold
from claimcard.data.numbers import TRUTHS, exact_value, is_number, read_numbers
from claimcard.data.table import Table
from claimcard.data.tabular import Frame

MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"}
MISSING_NUMBER = MISSING | {"?", "-", "None", "na"}
WHOLE = re.compile(r"[-+]?\d{1,15}")


def typed_frame(table: Table, names: Sequence[str]) -> tuple[Frame, list[str]]:
    """The named columns under the file's own titles, and what the card should say of how they were read."""
    import pandas as pd

    cells = {table.header[index].strip(): _cells(table, index) for index in map(table.index, names)}
    numeric = [title for title, column in cells.items() if _holds_numbers(column)]
    numbers = _numbers(table, {title: cells[title] for title in numeric})
    columns = {}
    notes = []
    for title, column in cells.items():
        if title in numbers:
            columns[title] = numbers[title]
            continue
        columns[title], respelled = _categories(column)
        if respelled:
            notes.append(f"In {title!r}, {listing(respelled, 3)} took the commonest spelling of the same word.")
    frame = pd.DataFrame(columns)
    missing = [f"{count:,} in {title!r}" for title, count in frame.isna().sum().items() if count]
    if missing:
        notes.append(f"Empty cells, and those such as NA, go to the model as missing: {', '.join(missing)}.")
    return frame, notes


def typed_cell(column: Any, text: str) -> Any:
    """A value as the user typed it, in a column's own type and spelling. It stays text if the column has no such."""
    if column.dtype.kind == "b":
        return {"true": True, "false": False}.get(text.lower(), text)
    if column.dtype.kind in "iuf":
        number = exact_value(text, ".")
        if number is None:
            return text
        return int(number) if WHOLE.fullmatch(text) else float(number)
    return {fold(cell): cell for cell in column.dropna().unique()}.get(fold(text), text)


def is_all_numbers(table: Table, names: Sequence[str]) -> bool:
    """Whether these are columns of numbers with no cell missing."""
    columns = [_cells(table, table.index(name)) for name in names]
    return all(_holds_numbers(column) and MISSING_NUMBER.isdisjoint(column) for column in columns)


def _cells(table: Table, index: int) -> list[str]:
    return [row[index].strip() for row in table.rows]


def _holds_numbers(column: list[str]) -> bool:
    """By half of its cells, so that a stray `12 kg` is refused and does not turn numbers into categories."""
    counts = Counter(cell for cell in column if cell not in MISSING_NUMBER)
    return 0 < counts.total() <= 2 * sum(count for cell, count in counts.items() if is_number(cell))


def _numbers(table: Table, columns: dict[str, list[str]]) -> dict[str, Any]:
    if not columns:
        return {}
    # The columns are read together, since they share one decimal mark.
    filled = [["0" if cell in MISSING_NUMBER else cell for cell in row] for row in zip(*columns.values(), strict=True)]
    values = read_numbers(replace(table, header=list(columns), rows=filled), list(columns))
    typed = {}
    for (title, cells), numbers in zip(columns.items(), values.T, strict=True):
        written = set(cells)
        if all(cell.lower() in TRUTHS for cell in written):
            typed[title] = numbers.astype(bool)
        elif all(map(WHOLE.fullmatch, written)):
            typed[title] = numbers.astype(np.int64)
        else:
            typed[title] = np.where([cell in MISSING_NUMBER for cell in cells], np.nan, numbers)
    return typed


def _categories(column: list[str]) -> tuple[list[Any], list[str]]:
    """The cells, and those that were respelled. A model knows one spelling, which is most likely the commonest."""
    counts = Counter(column)
    spellings = defaultdict(list)
    for cell in sorted(counts.keys() - MISSING):
        spellings[fold(cell)].append(cell)
    usual: dict[str, str] = {}
    for same_word in spellings.values():
        usual |= dict.fromkeys(same_word, max(same_word, key=counts.__getitem__))
    return [usual.get(cell, np.nan) for cell in column], [cell for cell in usual if usual[cell] != cell]
