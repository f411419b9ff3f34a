"""`ParquetData`: one or more Parquet files as one table, read whole, by column, or in batches of rows."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices, release_arrow_memory
from claimcard.core.constants import MAX_TABLE_ROWS, check_rows, check_size
from claimcard.core.errors import InputError, first_line
from claimcard.data.streamed import rows_within
from claimcard.data.tables import ArrowTable, Frame, arrow_to_pandas

BATCH_ROWS = 2**16
BUFFER_BYTES = 2**20
CODE_BYTES = 4  # A text that is stored in full takes more.


class ParquetPart:
    """One file. `constants` are the values of the columns that its folders' names add."""

    def __init__(self, path: Path, constants: Mapping[str, str | None] | None = None) -> None:
        import pyarrow as pa

        self.path = path
        self._location = os.fsencode(path.absolute())
        self._version: tuple[int, int] | None = None
        self.metadata: Any = None
        with self._opened() as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow
        self._stored_names = set(self.schema.names)
        # Some programs also store the partition column inside the file.
        self.constants = {key: value for key, value in (constants or {}).items() if key not in self.schema.names}
        for key in self.constants:
            self.schema = self.schema.append(pa.field(key, pa.string()))

    @contextmanager
    def _opened(self, as_categories: Sequence[str] | None = None) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet

        try:
            with pa.OSFile(self._location) as source:
                self._check_unchanged()
                yield pyarrow.parquet.ParquetFile(
                    source,
                    metadata=self.metadata,
                    read_dictionary=as_categories,
                    buffer_size=BUFFER_BYTES,
                    pre_buffer=False,
                )
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"Cannot read {self.path.name} as Parquet ({first_line(error)}). Check the path, or export it again."
            ) from error

    def _check_unchanged(self) -> None:
        status = os.stat(self._location)  # noqa: PTH116
        self._version = self._version or (status.st_size, status.st_mtime_ns)
        if self._version != (status.st_size, status.st_mtime_ns):
            raise InputError(f"{self.path.name} has changed since it was opened. Read it again.")

    @property
    def size(self) -> int:
        return self._version[0] if self._version else 0

    def repeats_texts(self, name: str) -> bool:
        """Whether a column holds texts, and takes so little space that the file must store them as codes."""
        if name not in self.schema.names or name in self.constants or not is_text(self.schema.field(name).type):
            return False
        position = self.schema.names.index(name)
        chunks = (self.metadata.row_group(group).column(position) for group in range(self.metadata.num_row_groups))
        return bool(sum(chunk.total_uncompressed_size for chunk in chunks) < CODE_BYTES * self.metadata.num_rows)

    def read(self, names: Sequence[str] | None, as_categories: bool = False) -> Any:
        with self._opened(names if as_categories else None) as file:
            return self._with_constants(file.read(self._stored(names)), names)

    def batches(self, row_group: int, names: Sequence[str]) -> Iterator[Any]:
        import pyarrow as pa

        with self._opened() as file:
            for batch in file.iter_batches(rows_within(BATCH_ROWS, len(names)), [row_group], self._stored(names)):
                self._check_unchanged()
                yield self._with_constants(pa.Table.from_batches([batch]), names)

    def _stored(self, names: Sequence[str] | None) -> list[str] | None:
        return None if names is None else [name for name in names if name in self._stored_names]

    def _with_constants(self, content: Any, names: Sequence[str] | None) -> Any:
        import pyarrow as pa

        for key, value in self.constants.items():
            if names is None or key in names:
                content = content.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(content)))
        return content


