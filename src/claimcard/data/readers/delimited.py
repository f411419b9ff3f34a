"""Read CSV and TSV files. This uses the csv module, because errors must report the line on which a row starts."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from claimcard.core.constants import MAX_TEXT_CHARS
from claimcard.core.errors import InputError
from claimcard.data.file_table import (
    MAX_HEADER_LINE,
    FileTable,
    count_named_columns,
    find_header_row,
    most_common_width,
    table_from_rows,
)

SEPARATORS = ",;\t|"
_FENCE = "```"
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's optional first line.


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


def read(path: Path, text: str, wanted: Sequence[str]) -> FileTable:
    """Read a delimited file, choosing the separator that finds the most wanted columns, then the widest table."""
    if text.startswith(_FENCE):  # A Markdown code block. Its opening line is skipped like a caption.
        text = text.rstrip().removesuffix(_FENCE)
    previous_limit = csv.field_size_limit(MAX_TEXT_CHARS)
    try:
        top = list(islice(_lines(text), 2 * MAX_HEADER_LINE))
        declared = _SEPARATOR_DECLARATION.fullmatch(top[0]) if top else None
        candidates = []
        for separator in declared[1] if declared else SEPARATORS:
            if rows := list(_first_rows(top, separator, start=1 if declared else 0)):
                records = [row.cells for row in rows]
                header = rows[find_header_row(records, wanted)]
                width = min(most_common_width(records), len(header.cells))
                candidates.append(
                    ((count_named_columns(header.cells, wanted), width, -header.first_line), separator, header)
                )
        _, separator, header = max(candidates, key=lambda option: option[0], default=((), ",", _Row(1, 1, [])))
        body = _records(islice(_lines(text), header.last_line, None), separator, header.last_line)
        return table_from_rows(path, wanted, (header.first_line, header.cells), body, separator)
    finally:
        csv.field_size_limit(previous_limit)


def _lines(text: str) -> Iterator[str]:
    """Iterate over lines with their original endings, so that line breaks in quoted cells are preserved."""
    return io.StringIO(text, newline="")


def _first_rows(lines: list[str], separator: str, start: int) -> Iterator[_Row]:
    """Yield the non-blank rows near the top of the file, which are the candidates for the header."""
    while start < min(len(lines), MAX_HEADER_LINE):
        try:
            # A quoted column name may contain line breaks.
            reader = csv.reader(lines[start:], delimiter=separator, strict=True)
            cells = next(reader)
        except csv.Error:
            # An unclosed quotation mark must not consume the following lines.
            reader = csv.reader([lines[start][:MAX_TEXT_CHARS]], delimiter=separator)
            cells = next(reader)
        if any(cell.strip() for cell in cells):
            yield _Row(start + 1, start + reader.line_num, cells)
        start += reader.line_num


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each record with the number of its first line."""
    reader = csv.reader(lines, delimiter=separator, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"A cell that starts on line {line} has over {MAX_TEXT_CHARS:,} characters, which is the limit. "
                "Shorten it, or close its quotation mark."
            ) from error
        raise InputError(
            f"Cannot read the row that starts on line {line}: {error}. Check its quotation marks: "
            'a cell that starts with " must end with one, and any inside it must be doubled.'
        ) from error
