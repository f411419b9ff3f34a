"""The concept value that each row had before a column swap, and the `.original.json` file that stores it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, StringConstraints, model_validator

from claimcard.core.arrays import narrowed
from claimcard.core.files import content_of
from claimcard.core.record import Record, Value, read_record
from claimcard.data.coded import Coded, as_cells
from claimcard.data.columns import Column, fold

FORMAT = 2
SUFFIX = ".original.json"
_ROW_NUMBER = r"^(0|[1-9][0-9]{0,7})$"


class OriginalValues(Mapping[str, Value]):
    """Maps a row number, which is its pair's id, to the row's original value. Rows without a value are omitted.

    A row's value is `values[codes[row]]`, and its code is -1 if it has none.
    """

    def __init__(self, values: Sequence[Value] = (), codes: Any = ()) -> None:
        self._values = as_cells([*values, None])
        self._codes = narrowed(np.append(np.asarray(codes, dtype=np.intp), -1))

    def __getitem__(self, pair: str) -> Value:
        (value,) = self.of_pairs(Column.of("pair", [pair], 1))
        if value is None:
            raise KeyError(pair)
        return value

    def __iter__(self) -> Iterator[str]:
        return map(str, np.flatnonzero(self._codes >= 0))

    def __len__(self) -> int:
        return int((self._codes >= 0).sum())

    def of_pairs(self, pair: Column) -> Coded:
        """Return the original value for each of a column's ids, or None where it is unknown."""
        import pyarrow as pa
        import pyarrow.compute as pc

        ids = pa.array(pair.entries).cast(pa.large_string())
        rows = np.asarray(pc.if_else(pc.match_substring_regex(ids, _ROW_NUMBER), ids, "-1").cast(pa.int32()))
        return Coded(self._values, self._codes[np.minimum(rows, len(self._codes) - 1)]).without_unused()

    def stored(self) -> dict[str, Any]:
        return {"values": self._values[:-1].tolist(), "codes": self._codes[:-1].tolist()}


class _Format1(Record):
    format: int
    table: str
    columns: list[str]
    values: dict[Annotated[str, StringConstraints(pattern=_ROW_NUMBER)], Value]

    def read(self) -> OriginalValues:
        rows = np.array(list(self.values), dtype=np.intp)
        cells = Coded.of(list(self.values.values()))
        codes = np.full(rows.max(initial=-1) + 1, -1)
        codes[rows] = cells.codes
        return OriginalValues(cells.entries.tolist(), codes)


class _Format2(Record):
    format: int
    table: str
    columns: list[str]
    values: list[Value]
    codes: list[Annotated[int, Field(ge=-1)]]

    @model_validator(mode="after")
    def _check_codes(self) -> Self:
        if max(self.codes, default=-1) >= len(self.values):
            raise ValueError("a code has no value")
        return self

    def read(self) -> OriginalValues:
        return OriginalValues(self.values, self.codes)


class SwappedColumns(NamedTuple):
    """The names of the swapped columns, and their original values."""

    columns: Sequence[str]
    original: OriginalValues

    def file(self, table_name: str, table: bytes) -> dict[str, bytes]:
        content = {"format": FORMAT, "table": hashlib.sha256(table).hexdigest(), "columns": self.columns}
        return {table_name + SUFFIX: json.dumps(content | self.original.stored()).encode()}


def read_original_values(table: Path, concept_columns: Sequence[str]) -> OriginalValues:
    """Read a table's original values. There are none unless the file beside it matches this table and columns."""
    file = table.parent / (table.name + SUFFIX)
    if not content_of(file, 1):
        return OriginalValues()

    def layout(content: dict[str, Any]) -> Any:
        return _Format1 if content["format"] == 1 else _Format2

    stored: Any = read_record(file, "list of original values", FORMAT, layout, "Delete it, or make the pairs again.")
    if not table.is_file() or list(map(fold, stored.columns)) != list(map(fold, concept_columns)):
        return OriginalValues()
    with table.open("rb") as content:
        return stored.read() if hashlib.file_digest(content, "sha256").hexdigest() == stored.table else OriginalValues()
