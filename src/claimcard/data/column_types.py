"""The types of a file's columns. Where the file states none, the usual reading is that of `pandas.read_csv`.

Such a column can often be read in more than one way: `01` is a number or a text. The other readings are kept, since
only the model can tell which one its deployment uses (`model/input_types.py`).
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, first_line, listing
from claimcard.data.cells import PATTERNS, TRUTHS, decimal_marks, exact_value, is_number, read_numbers
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable
from claimcard.data.tables import Cells, PandasTable, Table, as_cells, pandas_column

# Each reading, by the name that a user gives it.
READINGS = {
    "number": "numbers",
    "text": "text exactly as stored",
    "text-with-na": "text in which NA and the like are missing",
    "trimmed": "text without surrounding spaces",
    "date": "dates",
}
# What pandas takes for a missing value.
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None"}
MISSING |= {"<NA>", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
MISSING_NUMBER = MISSING | {"?", "-", "na"}
WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_DATE = re.compile(r"\d{4}-\d\d")
_CODE = r"^(?:\+|-?0\d)"  # A number loses these first characters.


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A column whose type the file does not state. `marks` are the decimal marks that the file's columns allow."""

    file: FileTable
    position: int
    marks: Collection[str] = tuple(PATTERNS)

    @cached_property
    def _distinct(self) -> tuple[Any, Any]:
        """Each row's code, and the different cells."""
        import pandas as pd

        codes, cells = pd.factorize(as_cells(self.file.texts(self.position)))
        return codes, pd.Series(cells, dtype=object)

    @cached_property
    def _filled(self) -> Any:
        """The different cells, trimmed, that are not a missing number."""
        trimmed = self._distinct[1].str.strip()
        return trimmed[~trimmed.isin(MISSING_NUMBER)]

    @cached_property
    def _is_plain(self) -> bool:
        """Whether pandas reads every filled cell as a number."""
        import pandas as pd

        return bool(pd.to_numeric(self._filled, errors="coerce").notna().all())

    @cached_property
    def holds_numbers(self) -> bool:
        if self._filled.empty:
            return bool(self._distinct[1].str.strip().isin(MISSING).all())
        return self._is_plain or all(map(is_number, self._filled))

    @property
    def own_marks(self) -> set[str]:
        return decimal_marks(self._filled) or set(PATTERNS)

    @cached_property
    def readings(self) -> list[str]:
        """The readings that give different cells, the usual one first."""
        cells = self._distinct[1]
        usual = ["number"] if self.holds_numbers else ["text-with-na"] * bool(cells.isin(MISSING - {""}).any())
        found = [*usual, "text", "trimmed"] if (cells != cells.str.strip()).any() else [*usual, "text"]
        if not self.holds_numbers and len(self._filled) and _DATE.match(self._filled.iloc[0]):
            with suppress(InputError):
                self._dates()
                found.append("date")
        return found

    @cached_property
    def is_ambiguous(self) -> bool:
        """Whether the usual reading changes what is stored, so that the second one is as likely to be deployed."""
        if not self.holds_numbers:
            return self.readings[0] == "text-with-na"
        filled = self._filled
        if filled.str.lower().isin(TRUTHS).all():
            return False
        has_other_gaps = self._distinct[1].str.strip().isin(MISSING_NUMBER - MISSING).any()
        if has_other_gaps or not self._is_plain or filled.str.contains(_CODE).any():
            return True
        return bool(filled.nunique() > filled.astype(float).nunique() and not filled.str.fullmatch(WHOLE).all())

    def read(self, reading: str) -> Any:
        """The column as a `Series`."""
        import pandas as pd

        codes, cells = self._distinct
        if reading == "number":
            values = self._numbers()
        elif reading == "date":
            values = self._dates()
        else:
            cells = cells.str.strip() if reading == "trimmed" else cells
            values = pd.Series(cells.mask(cells.isin([""] if reading == "text" else MISSING)).tolist())
        return values.take(codes).reset_index(drop=True)

    def _numbers(self) -> Any:
        import pandas as pd

        filled = self._filled
        cells = np.full(len(self._distinct[1]), np.nan, dtype=object)
        if len(filled) and filled.str.lower().isin(TRUTHS).all():
            cells[filled.index] = (filled.str.lower() == "true").tolist()
            return pd.Series(cells).infer_objects()
        if len(filled) and filled.str.fullmatch(WHOLE).all():
            cells[filled.index] = list(map(int, filled))
            return pandas_column(cells, np.dtype(np.int64))
        if self._is_plain and self.file.separator != ";" and "." in self.marks:
            cells[filled.index] = filled.astype(float)
        else:
            numbers = read_numbers(self.file, self.position, filled.tolist(), self.marks)
            cells[filled.index] = numbers
            # Whole numbers stay whole, whatever separates their thousands.
            digits = pd.to_numeric(filled.str.replace(r"[^-0-9]", "", regex=True), errors="coerce")
            if digits.dtype.kind == "i" and digits.any() and (digits == numbers).all():
                cells[filled.index] = digits.tolist()
                return pandas_column(cells, np.dtype(np.int64))
        return pd.Series(cells, dtype=float)

    def _dates(self) -> Any:
        import pandas as pd

        cells = self._distinct[1].str.strip()
        try:
            return pd.to_datetime(cells.mask(cells.isin(MISSING)), format="ISO8601")
        except ValueError as error:
            raise InputError(
                f"Cannot read {self.file.header[self.position]!r} as dates ({first_line(error)}). A day and a month "
                "can be confused, so write each date as 2024-01-31."
            ) from error

    def take(self, rows: Any) -> Cells:
        """These rows' cells as stored. A decimal comma becomes a point, since another file would not tell it."""
        codes, cells = self._distinct
        if self.holds_numbers and self.file.separator == ";" and not self._filled.str.fullmatch(WHOLE).all():
            with suppress(InputError):
                numbers = self._numbers()
                cells = cells.mask(numbers.notna() & cells.str.contains("[.,]"), numbers.map(repr))
        return cells.to_numpy(dtype=object)[codes[rows]]

    def spelled(self, values: Cells, before: Cells) -> Cells:
        """Values of the usual reading, as the file spells them. A missing value keeps its spelling from `before`."""
        import pandas as pd

        usual = self.read(self.readings[0])
        spelling = dict(zip(usual.astype(object), self.take(np.arange(len(usual))), strict=True))
        texts = as_cells([spelling.get(value) or str(value) for value in values])
        return np.where(pd.isna(values), before, texts)

    def telling_rows(self, most: int) -> Indices:
        """The first row of some different cells, beginning with those that the readings treat least alike."""
        codes, cells = self._distinct
        trimmed = cells.str.strip()
        telling = trimmed.isin(MISSING_NUMBER - {""}) | trimmed.str.contains(_CODE) | (trimmed != cells)
        return np.unique(codes, return_index=True)[1][np.argsort(~telling.to_numpy(bool), kind="stable")[:most]]

    def telling_cell(self) -> str:
        return self.file.texts(self.position)[self.telling_rows(1)[0]]

    def first_word(self) -> str:
        """The first cell that is no number, and where it is."""
        cells = self.file.texts(self.position)
        row = next((row for row, cell in enumerate(cells) if cell.strip() and not is_number(cell)), 0)
        return f"{cells[row]!r} in {self.file.where(row)}"

    def notes(self) -> list[str]:
        """What a reader may not expect of a column that is read as text."""
        title = self.file.header[self.position].strip()
        cells = self._distinct[1]
        if self.holds_numbers:
            return []
        if len(cells) <= 10_000 and (words := [cell for cell in self._filled if not is_number(cell)]):
            if 2 * len(words) <= len(self._filled):
                return [f"{title!r} holds numbers and also {listing(words, 3)}, so the whole column is read as text."]
            counts = Counter(map(fold, cells))
            if alike := [cell for cell in cells if counts[fold(cell)] > 1 and cell.strip()]:
                return [f"In {title!r}, {listing(alike, 4)} differ only in case or spaces, and are passed as stored."]
        return []


