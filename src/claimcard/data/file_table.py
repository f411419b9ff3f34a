"""`FileTable`, the format-independent result of reading a file, with header detection and stored column types.

Every column is available as text, from which role columns are parsed. Formats that store types also provide typed
columns, which are used for model inputs.

JSON cannot express exact column types, categories or an index, so claimcard writes them to a type record. The record is
stored under the key `_types` in the first row of a JSON Lines file, so other programs still see one object per row. A
Parquet file has the same key in its metadata, where it only lists the columns that were untyped in the source.
"""

import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.data.coded import Coded, as_cells
from claimcard.data.columns import fold
from claimcard.data.streamed import Stream
from claimcard.data.tables import Frame, pandas_column

MAX_HEADER_LINE = 50
BATCH_ROWS = 512  # Few enough to stay in the processor's cache.
DEFAULT_INPUTS = ("text", "image")
TYPES_KEY = "_types"  # The key of the type record.
FORMAT = 1  # The version of the type record.
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


class _JsonCell(str):
    """A list or object cell, serialised as JSON."""


@dataclass(frozen=True)
class FileTable:
    """The header and cells of a file.

    Attributes:
        texts: Returns the cells of the column at a position, as text.
        place: Returns a row's location in the file, such as `line 12`.
        separator: The delimiter, if the file is delimited.
        typed: Returns a `DataFrame` of the columns whose types the file stores, with any stored index.
        index_column_names: The names of the columns that hold the stored index.
        stream: Reads the typed columns of a file that is too large to load, in place of `typed`.
    """

    path: Path
    header: list[str]
    rows: int
    texts: Callable[[int], Sequence[str]]
    place: Callable[[int], str]
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    typed: Callable[[], Frame] | None = None
    index_column_names: Sequence[str] = ()
    stream: Stream | None = None

    def __len__(self) -> int:
        return self.rows

    @cached_property
    def _folded_header(self) -> list[str]:
        return list(map(fold, self.header))

    def position(self, name: str) -> int:
        """Return the position of a column, ignoring case and surrounding spaces in its name."""
        folded = fold(name)
        matches = [position for position, title in enumerate(self._folded_header) if title == folded]
        if not matches:
            titles = [title.strip() for title in self.header if title.strip()]
            raise InputError(f"{self.path.name} has no column {name!r}. {suggestion(name, titles)}")
        if len(matches) > 1:
            raise InputError(
                f"{self.path.name} has {len(matches)} columns called {name!r} apart from letter case: "
                f"{listing(self.header[position] for position in matches)}. Rename all but one."
            )
        return matches[0]

    def column(self, name: str) -> Coded:
        """Return a column's cells as text. Raise an error if any is empty."""
        cells = Coded.of(self.texts(self.position(name)))
        if len(empty := np.flatnonzero(~cells.where(str.strip))):
            others = f" (and in {len(empty) - 1} more rows)" if len(empty) > 1 else ""
            raise InputError(
                f"The column {name!r} is empty in {self.where(empty[0])}{others}. Fill it in, or remove the example."
            )
        return cells

    def single_values(self, name: str) -> Coded:
        """Like `column`, but also reject cells that hold a list or an object."""
        cells = self.column(name)
        if isinstance(cells.entries, np.ndarray) and _JsonCell in map(type, cells.entries):
            row = int(cells.where(lambda cell: isinstance(cell, _JsonCell)).argmax())
            raise InputError(f"In {self.where(row)}, {name!r} holds several values. Use one value per cell.")
        return cells

    def where(self, row: int) -> str:
        return f"{self.place(row)} of {self.path.name}"


def count_named_columns(cells: Iterable[str], names: Sequence[str]) -> int:
    """Count the wanted column names that appear among a row's cells."""
    return len(set(map(fold, names)) & set(map(fold, cells)))


