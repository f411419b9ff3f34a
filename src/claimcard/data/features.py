"""Numeric and indicator features of a table's columns, for statistics and reports. Models never receive them."""

from typing import Any

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.data.tables import Frame, Table

MAX_CATEGORIES = 50
MAX_CELL_LENGTH = 200


def holds_numbers(column: Any) -> bool:
    """Whether a column's dtype is numeric or Boolean. A categorical dtype is not, even with numeric categories."""
    return column.dtype.kind in "biuf"


def describe_row(table: Table, row: int) -> str:
    """Format one row as `age=39, sex=Female`."""
    frame = table.take(np.array([row])).frame if table.has_names else table.frame.iloc[[row]]
    cells = []
    for name in frame.columns:
        column = frame[name]
        cell = column.iloc[0]
        text = f"{cell:.6g}" if isinstance(cell, float | np.floating) else str(cell)
        if len(text) > MAX_CELL_LENGTH:
            text = f"{text[:MAX_CELL_LENGTH]}…"
        cells.append(f"{table.title(name)}={'(missing)' if column.isna().iloc[0] else text}")
    return ", ".join(cells)


def numeric_values(column: Any) -> Floats | None:
    """Convert a numeric, date or duration column to floats, with NaN for missing values. Otherwise return None."""
    if column.dtype.kind in "mM":
        since_first = column - column.min()
        return since_first.dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind not in "iuf":
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def indicators(column: Any) -> dict[str, Any]:
    """Map conditions such as `sex is 'F'` to row masks, for missing values and a column's most common categories."""
    masks = {}
    if column.isna().any():
        masks[f"{column.name} is missing"] = column.isna().to_numpy()
    if numeric_values(column) is None:
        texts = column.map(str).astype(object).where(column.notna())
        counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        for value in counts[counts > 2].index[:MAX_CATEGORIES]:  # A single pair already repeats a value twice.
            masks[f"{column.name} is {value!r:.80}"] = (texts == value).to_numpy()
    return masks


def feature_matrix(frame: Frame) -> Floats | None:
    """Return a `[rows, features]` matrix of median-imputed numeric columns and one-hot encoded categories."""
    columns = []
    for name in frame.columns:
        values = numeric_values(frame[name])
        if values is not None and not np.isnan(values).all():
            columns.append(np.where(np.isnan(values), np.nanmedian(values), values))
        columns += indicators(frame[name]).values()
    return np.array(columns, dtype=float).T if columns else None
