"""Read a table with the reader for its file format."""

from collections.abc import Sequence
from pathlib import Path

from claimcard.core.constants import check_size
from claimcard.core.errors import InputError
from claimcard.core.files import check_readable, decode_text, is_folder
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable
from claimcard.data.readers import delimited, folders, json_records, parquet, workbooks

TEXT_READERS = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": delimited.read,
    ".json": json_records.read_json,
    ".jsonl": json_records.read_json,
    ".ndjson": json_records.read_json,
}


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8") -> FileTable:
    """Read a file or folder. Select a sheet with `book.xlsx:Sheet2`. `wanted` lists column names, inputs first."""
    table = _read(path, wanted, encoding)
    if not len(table):
        raise InputError(f"{path.name} has no examples. It needs a header, followed by one row per example.")
    return table


def is_image_folder(path: Path, inputs: Sequence[str] = ()) -> bool:
    """Whether to read a folder as images. One with Parquet files needs images too, and no other named input column."""
    if not is_folder(path):
        return False
    files = folders.list_files(path)
    if not any(map(parquet.is_data_file, files)):
        return True
    return any(map(folders.is_image, files)) and all(fold(name) == "image" for name in inputs)


def _read(path: Path, wanted: Sequence[str], encoding: str) -> FileTable:
    book, _, sheet = path.name.rpartition(":")
    path, sheet = (path.with_name(book), sheet) if book.lower().endswith(workbooks.SUFFIXES) else (path, "")
    check_readable(path)
    if path.is_dir():
        return folders.read(path, wanted) if is_image_folder(path, wanted[:1]) else parquet.read_folder(path)
    # In a name such as data.parquet.gzip, the suffix describes Parquet's internal compression.
    if path.name.lower().endswith(parquet.SUFFIXES):
        return parquet.read_file(path)
    check_size(path.stat().st_size, path.name)
    if path.suffix.lower() in workbooks.SUFFIXES:
        return workbooks.read(path, wanted, sheet)

    name, content = folders.unpack(path) if path.suffix.lower() in folders.COMPRESSED_SUFFIXES else (path.name, None)
    reader = TEXT_READERS.get(Path(name).suffix.lower())
    if reader is None:
        raise InputError(
            f"Cannot determine the format of {name!r}. Save it as .csv, .tsv, .xlsx, .json, .jsonl or .parquet. A text "
            "file may also be compressed, as in data.csv.gz."
        )
    try:
        content = path.read_bytes() if content is None else content
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    return reader(path, decode_text(content, path.name, encoding), wanted)
