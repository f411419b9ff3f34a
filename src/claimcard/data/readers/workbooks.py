"""Read Excel workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from claimcard.core.constants import MAX_TABLE_BYTES
from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.data.columns import fold
from claimcard.data.file_table import (
    DEFAULT_INPUTS,
    MAX_HEADER_LINE,
    FileTable,
    cell_text,
    count_named_columns,
    find_header_row,
    table_from_rows,
)
from claimcard.data.tables import Frame

SUFFIXES = (".xlsx", ".xlsm")


class _Date(str):
    """The text of a cell that holds a date."""


def read(path: Path, wanted: Sequence[str], sheet: str) -> FileTable:
    """Read the named sheet, or else the one with the wanted columns. Formulas are read as their last saved values."""
    import openpyxl

    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_TABLE_BYTES:
                raise InputError(f"{path.name} unpacks to over {MAX_TABLE_BYTES / 2**30:g} GB. Use a sample of it.")
        with (
            warnings.catch_warnings(action="ignore"),  # openpyxl warns about styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return _read_sheet(path, wanted, _choose_sheet(path, wanted, book.worksheets, sheet))
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can raise zip, XML or openpyxl errors.
        raise InputError(
            f"Cannot read {path.name} as a workbook ({first_line(error)}). Save it again, without a password."
        ) from error


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs declare too small a range, which would truncate the table.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        # Error cells, such as #N/A, count as empty.
        values = (None if cell.data_type == "e" else cell.value for cell in cells)
        yield number, [_Date(value) if isinstance(value, datetime) else unescape(cell_text(value)) for value in values]


def _find_header(sheet: Any, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """Return the row number and the cells of the header."""
    non_blank = [(number, cells) for number, cells in islice(_rows(sheet), MAX_HEADER_LINE) if "".join(cells).strip()]
    return non_blank[find_header_row([cells for _, cells in non_blank], wanted)] if non_blank else (1, [])


def _rank(header: list[str], wanted: Sequence[str]) -> tuple[int, bool]:
    """Rank a sheet by its number of wanted columns, then by whether it is a table and not a column of notes."""
    named = count_named_columns(header, wanted)
    return named, bool(named or count_named_columns(header, DEFAULT_INPUTS)) or sum(map(bool, header)) > 1


def _choose_sheet(path: Path, wanted: Sequence[str], sheets: Sequence[Any], name: str) -> Any:
    if name:
        if named := [sheet for sheet in sheets if fold(sheet.title) == fold(name)]:
            return named[0]
        raise InputError(f"{path.name} has no sheet {name!r}. {suggestion(name, [sheet.title for sheet in sheets])}")
    sheets = [sheet for sheet in sheets if _find_header(sheet, wanted)[1]] or sheets[:1]
    ranks = [_rank(_find_header(sheet, wanted)[1], wanted) for sheet in sheets]
    best = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1 and max(ranks)[0] == count_named_columns(wanted, wanted):
        raise InputError(
            f"The sheets {listing(sheet.title for sheet in best)} of {path.name} all have these columns. "
            f"Name one, as in {f'{path.name}:{best[0].title}'!r}."
        )
    return best[0]


def _read_sheet(path: Path, wanted: Sequence[str], sheet: Any) -> FileTable:
    header = _find_header(sheet, wanted)
    table = table_from_rows(path, wanted, header, islice(_rows(sheet), header[0], None))
    return replace(table, typed=partial(_date_columns, table))


def _date_columns(table: FileTable) -> Frame:
    """Return the date columns. Numbers are often stored as text in a sheet, so other columns are parsed as in CSV."""
    import pandas as pd

    dates = {}
    for position, title in enumerate(table.header):
        cells = table.texts(position)
        if any(cells) and table.header.count(title) == 1 and all(isinstance(cell, _Date) for cell in cells if cell):
            dates[title] = pd.to_datetime(list(map(str, cells)), format="ISO8601")
    return pd.DataFrame(dates, index=range(len(table)))
