"""The record with which a JSON Lines file keeps what JSON cannot state: exact column types, categories and an index.

It is the value of the key `_types` in the file's first row, so other programs still read one object for each row.
A Parquet file has the same key in its metadata, only to list the columns whose type its source left open.
"""

import json
from collections.abc import Mapping
from typing import Any

from claimcard.core.errors import InputError, first_line
from claimcard.data.tables import Frame, as_cells, pandas_column

KEY = "_types"
FORMAT = 1


def inferred_column(values: list[Any]) -> Any:
    """JSON values as a `Series`, in the type that they have by themselves."""
    import numpy as np
    import pandas as pd

    kinds = set(map(type, values)) - {type(None)}
    if kinds == {int}:
        return pandas_column(as_cells(values), np.dtype(np.int64))
    if kinds <= {int, float}:
        return pd.Series(values, dtype=float)
    return pd.Series(values) if kinds in ({str}, {bool}) else pd.Series(as_cells(values))


def json_values(column: Any) -> list[Any]:
    """A `Series` or an `Index` as values that JSON holds. Dates and durations become text."""
    cells = column.astype(object).where(column.notna(), None)
    return [_json_value(cell) for cell in cells]


def _json_value(cell: Any) -> Any:
    if hasattr(cell, "isoformat"):
        return cell.isoformat()
    return cell.tolist() if hasattr(cell, "tolist") else cell


def type_record(frame: Frame, index: dict[str, Any], untyped: list[str]) -> dict[str, Any] | None:
    """None if JSON's own types say everything.

    `index` gives the level's name for each column of the index. `untyped` are columns of text whose type is open.
    """
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, column in frame.items():
        if isinstance(column.dtype, pd.CategoricalDtype):
            columns[name] = {"categories": json_values(column.cat.categories), "ordered": column.cat.ordered}
        elif column.dtype != inferred_column(json_values(column)).dtype:
            columns[name] = str(column.dtype)
    record = {"columns": columns, "index": index, "untyped": untyped}
    return {"format": FORMAT, **record} if any(record.values()) else None


def with_recorded_types(columns: dict[str, list[Any]], record: Any, file_name: str) -> Frame:
    """A file's JSON values as a `DataFrame`, in the types that its record states, if it has one."""
    import pandas as pd

    frame = pd.DataFrame({name: inferred_column(values) for name, values in columns.items()})
    if record is None:
        return frame
    _check_format(record, file_name)
    try:
        for name, kind in record["columns"].items():
            if name in columns:
                dtype = pd.CategoricalDtype(**kind) if isinstance(kind, dict) else pd.api.types.pandas_dtype(kind)
                frame[name] = pandas_column(as_cells(columns[name]), dtype)
        frame = frame.drop(columns=record["untyped"], errors="ignore")
        if index := record["index"]:
            frame = frame.set_index(list(index)).rename_axis(list(index.values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(file_name, error) from error
    return frame


def untyped_in(metadata: Mapping[bytes, bytes] | None, file_name: str) -> list[str]:
    """The columns of a Parquet file whose types are only the usual reading of a CSV file's cells."""
    if KEY.encode() not in (metadata := metadata or {}):
        return []
    try:
        record = json.loads(metadata[KEY.encode()])
        untyped = list(record["untyped"])
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(file_name, error) from error
    _check_format(record, file_name)
    return untyped


def _check_format(record: Any, file_name: str) -> None:
    if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise InputError(f"{file_name} has pairs format {record['format']}, and this release reads {FORMAT}. Upgrade.")


def _damaged(file_name: str, error: Exception) -> InputError:
    return InputError(
        f"The {KEY!r} in {file_name} does not describe its columns ({first_line(error)}). Make the pairs again."
    )