class TypedColumns(NamedTuple):
    """A file's columns in their usual reading.

    Attributes:
        stored: The columns that can still be read in another way.
        problems: Why a column of numbers could not be read. It stays text, and matters only if the model takes it.
    """

    table: Table
    stored: Mapping[Any, StoredColumn] = {}
    problems: Mapping[Any, InputError] = {}


def column_types(given: Iterable[str]) -> dict[str, str]:
    """From the command's `COL=TYPE`."""
    parts = [text.rpartition("=") for text in given]
    for name, _, reading in parts:
        if not name.strip():
            raise InputError(f"Cannot read the column type {reading!r}. Write COL=TYPE, as in zip=text.")
    return {name: reading.strip().lower() for name, _, reading in parts}


def check_readings(types: Mapping[str, str]) -> None:
    for name, reading in types.items():
        if reading not in READINGS:
            raise InputError(f"The column {name!r} cannot have the type {reading!r}. Use one of {listing(READINGS)}.")


def column_names(file: FileTable) -> list[str]:
    """As pandas gives them: a column without a title is `Unnamed: 0`, and a second `age` is `age.1`."""
    names: dict[str, None] = {}
    for position, title in enumerate(file.header):
        name = base = title if title.strip() else f"Unnamed: {position}"
        repeats = 0
        while name in names:
            repeats += 1
            name = f"{base}.{repeats}"
        names[name] = None
    return list(names)


