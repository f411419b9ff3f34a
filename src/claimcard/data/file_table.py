"""A file's columns, whatever kind of file they came from.

Every column can be read as text, which is how role columns are parsed. A format that stores types also gives its
columns in those types, which is how model inputs are read.
"""

import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.data.columns import fold
from claimcard.data.tables import Frame, as_cells, pandas_column

HEADER_WITHIN = 50
USUAL_INPUTS = ("text", "image")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


class Several(str):
    """A cell that holds a list or an object, written as JSON."""


@dataclass(frozen=True)
class FileTable:
    """A header, and the cells under it.

    Attributes:
        texts: The cells of the column at a position, as text.
        place: Where a row came from, such as `line 12`.
        separator: That of a delimited file.
        typed: Gives the columns whose types the file stores, under their titles, with any index that it stores.
        index_titles: The titles of the columns that hold that index.
    """

    path: Path
    header: list[str]
    rows: int
    texts: Callable[[int], Sequence[str]]
    place: Callable[[int], str]
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    typed: Callable[[], Frame] | None = None
    index_titles: Sequence[str] = ()

    def __len__(self) -> int:
        return self.rows

    def position(self, name: str) -> int:
        """Where a column is, matched without regard to case or surrounding spaces."""
        found = [position for position, title in enumerate(self.header) if fold(title) == fold(name)]
        if not found:
            titles = [title.strip() for title in self.header if title.strip()]
            raise InputError(f"{self.path.name} has no column {name!r}. {suggestion(name, titles)}")
        if len(found) > 1:
            raise InputError(
                f"{self.path.name} has {len(found)} columns called {name!r} in some letter case: "
                f"{listing(self.header[position] for position in found)}. Rename all but one."
            )
        return found[0]

    def column(self, name: str) -> list[str]:
        """A column's cells, none of which may be empty."""
        cells = self.texts(self.position(name))
        empty = [row for row, cell in enumerate(cells) if not cell.strip()]
        if empty:
            others = f" (and in {len(empty) - 1} more rows)" if len(empty) > 1 else ""
            raise InputError(
                f"The column {name!r} is empty in {self.where(empty[0])}{others}. Fill it in, or remove the example."
            )
        return list(cells)

    def single_values(self, name: str) -> list[str]:
        """The same, where no cell may hold a list either."""
        cells = self.column(name)
        for row, cell in enumerate(cells):
            if isinstance(cell, Several):
                raise InputError(f"In {self.where(row)}, {name!r} holds several values. Give it one.")
        return cells

    def where(self, row: int) -> str:
        return f"{self.place(row)} of {self.path.name}"


def columns_named(cells: Iterable[str], wanted: Sequence[str]) -> int:
    """How many of the wanted columns a row names."""
    return len(set(map(fold, wanted)) & set(map(fold, cells)))