def most_common_width(records: Sequence[Sequence[str]]) -> int:
    """Return the most common row width, ignoring trailing empty cells."""
    widths = Counter(map(_width, records))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_header_row(records: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Return the index of the header among a file's first non-blank rows.

    The header is the first row with the most wanted column names. If no row has any, it is the first full-width row.
    """
    hits = [count_named_columns(cells, wanted or DEFAULT_INPUTS) for cells in records]
    if wanted and max(hits):
        return hits.index(max(hits))
    width = most_common_width(records)
    wide = [row for row, cells in enumerate(records) if _width(cells) >= width]
    # A caption with a comma can be as wide as a narrow table. The real header then shows as words above numbers.
    while len(wide) > 3 and not hits[wide[0]] and _is_above_numbers(*(records[row] for row in wide[1:])):
        wide.pop(0)
    return wide[0]


def _width(cells: Sequence[str]) -> int:
    return max((position + 1 for position, cell in enumerate(cells) if cell.strip()), default=0)


def _is_above_numbers(header: Sequence[str], *rest: Sequence[str]) -> bool:
    if not all(cell.strip() and not _NUMBER.fullmatch(cell) for cell in header[: _width(header)]):
        return False
    return any(
        title.strip().isidentifier() and title.strip().lower() not in ("na", "nan", "null", "none")
        for title, *column in zip(header, *rest, strict=False)
        if all(map(_NUMBER.fullmatch, column))
    )


def table_from_rows(
    path: Path,
    wanted: Sequence[str],
    header: tuple[int, list[str]],
    body: Iterable[tuple[int, list[str]]],
    separator: str | None = None,
) -> FileTable:
    """Build a table from the numbered lines of a delimited file, or the numbered rows of a sheet."""
    header_number, titles = header
    titles = titles[: _width(titles)]  # Spreadsheets export trailing empty columns.
    unit = "line" if separator else "row"
    batches: list[list[Coded]] = [[] for _ in titles]
    numbers: list[int] = []
    notes = [f"Skipped {header_number - 1} {unit}(s) above the header."] if header_number > 1 else []

    def table() -> FileTable:
        columns = list(map(Coded.joined, batches))
        return FileTable(
            path, titles, len(numbers), columns.__getitem__, lambda row: f"{unit} {numbers[row]}", notes, separator
        )

    for name in wanted if titles else ():
        table().position(name)  # Report a missing column before reading the body.
    width = len(titles)
    folded_titles = list(map(fold, titles))
    empty_rows = 0

    def checked(number: int, cells: list[str]) -> list[str] | None:
        """Return a row with one cell for each column, or None if it is blank."""
        if _is_blank(cells):
            return None
        if separator and not _is_blank(cells[width:]):
            raise InputError(
                f"Line {number} of {path.name} has {len(cells)} cells, and the header has {width}. Put quotation marks "
                f"around any text that contains {separator!r}."
            )
        # Concatenated files each bring their own header.
        if len(cells) >= width and all(map(operator.eq, map(fold, cells), folded_titles)):
            raise InputError(f"{unit.capitalize()} {number} of {path.name} repeats the header. Remove that {unit}.")
        return cells[:width] + [""] * (width - len(cells))

    def records() -> Iterator[list[str]]:
        nonlocal empty_rows
        for number, cells in body:
            # A full row that starts with a digit is neither blank nor a header that starts with something else.
            is_plain = starts_with_a_name and len(cells) == width and cells[0][:1].isdecimal()
            if (record := cells if is_plain else checked(number, cells)) is None:
                empty_rows += 1
            else:
                numbers.append(number)
                yield record

    starts_with_a_name = bool(titles) and not folded_titles[0][:1].isdecimal()
    remaining = records()
    while batch := list(islice(remaining, BATCH_ROWS)):
        check_rows(len(numbers), path.name)
        for column, cells in zip(batches, zip(*batch, strict=True), strict=True):
            column.append(Coded.of(cells))
    if empty_rows:
        notes.append(f"Skipped {empty_rows} empty row(s).")
    return table()


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def cell_text(cell: Any) -> str:
    """Format a typed cell as it would appear in a CSV file."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list | tuple | dict | bytes):
        return _JsonCell(json.dumps(cell, default=str, ensure_ascii=False))
    return "" if cell is None or cell != cell else str(cell)


def _infer_column(values: list[Any]) -> Any:
    """Convert JSON values to a `Series`, inferring the dtype from the values."""
    import pandas as pd

    types = set(map(type, values)) - {type(None)}
    if types == {int}:
        return pandas_column(as_cells(values), np.dtype(np.int64))
    if types <= {int, float}:
        return pd.Series(values, dtype=float)
    return pd.Series(values) if types in ({str}, {bool}) else pd.Series(as_cells(values))


def json_values(column: Any) -> Coded:
    """Convert a `Series` or an `Index` to JSON-compatible values. Dates and durations become text."""
    cells = Coded.of(column).mapped(_json_value)
    codes = np.where(column.isna(), len(cells.entries), cells.codes.astype(np.intp))
    return Coded(np.append(cells.entries, as_cells([None])), codes).without_unused()


def _json_value(cell: Any) -> Any:
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    return cell.tolist() if hasattr(cell, "tolist") else cell


def type_record(frame: Frame, index: dict[str, Any], untyped: list[str]) -> dict[str, Any] | None:
    """Build the type record of a frame, or return None if the JSON values imply every type.

    `index` maps each index column to its level name. `untyped` lists the text columns whose type is unspecified.
    """
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = {"categories": json_values(column.cat.categories)[:], "ordered": column.cat.ordered}
        elif column.dtype != _infer_column(json_values(column).entries.tolist()).dtype:
            columns[name] = str(column.dtype)
    record = {"columns": columns, "index": index, "untyped": untyped}
    return {"format": FORMAT, **record} if any(record.values()) else None


def with_recorded_types(columns: dict[str, list[Any]], record: Any, file_name: str) -> Frame:
    """Build a `DataFrame` from a file's JSON values, applying its type record if it has one."""
    import pandas as pd

    frame = pd.DataFrame({name: _infer_column(values) for name, values in columns.items()})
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
        raise _invalid_record_error(file_name, error) from error
    return frame


def untyped_columns(metadata: Mapping[bytes, bytes] | None, file_name: str) -> list[str]:
    """Return the columns of a Parquet file whose types were only inferred from the cells of a CSV file."""
    if TYPES_KEY.encode() not in (metadata := metadata or {}):
        return []
    try:
        record = json.loads(metadata[TYPES_KEY.encode()])
        untyped = list(record["untyped"])
    except (KeyError, TypeError, ValueError) as error:
        raise _invalid_record_error(file_name, error) from error
    _check_format(record, file_name)
    return untyped


def _check_format(record: Any, file_name: str) -> None:
    if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise InputError(
            f"{file_name} has pairs format {record['format']}, and this release reads {FORMAT}. Upgrade claimcard."
        )


def _invalid_record_error(file_name: str, error: Exception) -> InputError:
    return InputError(
        f"The {TYPES_KEY!r} in {file_name} does not describe its columns ({first_line(error)}). Make the pairs again."
    )