def typed_columns(file: FileTable, positions: Sequence[int], types: Mapping[str, str]) -> TypedColumns:
    """The columns at these positions. `types` names the reading of some of them."""
    import pandas as pd

    given = file.typed() if file.typed else pd.DataFrame(index=range(len(file)))
    given = given.rename(columns=str)
    chosen = {file.position(name): reading for name, reading in types.items()}
    names = column_names(file)

    def as_stated(position: int) -> Any:
        title = file.header[position]
        if title in file.index_titles:
            return pd.Series(given.index.get_level_values(file.index_titles.index(title)))
        found = np.flatnonzero(given.columns == title)
        return given.iloc[:, found[file.header[:position].count(title)]] if len(found) else None

    columns: dict[int, Any] = {position: None if position in chosen else as_stated(position) for position in positions}
    untyped = [StoredColumn(file, position) for position, column in columns.items() if column is None]
    # The columns share one decimal mark, which any cell that reads only one way settles.
    marks = set(PATTERNS)
    if file.separator == ";" or not all(column._is_plain for column in untyped if column.holds_numbers):
        marks = marks.intersection(*(column.own_marks for column in untyped if column.holds_numbers)) or marks
    stored = {}
    problems = {}
    for column in untyped:
        position = column.position
        column = column if marks == set(PATTERNS) else StoredColumn(file, position, marks)
        if position in chosen:
            columns[position] = column.read(chosen[position])
            continue
        stored[names[position]] = column
        try:
            columns[position] = column.read(column.readings[0])
        except InputError as error:
            problems[names[position]] = error
            columns[position] = column.read("text")
    frame = pd.DataFrame({names[position]: column.reset_index(drop=True) for position, column in columns.items()})
    return TypedColumns(PandasTable(frame.set_axis(given.index)), stored, problems)


def typed_cell(column: Any, text: str) -> Any:
    """A value as the user typed it, in a column's own type and spelling. It stays text if the column has no such."""
    if column.dtype.kind == "b":
        return {"true": True, "false": False}.get(text.lower(), text)
    if column.dtype.kind in "iuf":
        number = exact_value(text, ".")
        if number is None:
            return text
        return int(number) if WHOLE.fullmatch(text) else float(number)
    rarest_first = column.value_counts().index[::-1]
    return {fold(str(cell)): cell for cell in rarest_first}.get(fold(text), text)
