"""Read a Parquet file, or a folder of Parquet files."""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from claimcard.core.arrays import narrowed, slices
from claimcard.core.constants import MAX_INPUT_ROWS, check_rows, check_size
from claimcard.core.errors import InputError, listing
from claimcard.core.files import check_readable
from claimcard.data import streamed
from claimcard.data.coded import Coded
from claimcard.data.file_table import FileTable, cell_text, untyped_columns
from claimcard.data.readers import folders
from claimcard.data.readers.parquet_data import ParquetData, ParquetPart, ParquetStream, is_text
from claimcard.data.tables import arrow_to_pandas

SUFFIXES = (".parquet", ".pq", ".parquet.gzip", ".parquet.gz", ".parquet.snappy", ".parquet.zst")
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
MAX_LOADED_CELLS = 10_000_000  # A larger table is read in batches.


def read_file(path: Path) -> FileTable:
    return _build_table(path, ParquetData(path.name, [ParquetPart(path)]), lambda row: f"row {row + 1}")


def is_data_file(parts: tuple[str, ...]) -> bool:
    """Whether a file is Parquet data. Spark and similar tools keep internal files under names such as _temporary."""
    return parts[-1].lower().endswith(SUFFIXES) and not _is_internal(parts)


def _is_internal(parts: tuple[str, ...]) -> bool:
    return any(part.startswith("_") and "=" not in part for part in parts)


def read_folder(root: Path) -> FileTable:
    """Concatenate a folder's Parquet files. A subfolder `taste=good` adds that column and value to its rows."""
    if (root / "_delta_log").exists():
        raise InputError(f"{root.name} is a Delta table, whose files also hold deleted rows. Export it as Parquet.")
    files = folders.list_files(root)
    names = ["/".join(parts) for parts in files if is_data_file(parts)]
    for name in names:
        check_readable(root / name)
    data = ParquetData(root.name, [ParquetPart(root / name, _partition_values(name)) for name in names])

    def place(row: int) -> str:
        file = bisect_right(data.starts, row) - 1
        return f"row {row - data.starts[file] + 1} of {names[file]}"

    table = _build_table(root, data, place)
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


def _build_table(path: Path, data: ParquetData, place: Callable[[int], str]) -> FileTable:
    """Load the data, or else stream it. Partition columns that come from folder names have no type."""
    header = data.schema.names
    untyped = {*untyped_columns(data.schema.metadata, path.name)}.union(*(part.constants for part in data.parts))
    index = [title for title in (data.schema.pandas_metadata or {}).get("index_columns", []) if isinstance(title, str)]
    if _should_stream(data):
        omitted = {*untyped, *index}
        stream = ParquetStream(data, [name for name in header if name not in omitted], index)

        def texts(position: int) -> Coded:
            return _texts(data.read([header[position]]).column(0))

        return FileTable(path, header, len(data), texts, place, index_column_names=index, stream=stream)
    check_rows(len(data), path.name)
    check_size(data.size, path.name)
    content = data.read()
    return FileTable(
        path,
        header,
        len(content),
        cache(lambda position: _texts(content.column(position))),
        place,
        typed=cache(lambda: arrow_to_pandas(content.drop_columns([name for name in header if name in untyped]))),
        index_column_names=index,
    )


def _should_stream(data: ParquetData) -> bool:
    """Whether the data are large, with columns that have distinct names and convert to pandas alike in every batch."""
    is_large = len(data) * len(data.schema) > MAX_LOADED_CELLS or len(data) > MAX_INPUT_ROWS
    is_long = len(data) > streamed.PART_ROWS  # Fewer rows would be loaded at once in any case.
    is_flat = not any(field.type.num_fields or hasattr(field.type, "storage_type") for field in data.schema)
    return is_large and is_long and is_flat and len(set(data.schema.names)) == len(data.schema)


def _texts(column: Any) -> Coded:
    """Format a column's cells as they would appear in a CSV file."""
    import pyarrow as pa

    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    try:
        # Each slice has its own dictionary, since one hash table of millions of ids would take many times their memory.
        parts = [column[part].cast(kind).combine_chunks().dictionary_encode("encode") for part in slices(len(column))]
    except pa.ArrowNotImplementedError:  # For example, for lists.
        return Coded.of(list(map(cell_text, column.to_pylist())))
    starts = np.cumsum([0, *(len(part.dictionary) for part in parts)], dtype=np.int32)
    codes = np.concatenate([np.asarray(part.indices) + start for part, start in zip(parts, starts, strict=False)])
    entries = pa.concat_arrays([part.dictionary for part in parts])
    if pa.types.is_integer(kind) or is_text(kind):
        return Coded(entries.cast(pa.large_string()).fill_null(""), narrowed(codes))
    return Coded(entries, narrowed(codes)).mapped(cell_text)
