"""A Parquet file, or a folder of them."""

from pathlib import Path
from urllib.parse import unquote

from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.files import check_readable
from claimcard.data.limits import check_rows, check_size
from claimcard.data.readers import folders
from claimcard.data.readers.records import Record, table_of
from claimcard.data.table import Table

SUFFIXES = (".parquet", ".pq", ".parquet.gzip", ".parquet.gz", ".parquet.snappy", ".parquet.zst")
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def read_file(path: Path) -> Table:
    records = {f"row {number}": record for number, record in enumerate(_records(path), start=1)}
    return table_of(path, records)


def is_part(parts: tuple[str, ...]) -> bool:
    """Whether a file in a folder holds rows. Spark and its kin keep their own files under names such as _temporary."""
    return parts[-1].lower().endswith(SUFFIXES) and not _is_bookkeeping(parts)


def _is_bookkeeping(parts: tuple[str, ...]) -> bool:
    return any(part.startswith("_") and "=" not in part for part in parts)


def read_folder(root: Path) -> Table:
    """The rows of all the files. A folder called `taste=good` gives its rows that column and value."""
    if (root / "_delta_log").exists():
        raise InputError(f"{root.name} is a Delta table, whose files also hold deleted rows. Export it as Parquet.")
    files = folders.files_in(root)
    names = ["/".join(parts) for parts in files if is_part(parts)]
    for name in names:
        check_readable(root / name)
    check_size(sum((root / name).stat().st_size for name in names), root.name)

    records: dict[str, Record] = {}
    for name in names:
        partition = _partition(name)
        for number, record in enumerate(_records(root / name, rows_before=len(records)), start=1):
            # Some programs also keep the partition's column inside the file.
            stored = {key for key, _ in record}
            records[f"row {number} of {name}"] = record + tuple(cell for cell in partition if cell[0] not in stored)
    table = table_of(root, records)

    if len(names) > 1:
        table.notes.append(f"Joined the rows of {len(names)} Parquet files: {listing(names, 3)}.")
    if others := ["/".join(parts) for parts in files if not is_part(parts) and not _is_bookkeeping(parts)]:
        table.notes.append(f"Skipped {len(others)} file(s) that are not Parquet: {listing(others, 3)}.")
    return table


def _partition(name: str) -> Record:
    """The values stay text, so that the ids 01 and 1 stay apart."""
    cells = []
    for folder in name.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if equals:
            cells.append((unquote(key), None if value == NO_VALUE else unquote(value)))
    return tuple(cells)


def _records(path: Path, rows_before: int = 0) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(path.read_bytes()))
        check_rows(rows_before + file.metadata.num_rows, path.name)
        content = file.read()
        columns = [column.to_pylist() for column in content.columns]
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path.name} as Parquet ({first_line(error)}). Check the path, or export it again."
        ) from error
    names = content.column_names
    return [tuple(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
