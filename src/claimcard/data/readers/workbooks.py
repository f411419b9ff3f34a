"""Excel workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.data.columns import fold
from claimcard.data.limits import LARGEST_TABLE
from claimcard.data.table import HEADER_WITHIN, Table, cell_text, columns_named, under_header

SUFFIXES = (".xlsx", ".xlsm")


def read(path: Path, wanted: Sequence[str], sheet: str) -> Table:
    """The named sheet, or else the one that has the wanted columns. A formula gives its last saved value."""
    import openpyxl

    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > LARGEST_TABLE:
                raise InputError(f"{path.name} unpacks to over {LARGEST_TABLE / 2**30:g} GB. Use a sample of it.")
        with (
            warnings.catch_warnings(action="ignore"),  # They concern styles and extensions.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return _table(path, wanted, _choose(path, wanted, book.worksheets, sheet))
    except InputError:
        raise
    except Exception as error:  # A damaged workbook raises errors of zip files, of XML and of openpyxl's own.
        raise InputError(
            f"Cannot read {path.name} as a workbook ({first_line(error)}). Save it again, without a password."
        ) from error


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs state too small a range, which would cut the table short.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        # A cell such as #N/A holds no value.
        texts = ("" if cell.data_type == "e" else cell_text(cell.value) for cell in cells)
        yield number, [unescape(text).replace("\r\n", "\n") for text in texts]


def _header(sheet: Any, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """The number and the cells of the first row that names the most wanted columns."""
    filled = [(number, cells) for number, cells in islice(_rows(sheet), HEADER_WITHIN) if any(cells)]
    return max(filled, key=lambda row: columns_named(row[1], wanted), default=(1, []))


def _choose(path: Path, wanted: Sequence[str], sheets: Sequence[Any], name: str) -> Any:
    if name:
        if named := [sheet for sheet in sheets if fold(sheet.title) == fold(name)]:
            return named[0]
        raise InputError(f"{path.name} has no sheet {name!r}. {suggestion(name, [sheet.title for sheet in sheets])}")
    counts = [columns_named(_header(sheet, wanted)[1], wanted) for sheet in sheets]
    best = [sheet for sheet, count in zip(sheets, counts, strict=True) if count == max(counts)]
    if len(best) > 1 and max(counts) == columns_named(wanted, wanted):
        raise InputError(
            f"The sheets {listing(sheet.title for sheet in best)} of {path.name} all have these columns. "
            f"Name one, as in {f'{path.name}:{best[0].title}'!r}."
        )
    return best[0]


def _table(path: Path, wanted: Sequence[str], sheet: Any) -> Table:
    header = _header(sheet, wanted)
    return under_header(path, wanted, header, islice(_rows(sheet), header[0], None))
