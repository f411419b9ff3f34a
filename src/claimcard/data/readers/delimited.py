"""CSV and TSV files."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from claimcard.core.errors import InputError
from claimcard.data.limits import LONGEST_TEXT
from claimcard.data.table import HEADER_WITHIN, Table, columns_named, under_header

SEPARATORS = ",;\t|"


class _Header(NamedTuple):
    separator: str
    first_line: int
    last_line: int
    cells: list[str]


def read(path: Path, text: str, wanted: Sequence[str]) -> Table:
    """The header and the separator are those under which the most wanted columns appear."""
    before = csv.field_size_limit(LONGEST_TEXT)
    try:
        top = list(islice(io.StringIO(text), 2 * HEADER_WITHIN))
        header = max(
            _possible_headers(top),
            key=lambda option: (columns_named(option.cells, wanted), -option.first_line, len(option.cells)),
            default=_Header(",", 1, 1, []),
        )
        body = _records(islice(io.StringIO(text), header.last_line, None), header.separator, header.last_line)
        return under_header(path, wanted, (header.first_line, header.cells), body, header.separator)
    finally:
        csv.field_size_limit(before)


def _possible_headers(lines: list[str]) -> Iterator[_Header]:
    """The row that starts on each of the first lines, under each separator."""
    for start in range(min(len(lines), HEADER_WITHIN)):
        for separator in SEPARATORS:
            try:
                # A quoted title may hold line breaks.
                reader = csv.reader(lines[start:], delimiter=separator, strict=True)
                cells = next(reader)
            except csv.Error:
                # A quotation mark that is left open must not swallow the lines below.
                reader = csv.reader([lines[start][:LONGEST_TEXT]], delimiter=separator)
                cells = next(reader)
            if any(cell.strip() for cell in cells):
                yield _Header(separator, start + 1, start + reader.line_num, cells)


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    reader = csv.reader(lines, delimiter=separator, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"A cell that starts on line {line} has over {LONGEST_TEXT:,} characters, which is the limit. "
                "Shorten it, or close its quotation mark."
            ) from error
        raise InputError(
            f"Cannot read the row that starts on line {line}: {error}. Check its quotation marks: "
            'a cell that starts with " must end with one, and any inside it must be doubled.'
        ) from error
