"""Infer the types of a file's columns. Where the file stores none, the default follows `pandas.read_csv`.

An untyped column can often be parsed in several ways, called readings: `01` is a number or a string. The alternatives
remain available, because only calling the model shows which one its deployment uses (`model/input_types.py`).
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices, narrowed
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.stats import first_rows
from claimcard.data.cells import BOOLEANS, NUMBER_PATTERNS, decimal_marks, exact_value, is_number, read_numbers
from claimcard.data.coded import Coded, as_cells
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable
from claimcard.data.streamed import StreamedTable
from claimcard.data.tables import PandasTable, Table, pandas_column

# The values of `--column-type`, with their descriptions.
READINGS = {
    "number": "numbers",
    "text": "text exactly as stored",
    "text-with-na": "text in which NA and the like are missing",
    "trimmed": "text without surrounding spaces",
    "date": "dates",
}
# The strings that pandas parses as missing values.
MISSING = {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None"}
MISSING |= {"<NA>", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
MISSING_NUMBER = MISSING | {"?", "-", "na"}
INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,20}")
_DATE = re.compile(r"\d{4}-\d\d")
_ID_PREFIX = r"^(?:\+|-?0\d)"  # Prefixes that are lost when a cell is parsed as a number.


@dataclass(frozen=True, eq=False)
class StoredColumn:
    """A file column with no stored type. `marks` are the decimal marks consistent with all of the file's columns."""

    file: FileTable
    position: int
    marks: Collection[str] = tuple(NUMBER_PATTERNS)

    @cached_property
    def _factorised(self) -> tuple[Any, Any]:
        """The factorised column: each row's code, and the distinct cells."""
        import pandas as pd

        texts = Coded.of(self.file.texts(self.position))
        codes, cells = pd.factorize(as_cells(texts.entries.tolist()))
        return narrowed(codes)[texts.codes], pd.Series(cells, dtype=object)

    @cached_property
    def _non_missing(self) -> Any:
        """The distinct cells, stripped of spaces, without the markers of a missing number."""
        trimmed = self._factorised[1].str.strip()
        return trimmed[~trimmed.isin(MISSING_NUMBER)]

    @cached_property
    def _pandas_parses(self) -> bool:
        """Whether pandas parses every non-missing cell as a number."""
        import pandas as pd

        return bool(pd.to_numeric(self._non_missing, errors="coerce").notna().all())

    @cached_property
    def holds_numbers(self) -> bool:
        if self._non_missing.empty:
            return bool(self._factorised[1].str.strip().isin(MISSING).all())
        return self._pandas_parses or all(map(is_number, self._non_missing))

    @property
    def _allowed_marks(self) -> set[str]:
        return decimal_marks(self._non_missing) or set(NUMBER_PATTERNS)

    @cached_property
    def readings(self) -> list[str]:
        """The readings that produce different values, starting with the default."""
        cells = self._factorised[1]
        default = ["number"] if self.holds_numbers else ["text-with-na"] * bool(cells.isin(MISSING - {""}).any())
        readings = [*default, "text", "trimmed"] if (cells != cells.str.strip()).any() else [*default, "text"]
        if not self.holds_numbers and len(self._non_missing) and _DATE.match(self._non_missing.iloc[0]):
            with suppress(InputError):
                self._parse_dates()
                readings.append("date")
        return readings

    @cached_property
    def is_ambiguous(self) -> bool:
        """Whether the default reading alters the stored text, so that a deployment may just as well use the next."""
        if not self.holds_numbers:
            return self.readings[0] == "text-with-na"
        filled = self._non_missing
        if filled.str.lower().isin(BOOLEANS).all():
            return False
        has_unusual_missing = self._factorised[1].str.strip().isin(MISSING_NUMBER - MISSING).any()
        if has_unusual_missing or not self._pandas_parses or filled.str.contains(_ID_PREFIX).any():
            return True
        return bool(
            filled.nunique() > filled.astype(float).nunique() and not filled.str.fullmatch(INTEGER_PATTERN).all()
        )

    def read(self, reading: str) -> Any:
        """Parse the column into a `Series` with this reading."""
        import pandas as pd

        codes, cells = self._factorised
        if reading == "number":
            values = self._parse_numbers()
        elif reading == "date":
            values = self._parse_dates()
        else:
            cells = cells.str.strip() if reading == "trimmed" else cells
            values = pd.Series(cells.mask(cells.isin([""] if reading == "text" else MISSING)).tolist())
        return values.take(codes).reset_index(drop=True)

    def _parse_numbers(self) -> Any:
        import pandas as pd

        filled = self._non_missing
        cells = np.full(len(self._factorised[1]), np.nan, dtype=object)
        if len(filled) and filled.str.lower().isin(BOOLEANS).all():
            cells[filled.index] = (filled.str.lower() == "true").tolist()
            return pd.Series(cells).infer_objects()
        if len(filled) and filled.str.fullmatch(INTEGER_PATTERN).all():
            cells[filled.index] = list(map(int, filled))
            return pandas_column(cells, np.dtype(np.int64))
        if self._pandas_parses and self.file.separator != ";" and "." in self.marks:
            cells[filled.index] = filled.astype(float)
        else:
            numbers = read_numbers(self.file, self.position, filled.tolist(), self.marks)
            cells[filled.index] = numbers
            # Keep integers as integers, whatever their thousands separator.
            digits = pd.to_numeric(filled.str.replace(r"[^-0-9]", "", regex=True), errors="coerce")
            if digits.dtype.kind == "i" and digits.any() and (digits == numbers).all():
                cells[filled.index] = digits.tolist()
                return pandas_column(cells, np.dtype(np.int64))
        return pd.Series(cells, dtype=float)

    def _parse_dates(self) -> Any:
        import pandas as pd

        cells = self._factorised[1].str.strip()
        try:
            return pd.to_datetime(cells.mask(cells.isin(MISSING)), format="ISO8601")
        except ValueError as error:
            raise InputError(
                f"Cannot read {self.file.header[self.position]!r} as dates ({first_line(error)}). A day and a month "
                "could be confused, so write each date as 2024-01-31."
            ) from error

    def take(self, rows: Any) -> Coded:
        """Return these rows' cells as stored. Decimal commas become points, which are unambiguous in any file."""
        codes, cells = self._factorised
        if (
            self.holds_numbers
            and self.file.separator == ";"
            and not self._non_missing.str.fullmatch(INTEGER_PATTERN).all()
        ):
            with suppress(InputError):
                numbers = self._parse_numbers()
                cells = cells.mask(numbers.notna() & cells.str.contains("[.,]"), numbers.map(repr))
        return Coded(cells.to_numpy(dtype=object), codes[rows])

    def spelled(self, values: Coded, before: Coded) -> Coded:
        """Convert values of the default reading back to the file's spelling. Missing values are taken from `before`."""
        import pandas as pd

        codes = self._factorised[0]
        last_rows = np.sort(len(codes) - 1 - first_rows(codes[::-1]))  # The spelling that occurs last is used.
        parsed = self.read(self.readings[0]).take(last_rows).astype(object)
        spelling = dict(zip(parsed, self.take(last_rows), strict=True))
        texts = values.mapped(lambda value: spelling.get(value) or str(value))
        is_missing = pd.isna(values.entries)[values.codes]
        chosen = np.where(is_missing, before.codes + np.intp(len(texts.entries)), texts.codes)
        return Coded(np.append(texts.entries, before.entries), narrowed(chosen)).without_unused()

    def informative_rows(self, limit: int) -> Indices:
        """Return the first rows of up to `limit` distinct cells, starting with those on which readings disagree."""
        codes, cells = self._factorised
        trimmed = cells.str.strip()
        is_informative = trimmed.isin(MISSING_NUMBER - {""}) | trimmed.str.contains(_ID_PREFIX) | (trimmed != cells)
        return first_rows(codes)[np.argsort(~is_informative.to_numpy(bool), kind="stable")[:limit]]

    def informative_cell(self) -> str:
        return self.file.texts(self.position)[self.informative_rows(1)[0]]

    def first_non_numeric_cell(self) -> str:
        """Describe the first non-numeric cell and its location."""
        cells = self.file.texts(self.position)
        row = next((row for row, cell in enumerate(cells) if cell.strip() and not is_number(cell)), 0)
        return f"{cells[row]!r} in {self.file.where(row)}"

    def notes(self) -> list[str]:
        """Return notes on anything surprising in a column that is read as text."""
        title = self.file.header[self.position].strip()
        cells = self._factorised[1]
        if self.holds_numbers:
            return []
        if len(cells) <= 10_000 and (words := [cell for cell in self._non_missing if not is_number(cell)]):
            if 2 * len(words) <= len(self._non_missing):
                return [f"{title!r} holds numbers and also {listing(words, 3)}, so the whole column is read as text."]
            counts = Counter(map(fold, cells))
            if similar := [cell for cell in cells if counts[fold(cell)] > 1 and cell.strip()]:
                return [f"In {title!r}, {listing(similar, 4)} differ only in case or spaces, and are passed as stored."]
        return []


