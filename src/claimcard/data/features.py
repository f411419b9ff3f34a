"""A table's columns as numbers and conditions, for statistics and for reports. None of this reaches a model."""

from typing import Any

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.data.tables import Frame, Table

MOST_CATEGORIES = 50
LONGEST_CELL = 200


def holds_numbers(column: Any) -> bool:
    """Whether a column's type is numeric or Boolean. Categories are not, even if they are numbered."""
    return column.dtype.kind in "biuf"


def described(table: Table, row: int) -> str:
    """One row, as `age=39, sex=Female`."""
    frame = table.take(np.array([row])).frame if table.has_names else table.frame.iloc[[row]]
    cells = []
    for name in frame.columns:
        column = frame[name]
        cell = column.iloc[0]
        text = f"{cell:.6g}" if isinstance(cell, float | np.floating) else str(cell)
        if len(text) > LONGEST_CELL:
            text = f"{text[:LONGEST_CELL]}…"
        cells.append(f"{table.title(name)}={'(missing)' if column.isna().iloc[0] else text}")
    return ", ".join(cells)


def quantity(column: Any) -> Floats | None:
    """A column of numbers, dates or durations as floats, with NaN where it is missing. None for any other."""
    if column.dtype.kind in "mM":
        since_first = column - column.min()
        return since_first.dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind not in "iuf":
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def indicators(column: Any) -> dict[str, Any]:
    """For each of a column's commonest values, the condition in words and the rows that meet it."""
    found = {}
    if column.isna().any():
        found[f"{column.name} is missing"] = column.isna().to_numpy()
    if quantity(column) is None:
        texts = column.map(str).astype(object).where(column.notna())
        counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        for value in counts[counts > 2].index[:MOST_CATEGORIES]:  # A pair alone repeats any value twice.
            found[f"{column.name} is {value!r:.80}"] = (texts == value).to_numpy()
    return found


def features_of(frame: Frame) -> Floats | None:
    """`[rows, features]`, for a search: each quantity with its median in the gaps, and each category one-hot."""
    columns = []
    for name in frame.columns:
        values = quantity(frame[name])
        if values is not None and not np.isnan(values).all():
            columns.append(np.where(np.isnan(values), np.nanmedian(values), values))
        columns += indicators(frame[name]).values()
    return np.array(columns, dtype=float).T if columns else None
