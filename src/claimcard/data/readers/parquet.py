"""Read a Parquet file, or a folder of Parquet files."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from claimcard.core.constants import check_rows, check_size
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.files import check_readable
from claimcard.data.file_table import FileTable, cell_text, untyped_columns
from claimcard.data.readers import folders
from claimcard.data.tables import arrow_to_pandas

SUFFIXES = (".parquet", ".pq", ".parquet.gzip", ".parquet.gz", ".parquet.snappy", ".parquet.zst")
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_file(path: Path) -> FileTable:
    return _build_table(path, _read_arrow(path), lambda row: f"row {row + 1}")


def is_data_file(parts: tuple[str, ...]) -> bool:
    """Whether a file is Parquet data. Spark and similar tools keep internal files under names such as _temporary."""
    return parts[-1].lower().endswith(SUFFIXES) and not _is_internal(parts)


def _is_internal(parts: tuple[str, ...]) -> bool:
    return any(part.startswith("_") and "=" not in part for part in parts)


def read_folder(root: Path) -> FileTable:
    """Concatenate a folder's Parquet files. A subfolder `taste=good` adds that column and value to its rows."""
    import pyarrow as pa

    if (root / "_delta_log").exists():
        raise InputError(f"{root.name} is a Delta table, whose files also hold deleted rows. Export it as Parquet.")
    files = folders.list_files(root)
    names = ["/".join(parts) for parts in files if is_data_file(parts)]
    for name in names:
        check_readable(root / name)
    check_size(sum((root / name).stat().st_size for name in names), root.name)

    contents: list[Any] = []
    partition_columns = set()
    for name in names:
        content = _read_arrow(root / name, rows_before=sum(map(len, contents)))
        # Some programs also store the partition column inside the file.
        for key, value in _partition_values(name).items():
            if key not in content.column_names:
                content = content.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(content)))
                partition_columns.add(key)
        contents.append(content)
    try:
        joined = pa.concat_tables(contents, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"The files of {root.name} have different types for a column ({first_line(error)}). Export them again with "
            "one schema."
        ) from error
    starts = [0, *accumulate(map(len, contents))]

    def place(row: int) -> str:
        file = bisect_right(starts, row) - 1
        return f"row {row - starts[file] + 1} of {names[file]}"

    table = _build_table(root, joined, place, untyped=sorted(partition_columns))
    if len(names) > 1:
        table.notes.append(f"Joined the rows of {len(names)} Parquet files: {listing(names, 3)}.")
    if skipped := ["/".join(parts) for parts in files if not is_data_file(parts) and not _is_internal(parts)]:
        table.notes.append(f"Skipped {len(skipped)} file(s) that are not Parquet: {listing(skipped, 3)}.")
    return table


def _partition_values(name: str) -> dict[str, str | None]:
    """Parse the Hive partition values in a path. They remain text, so that the ids 01 and 1 remain distinct."""
    cells = {}
    for folder in name.split("/")[:-1]:
        key, equals, value = folder.partition("=")
        if equals:
            cells[unquote(key)] = None if value == NULL_PARTITION else unquote(value)
    return cells


def _build_table(path: Path, content: Any, place: Callable[[int], str], untyped: Sequence[str] = ()) -> FileTable:
    """Wrap an Arrow table. `untyped` lists the partition columns taken from folder names, which have no type."""
    recorded = untyped_columns(content.schema.metadata, path.name)
    untyped_names = [name for name in content.column_names if name in untyped or name in recorded]
    index = (content.schema.pandas_metadata or {}).get("index_columns", [])
    return FileTable(
        path,
        content.column_names,
        len(content),
        cache(lambda position: list(map(cell_text, content.column(position).to_pylist()))),
        place,
        typed=cache(lambda: arrow_to_pandas(content.drop_columns(untyped_names))),
        index_column_names=[title for title in index if isinstance(title, str)],
    )


def _read_arrow(path: Path, rows_before: int = 0) -> Any:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(path.read_bytes()))
        check_rows(rows_before + file.metadata.num_rows, path.name)
        return file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path.name} as Parquet ({first_line(error)}). Check the path, or export it again."
        ) from error
