"""`StreamedTable`: a table whose cells stay in a file, and are read by column or in batches of rows."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from claimcard.core.arrays import Indices, release_arrow_memory, slices
from claimcard.data.tables import RESET_INDEX, Frame, IndexTraits, PandasTable, Table

PART_ROWS = 2**17
TYPICAL_COLUMNS = 64


def rows_within(rows: int, columns: int) -> int:
    """Reduce a batch's number of rows if the table is wide, so that its memory stays bounded."""
    return max(rows * TYPICAL_COLUMNS // max(columns, TYPICAL_COLUMNS), 1)


class Stream(Protocol):
    """The typed columns of a file. Every read gives the dtypes and values that loading the whole file would."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def index(self) -> Any:
        """The pandas index of all the rows."""

    def dtype(self, name: str) -> Any: ...

    def column(self, name: str, rows: Indices | None = None, compact: bool = False) -> Any:
        """Read one column whole, and select rows. With `compact`, texts that often repeat become categories."""

    def rows(self, names: Sequence[str], rows: Indices) -> Frame:
        """Read some rows of these columns. Successive calls are fastest in the file's order."""

    def check_fits(self, rows: int) -> None:
        """Raise an error if this many rows are too large to load."""


class StreamedTable(PandasTable):
    """A pandas table that is loaded only if `native` is used. Taking few rows returns an ordinary `PandasTable`.

    Args:
        columns: Each column's name, with its name in the stream or else a `Series` of its cells.
        rows: Each row's position in the stream. By default all of them.
    """

    def __init__(
        self,
        stream: Stream,
        columns: Sequence[tuple[Any, Any]],
        rows: Indices | None = None,
        index: IndexTraits | None = None,
    ) -> None:
        self._stream = stream
        self._columns = list(columns)
        self._rows = rows
        self.index = index or IndexTraits.of(stream.index.copy())  # The copy takes pandas' hash table with it.

    def _with_columns(self, columns: Sequence[tuple[Any, Any]]) -> Self:
        return type(self)(self._stream, columns, self._rows, self.index)

    def _in_stream(self, rows: Indices) -> Indices:
        return rows if self._rows is None else self._rows[rows]

    def __len__(self) -> int:
        return len(self._stream.index if self._rows is None else self._rows)

    @cached_property
    def names(self) -> list[Any]:
        return [name for name, _ in self._columns]

    @property
    def dtypes(self) -> list[Any]:
        return [self._stream.dtype(cells) if isinstance(cells, str) else cells.dtype for _, cells in self._columns]

    @property
    def labels(self) -> Any:
        import pandas as pd

        if self.index.restarts:
            return pd.RangeIndex(len(self))
        return self._stream.index if self._rows is None else self._stream.index.take(self._rows)

    @cached_property
    def native(self) -> Frame:
        self._stream.check_fits(len(self))
        return self._read(np.arange(len(self))).native

    def loaded(self) -> PandasTable:
        return PandasTable(self.native, self.index)

    def _read(self, rows: Indices) -> PandasTable:
        import pandas as pd

        positions = self._in_stream(rows)
        stored = self._stream.rows([cells for _, cells in self._columns if isinstance(cells, str)], positions)
        columns = [
            stored[cells] if isinstance(cells, str) else cells.take(rows).reset_index(drop=True)
            for _, cells in self._columns
        ]
        frame = pd.DataFrame(dict(enumerate(columns)), index=range(len(rows))).set_axis(self.names, axis=1)
        return PandasTable(frame.set_axis(self._stream.index.take(positions)), self.index)

    def take(self, rows: Indices) -> Any:
        if len(rows) <= PART_ROWS:
            return self._read(rows)
        columns = [
            (name, cells if isinstance(cells, str) else _unlabelled(cells.take(rows))) for name, cells in self._columns
        ]
        return type(self)(self._stream, columns, self._in_stream(rows), self.index)

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        names = [self.names[position] for position in positions] if names is None else names
        return self._with_columns([(name, self._columns[at][1]) for name, at in zip(names, positions, strict=True)])

    def column(self, position: int, compact: bool = False) -> Any:
        name, cells = self._columns[position]
        return (self._stream.column(cells, self._rows, compact) if isinstance(cells, str) else cells).rename(name)

    def series(self, name: Hashable) -> Any:
        return self.column(self.position(name)).infer_objects()

    def columns(self) -> Iterator[tuple[Any, Any]]:
        for position, name in enumerate(self.names):
            if len(self._positions[name]) == 1:
                yield name, self.column(position, compact=True).infer_objects()
                release_arrow_memory()

    def with_array(self, position: int, column: Any) -> Self:
        columns = self._columns.copy()
        columns[position] = self.names[position], _unlabelled(column)
        return self._with_columns(columns)

    def with_first_column(self, name: Hashable, values: Any) -> Self:
        import pandas as pd

        return self._with_columns([(name, pd.Series(values, copy=False)), *self._columns])

    def concat(self, other: PandasTable) -> Any:
        return self.loaded().concat(other)

    def renumbered(self) -> Self:
        return type(self)(self._stream, self._columns, self._rows, RESET_INDEX)

    def for_statistics(self) -> Self:
        return self.renumbered().without([name for name in self.names if len(self._positions[name]) > 1])

    def _in_file_order(self, rows: Indices) -> Indices:
        return np.argsort(self._in_stream(rows), kind="stable")

    def batches(self, rows: Indices) -> list[Indices]:
        """Order each batch as the file is, so that one pass reads it."""
        return [positions[self._in_file_order(rows[positions])] for positions in super().batches(rows)]

    def parts(self) -> Iterator[tuple[Indices, Table]]:
        order = self._in_file_order(np.arange(len(self)))
        size = rows_within(PART_ROWS, len(self.names))
        return ((order[part], self._read(order[part])) for part in slices(len(self), size))


def _unlabelled(column: Any) -> Any:
    return column.reset_index(drop=True)
