"""Reading named columns, as text, from CSV, TSV, JSON Lines and Parquet files."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.data.columns import fold

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50


@dataclass(frozen=True)
class Table:
    """A header, and rows of text with the place that each came from, such as `line 12`."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    places: list[str]
    notes: list[str]

    def index(self, name: str) -> int:
        """Where a column is, matched without regard to case or surrounding spaces."""
        found = [index for index, title in enumerate(self.header) if fold(title) == fold(name)]
        if not found:
            titles = [title.strip() for title in self.header if title.strip()]
            raise InputError(f"{self.path.name} has no column {name!r}. {suggestion(name, titles)}")
        if len(found) > 1:
            raise InputError(f"{self.path.name} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def column(self, name: str) -> list[str]:
        """A column's cells, none of which may be empty."""
        index = self.index(name)
        empty = [place for place, row in zip(self.places, self.rows, strict=True) if not row[index].strip()]
        if empty:
            others = f" (and in {len(empty) - 1} more rows)" if len(empty) > 1 else ""
            raise InputError(
                f"The column {name!r} is empty in {empty[0]} of {self.path.name}{others}. "
                "Fill it in, or remove the example."
            )
        return [row[index] for row in self.rows]


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text: UTF-8, unless the caller lets the user name an encoding."""
    try:
        return path.read_text(encoding or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    except (UnicodeError, LookupError) as error:
        other = ", or name its encoding, such as --encoding cp1252 or --encoding utf-16" if encoding else ""
        raise InputError(
            f"Cannot read {path.name} as {encoding or 'utf-8'} text ({error}). Save it as UTF-8{other}."
        ) from error


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8") -> Table:
    """Read a table. In a delimited file, the header is the first line that names the `wanted` columns."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet"):
        raise InputError(f"Cannot tell the format of {path.name!r}. Save it as .csv, .tsv, .jsonl or .parquet.")
    if suffix == ".parquet":
        table = _parquet(path, wanted)
    else:
        table = (_json_lines if suffix in (".jsonl", ".ndjson") else _delimited)(
            path, read_text(path, encoding), wanted
        )
    if not table.rows:
        raise InputError(f"{path.name} has no examples. It needs a header, and then a row for each example.")
    return table


def _records(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Cannot read the row that starts on line {line}: {error}. Check its quotation marks: "
                'a cell that starts with " must end with one, and any inside it must be doubled.'
            ) from error


def _find_header(text: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator and line under which the most wanted columns appear."""
    names = {fold(name) for name in wanted}
    lines = io.StringIO(text, newline=None)
    options = [
        (separator, number, cells)
        for number, line in zip(range(1, HEADER_WITHIN + 1), lines, strict=False)
        for separator in SEPARATORS
        for _, cells in _records(line, separator, strict=False)
        if any(cell.strip() for cell in cells)
    ]

    def fit(option: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        return len(names & {fold(cell) for cell in option[2]}), -option[1], len(option[2])

    return max(options, key=fit, default=(",", 1, []))


def _delimited(path: Path, text: str, wanted: Sequence[str]) -> Table:
    separator, header_line, header = _find_header(text, wanted)
    table = Table(path, header, [], [], [])
    for name in wanted if header else ():
        table.index(name)
    while header and not header[-1].strip():
        header.pop()
    body = "\n" * header_line + "".join(io.StringIO(text, newline=None).readlines()[header_line:])
    empty = 0
    for line, cells in _records(body, separator, strict=True):
        if not any(cell.strip() for cell in cells):
            empty += line > header_line
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"Line {line} of {path.name} has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotation marks around any text that holds {separator!r}."
            )
        elif [fold(cell) for cell in cells[: len(header)]] == [fold(title) for title in header]:
            raise InputError(f"Line {line} of {path.name} repeats the header. Remove that line.")
        else:
            table.rows.append((cells + [""] * len(header))[: len(header)])
            table.places.append(f"line {line}")
    if header_line > 1:
        table.notes.append(f"Skipped {header_line - 1} line(s) above the header.")
    if empty:
        table.notes.append(f"Skipped {empty} empty row(s).")
    return table


def _json_lines(path: Path, text: str, wanted: Sequence[str]) -> Table:
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        remedy = "Each line must be one JSON object, with each key once."
        try:
            # Numbers stay as typed, so that the ids 1.10 and 1.1 stay apart.
            pairs = json.loads(
                line, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=tuple
            )
        except json.JSONDecodeError as error:
            raise InputError(f"Line {number} of {path.name} is not JSON: {error.msg}. {remedy}") from error
        if not isinstance(pairs, tuple) or len({fold(key) for key, _ in pairs}) < len(pairs):
            raise InputError(f"Line {number} of {path.name} is no object, or repeats a key. {remedy}")
        records[f"line {number}"] = dict(pairs)
    return _from_records(path, records, wanted)


def _parquet(path: Path, wanted: Sequence[str]) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.read_table(pyarrow.BufferReader(path.read_bytes())).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path.name} as Parquet ({first_line(error)}). Check the path, or export it again."
        ) from error
    return _from_records(path, {f"row {number}": record for number, record in enumerate(records, start=1)}, wanted)


def _from_records(path: Path, records: dict[str, dict[str, Any]], wanted: Sequence[str]) -> Table:
    header = {fold(key): key for record in records.values() for key in record}
    needed = {fold(name) for name in wanted}
    rows = []
    for place, record in records.items():
        cells = {fold(key): value for key, value in record.items()}
        if nested := [key for key in needed if isinstance(cells.get(key), tuple | list | dict | bytes)]:
            raise InputError(f"In {place} of {path.name}, {listing(nested)} holds several values. Give it one.")
        rows.append([_text(cells.get(key)) for key in header])
    return Table(path, list(header.values()), rows, list(records), [])


def _text(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None or cell != cell else str(cell)
