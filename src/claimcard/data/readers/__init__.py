"""Reading a table, with one file here for each kind of source."""

from collections.abc import Sequence
from pathlib import Path

from claimcard.core.errors import InputError
from claimcard.core.files import read_text
from claimcard.data.limits import LARGEST_TABLE
from claimcard.data.readers import delimited, folders, records, workbooks
from claimcard.data.table import Table


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8") -> Table:
    """Read a file or a folder of images. A sheet is named as `book.xlsx:Sheet2`."""
    table = _read(path, wanted, encoding)
    if not table.rows:
        raise InputError(f"{path.name} has no examples. It needs a header, and then a row for each example.")
    return table


def _read(path: Path, wanted: Sequence[str], encoding: str) -> Table:
    book, _, sheet = path.name.rpartition(":")
    path, sheet = (path.with_name(book), sheet) if book.lower().endswith(workbooks.SUFFIXES) else (path, "")
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"Cannot read {str(path)!r}: it does not exist. Check the path.")
    if path.is_dir():
        return folders.read(path, wanted)
    if path.stat().st_size > LARGEST_TABLE:
        raise InputError(f"{path.name} is larger than the limit of {LARGEST_TABLE / 2**30:g} GB. Use a sample of it.")
    if suffix in workbooks.SUFFIXES:
        return workbooks.read(path, wanted, sheet)
    if suffix == ".parquet":
        return records.read_parquet(path, wanted)
    if suffix in (".jsonl", ".ndjson"):
        return records.read_json_lines(path, read_text(path, encoding), wanted)
    if suffix in (".csv", ".tsv", ".txt"):
        return delimited.read(path, read_text(path, encoding), wanted)
    raise InputError(f"Cannot tell the format of {path.name!r}. Save it as .csv, .tsv, .xlsx, .jsonl or .parquet.")