def usual_width(records: Sequence[Sequence[str]]) -> int:
    """How far the cells of most rows reach."""
    widths = Counter(map(_width, records))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def header_among(records: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Which of a file's first rows is the header. None of them is blank.

    It is the first that names the most wanted columns. If none names any, it is the first that spans the table.
    """
    named = [columns_named(cells, wanted or USUAL_INPUTS) for cells in records]
    if wanted and max(named):
        return named.index(max(named))
    width = usual_width(records)
    spanning = [row for row, cells in enumerate(records) if _width(cells) >= width]
    # A title with a comma in it can be as wide as a narrow table. The row below it then has words above numbers.
    while len(spanning) > 3 and not named[spanning[0]] and _heads_numbers(*(records[row] for row in spanning[1:])):
        spanning.pop(0)
    return spanning[0]


def _width(cells: Sequence[str]) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)


def _heads_numbers(first: Sequence[str], *rest: Sequence[str]) -> bool:
    if not all(cell.strip() and not _NUMBER.fullmatch(cell) for cell in first[: _width(first)]):
        return False
    return any(
        title.strip().isidentifier() and title.strip().lower() not in ("na", "nan", "null", "none")
        for title, *column in zip(first, *rest, strict=False)
        if all(map(_NUMBER.fullmatch, column))
    )


def under_header(
    path: Path,
    wanted: Sequence[str],
    header: tuple[int, list[str]],
    body: Iterable[tuple[int, list[str]]],
    separator: str | None = None,
) -> FileTable:
    """A table from the numbered lines of a delimited file, or the numbered rows of a sheet."""
    header_number, titles = header
    titles = titles[: _width(titles)]  # Spreadsheets export empty columns at the right.
    unit = "line" if separator else "row"
    columns: list[list[str]] = [[] for _ in titles]
    numbers: list[int] = []
    notes = [f"Skipped {header_number - 1} {unit}(s) above the header."] if header_number > 1 else []

    def table() -> FileTable:
        return FileTable(
            path, titles, len(numbers), columns.__getitem__, lambda row: f"{unit} {numbers[row]}", notes, separator
        )

    for name in wanted if titles else ():
        table().position(name)  # A missing column is refused before the body is read.
    width = len(titles)
    folded_titles = list(map(fold, titles))
    empty_rows = 0
    for number, cells in body:
        if _is_blank(cells):
            empty_rows += 1
            continue
        if separator and not _is_blank(cells[width:]):
            raise InputError(
                f"Line {number} of {path.name} has {len(cells)} cells, and the header has {width}. "
                f"Put quotation marks around any text that holds {separator!r}."
            )
        # Files that were joined end to end have a header each.
        if len(cells) >= width and all(map(operator.eq, map(fold, cells), folded_titles)):
            raise InputError(f"{unit.capitalize()} {number} of {path.name} repeats the header. Remove that {unit}.")
        for column, cell in zip(columns, (*cells, *repeat("", width - len(cells))), strict=False):
            column.append(cell)
        numbers.append(number)
        check_rows(len(numbers), path.name)
    if empty_rows:
        notes.append(f"Skipped {empty_rows} empty row(s).")
    return table()


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def cell_text(cell: Any) -> str:
    """A typed cell as a CSV file would hold it."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list | tuple | dict | bytes):
        return Several(json.dumps(cell, default=str, ensure_ascii=False))
    return "" if cell is None or cell != cell else str(cell)


# MERGED: The record with which a JSON Lines file keeps what JSON cannot state: exact column types, categories and an index.
# MERGED: It is the value of the key `_types` in the file's first row, so other programs still read one object for each row.
# MERGED: A Parquet file has the same key in its metadata, only to list the columns whose type its source left open.


KEY = "_types"
FORMAT = 1


def inferred_column(values: list[Any]) -> Any:
    """JSON values as a `Series`, in the type that they have by themselves."""
    import numpy as np
    import pandas as pd

    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int}:
        return pandas_column(as_cells(values), np.dtype(np.int64))
    if kinds <= {int, float}:
        return pd.Series(values, dtype=float)
    return pd.Series(values) if kinds in ({str}, {bool}) else pd.Series(as_cells(values))


def json_values(column: Any) -> list[Any]:
    """A `Series` or an `Index` as values that JSON holds. Dates and durations become text."""
    cells = column.astype(object).where(column.notna(), None)
    return [_json_value(cell) for cell in cells]


def _json_value(cell: Any) -> Any:
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    return cell.tolist() if hasattr(cell, "tolist") else cell


def type_record(frame: Frame, index: dict[str, Any], untyped: list[str]) -> dict[str, Any] | None:
    """None if JSON's own types say everything.

    `index` gives the level's name for each column of the index. `untyped` are columns of text whose type is open.
    """
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = {"categories": json_values(column.cat.categories), "ordered": column.cat.ordered}
        elif column.dtype != inferred_column(json_values(column)).dtype:
            columns[name] = str(column.dtype)
    record = {"columns": columns, "index": index, "untyped": untyped}
    return {"format": FORMAT, **record} if any(record.values()) else None


def with_recorded_types(columns: dict[str, list[Any]], record: Any, file_name: str) -> Frame:
    """A file's JSON values as a `DataFrame`, in the types that its record states, if it has one."""
    import pandas as pd

    frame = pd.DataFrame({name: inferred_column(values) for name, values in columns.items()})
    if record is None:
        return frame
    _check_format(record, file_name)
    try:
        for name, kind in record["columns"].items():
            if name in columns:
                dtype = pd.CategoricalDtype(**kind) if isinstance(kind, dict) else pd.api.types.pandas_dtype(kind)
                frame[name] = pandas_column(as_cells(columns[name]), dtype)
        frame = frame.drop(columns=record["untyped"], errors="ignore")
        if index := record["index"]:
            frame = frame.set_index(list(index)).rename_axis(list(index.values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(file_name, error) from error
    return frame


def untyped_in(metadata: Mapping[bytes, bytes] | None, file_name: str) -> list[str]:
    """The columns of a Parquet file whose types are only the usual reading of a CSV file's cells."""
    if KEY.encode() not in (metadata := metadata or {}):
        return []
    try:
        record = json.loads(metadata[KEY.encode()])
        untyped = list(record["untyped"])
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(file_name, error) from error
    _check_format(record, file_name)
    return untyped


def _check_format(record: Any, file_name: str) -> None:
    if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise InputError(f"{file_name} has pairs format {record['format']}, and this release reads {FORMAT}. Upgrade.")


def _damaged(file_name: str, error: Exception) -> InputError:
    return InputError(
        f"The {KEY!r} in {file_name} does not describe its columns ({first_line(error)}). Make the pairs again."
    )
