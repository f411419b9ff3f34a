"""CSV and TSV files."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from claimcard.core.errors import InputError
from claimcard.data.limits import LONGEST_TEXT
from claimcard.data.table import HEADER_WITHIN, Table, columns_named, under_header

SEPARATORS = ",;\t|"


def read(path: Path, text: str, wanted: Sequence[str]) -> Table:
    """The header and the separator are those under which the most wanted columns appear."""
    before = csv.field_size_limit(LONGEST_TEXT)
    try:
        options = [
            (separator, number, cells)
            for number, line in enumerate(islice(io.StringIO(text), HEADER_WITHIN), start=1)
            for separator in SEPARATORS
            for cells in csv.reader([line[:LONGEST_TEXT]], delimiter=separator)
            if any(cell.strip() for cell in cells)
        ]
        separator, start, header = max(
            options,
            key=lambda option: (columns_named(option[2], wanted), -option[1], len(option[2])),
            default=(",", 1, []),
        )
        body = _records(islice(io.StringIO(text), start, None), separator, start)
        return under_header(path, wanted, (start, header), body, separator)
    finally:
        csv.field_size_limit(before)


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    reader, line = csv.reader(lines, delimiter=separator, strict=True), skipped + 1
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