class TypedColumns(NamedTuple):
    """A file's columns, parsed with their default readings.

    Attributes:
        stored: The untyped columns, which can still be parsed with another reading.
        problems: The error for each numeric column that could not be parsed. The column remains text, and the error
            matters only if the model uses the column.
    """

    table: Table
    stored: Mapping[Any, StoredColumn] = {}
    problems: Mapping[Any, InputError] = {}


def parse_column_types(arguments: Iterable[str]) -> dict[str, str]:
    """Parse the command line's `COL=TYPE` arguments."""
    parts = [text.rpartition("=") for text in arguments]
    for name, _, reading in parts:
        if not name.strip():
            raise InputError(f"Cannot read the column type {reading!r}. Write COL=TYPE, as in zip=text.")
    return {name: reading.strip().lower() for name, _, reading in parts}


def check_readings(types: Mapping[str, str]) -> None:
    for name, reading in types.items():
        if reading not in READINGS:
            raise InputError(f"The column {name!r} cannot have the type {reading!r}. Use one of {listing(READINGS)}.")


def column_names(file: FileTable) -> list[str]:
    """Return column names as pandas does: a blank header becomes `Unnamed: 0`, and a second `age` becomes `age.1`."""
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
    """Parse the columns at these positions. `types` overrides the reading of the columns that it names."""
    import pandas as pd

    index = file.stream.index if file.stream else range(len(file))
    typed_frame = file.typed() if file.typed else pd.DataFrame(index=index)
    typed_frame = typed_frame.rename(columns=str)
    chosen = {file.position(name): reading for name, reading in types.items()}
    names = column_names(file)

    def from_file(position: int) -> Any:
        """Return a typed column, or the name under which the stream reads it. None if it is untyped."""
        title = file.header[position]
        if title in file.index_column_names:
            return pd.Series(typed_frame.index.get_level_values(file.index_column_names.index(title)))
        if file.stream and title in file.stream.names:
            return title
        matches = np.flatnonzero(typed_frame.columns == title)
        return typed_frame.iloc[:, matches[file.header[:position].count(title)]] if len(matches) else None

    columns: dict[int, Any] = {position: None if position in chosen else from_file(position) for position in positions}
    untyped = [StoredColumn(file, position) for position, column in columns.items() if column is None]
    # All columns share one decimal mark, which any unambiguous cell determines.
    marks = set(NUMBER_PATTERNS)
    if file.separator == ";" or not all(column._pandas_parses for column in untyped if column.holds_numbers):
        marks = marks.intersection(*(column._allowed_marks for column in untyped if column.holds_numbers)) or marks
    stored = {}
    problems = {}
    for column in untyped:
        position = column.position
        column = column if marks == set(NUMBER_PATTERNS) else StoredColumn(file, position, marks)
        if position in chosen:
            columns[position] = column.read(chosen[position])
            continue
        stored[names[position]] = column
        try:
            columns[position] = column.read(column.readings[0])
        except InputError as error:
            problems[names[position]] = error
            columns[position] = column.read("text")
    if file.stream:
        table = StreamedTable(file.stream, [(names[position], column) for position, column in columns.items()])
        return TypedColumns(table, stored, problems)
    frame = pd.DataFrame({names[position]: column.reset_index(drop=True) for position, column in columns.items()})
    return TypedColumns(PandasTable(frame.set_axis(typed_frame.index)), stored, problems)


def parse_typed_value(column: Any, text: str) -> Any:
    """Convert a value from the command line to a column's type and spelling. Return the text if that is impossible."""
    if column.dtype.kind == "b":
        return {"true": True, "false": False}.get(text.lower(), text)
    if column.dtype.kind in "iuf":
        number = exact_value(text, ".")
        if number is None:
            return text
        return int(number) if INTEGER_PATTERN.fullmatch(text) else float(number)
    rarest_first = column.value_counts().index[::-1]
    return {fold(str(cell)): cell for cell in rarest_first}.get(fold(text), text)