class ParquetData:
    """The rows of several files, with a schema that holds them all."""

    def __init__(self, name: str, parts: Sequence[ParquetPart]) -> None:
        import pyarrow as pa

        self.name = name
        self.parts = parts
        self.starts = [0, *accumulate(part.metadata.num_rows for part in parts)]
        self.size = sum(part.size for part in parts)
        check_rows(len(self), name, MAX_TABLE_ROWS)
        schemas = [part.schema for part in parts]
        with self._type_errors():
            self.schema = pa.unify_schemas(schemas, promote_options="permissive") if len(parts) > 1 else schemas[0]

    def __len__(self) -> int:
        return self.starts[-1]

    @contextmanager
    def _type_errors(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except pa.ArrowException as error:
            raise InputError(
                f"The files of {self.name} have different types for a column ({first_line(error)}). Export them again "
                "with one schema."
            ) from error

    def read(self, names: Sequence[str] | None = None) -> Any:
        """Read all the rows of some columns, or of all."""
        release_arrow_memory()
        return self.joined([part.read(names) for part in self.parts], names)

    def joined(self, contents: list[Any], names: Sequence[str] | None) -> Any:
        """Concatenate pieces of the files, converting them to the shared schema."""
        import pyarrow as pa

        if len(self.parts) == 1 and contents:
            return pa.concat_tables(contents)
        fields = self.schema if names is None else map(self.schema.field, names)
        empty = pa.schema(fields, self.schema.metadata).empty_table()
        with self._type_errors():
            return pa.concat_tables([empty, *contents], promote_options="permissive")


def is_text(kind: Any) -> bool:
    import pyarrow as pa

    return kind in (pa.string(), pa.large_string())


class _Cursor(NamedTuple):
    """The latest batch that was read, the row at which it starts, and the remaining batches of its row group."""

    names: Sequence[str]
    row_group: int
    start: int
    batch: Any
    remaining: Iterator[Any]


class ParquetStream:
    """The `Stream` of Parquet data. `names` are its typed columns, and `index_names` hold its pandas index."""

    def __init__(self, data: ParquetData, names: Sequence[str], index_names: Sequence[str]) -> None:
        self.names = names
        self._data = data
        self._index_names = index_names
        self._dtypes: dict[str, Any] = {}
        self._row_groups = [(part, group) for part in data.parts for group in range(part.metadata.num_row_groups)]
        self._starts = [0, *accumulate(part.metadata.row_group(group).num_rows for part, group in self._row_groups)]
        self._cursor: _Cursor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": None}

    def check_fits(self, rows: int) -> None:
        check_rows(rows, self._data.name)
        check_size(self._data.size * rows // len(self._data), self._data.name)

    @cached_property
    def index(self) -> Any:
        import pyarrow as pa

        content = self._data.read(self._index_names) if self._index_names else pa.table({"": pa.nulls(len(self._data))})
        return arrow_to_pandas(content.replace_schema_metadata(self._data.schema.metadata)).index

    def dtype(self, name: str) -> Any:
        if name not in self._dtypes and is_text(self._data.schema.field(name).type):
            self._dtypes[name] = self._converted(self._data.joined([], [name]))[name].dtype
        if name not in self._dtypes:  # It may depend on the values.
            self.column(name)
        return self._dtypes[name]

    def column(self, name: str, rows: Indices | None = None, compact: bool = False) -> Any:
        import pandas as pd

        column = self._whole_column(name, compact)
        release_arrow_memory()
        if rows is not None:
            column = pd.Series(column.array.take(rows), dtype=column.dtype, copy=False)
            release_arrow_memory()
        return column

    def _whole_column(self, name: str, compact: bool) -> Any:
        import pyarrow as pa

        if compact and all(part.repeats_texts(name) for part in self._data.parts):
            contents = [part.read([name], as_categories=True) for part in self._data.parts]
            return pa.concat_tables(contents, promote_options="permissive").column(0).to_pandas()
        (column,) = self._converted(self._data.read([name])).values()
        self._dtypes[name] = column.dtype
        return column

    def _converted(self, content: Any) -> dict[str, Any]:
        frame = arrow_to_pandas(content.replace_schema_metadata(self._data.schema.metadata)).reset_index(drop=True)
        return {name: frame.iloc[:, position] for position, name in enumerate(content.column_names)}

    def rows(self, names: Sequence[str], rows: Indices) -> Frame:
        import pandas as pd

        names = list(dict.fromkeys(names))
        if not names:
            return pd.DataFrame()
        order = np.argsort(rows, kind="stable")
        wanted, pieces = rows[order], []
        while len(wanted):
            cursor = self._seek(names, wanted[0])
            inside, wanted = np.split(wanted, [wanted.searchsorted(cursor.start + len(cursor.batch))])
            pieces.append(ArrowTable(cursor.batch).take(inside - cursor.start).native)
        columns = self._converted(self._data.joined(pieces, names))
        frame = pd.DataFrame({name: _with_dtype(column, self.dtype(name)) for name, column in columns.items()})
        return frame.take(order.argsort()).reset_index(drop=True)

    def _seek(self, names: Sequence[str], row: int) -> _Cursor:
        """Move to the batch that holds a row. A row group can be read only from its start."""
        row_group = bisect_right(self._starts, row) - 1
        cursor, self._cursor = self._cursor, None
        if cursor is None or (cursor.names, cursor.row_group) != (names, row_group) or row < cursor.start:
            part, group = self._row_groups[row_group]
            cursor = _Cursor(names, row_group, self._starts[row_group], (), part.batches(group, names))
        while row >= (end := cursor.start + len(cursor.batch)):
            cursor = cursor._replace(start=end, batch=next(cursor.remaining))
        self._cursor = cursor
        return cursor


def _with_dtype(column: Any, dtype: Any) -> Any:
    """Give some rows the dtype of their whole column, which may have missing values or categories that they lack."""
    if dtype == "category":  # Unordered categorical dtypes compare equal whatever the order of their categories.
        return column.cat.set_categories(dtype.categories)
    return column if column.dtype == dtype else column.astype(dtype)
