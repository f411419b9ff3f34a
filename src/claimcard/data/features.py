"""Numeric and indicator features of a table's columns, for statistics and reports. Models never receive them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Floats, Indices, Narrow, narrowed, release_arrow_memory
from claimcard.data.coded import Coded
from claimcard.data.tables import PandasTable, Table, is_nested

MAX_CATEGORIES = 50
MAX_CELL_LENGTH = 200
SAMPLED_STRINGS = 10_000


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


def as_texts(column: Any, to_text: Callable[[Any], Any]) -> tuple[Narrow, Any]:
    """Convert a `Series` with `to_text`, once for each distinct cell. Return each row's code and the sorted texts.

    The code is -1 where the text is missing.
    """
    import pandas as pd

    if isinstance(column.dtype, pd.StringDtype):
        return _sorted_strings(column)
    if column.dtype == object or is_nested(column):  # Equal objects, such as 1 and True, may have different texts.
        cells = Coded.of(column.astype(object))
        code, entries = cells.codes, pd.Series(cells.entries, dtype=object)
    else:
        code, entries = column.factorize(use_na_sentinel=False)
    text_code, texts = to_text(pd.Series(entries)).factorize(sort=True)
    return narrowed(text_code)[code], texts


def _sorted_strings(column: Any) -> tuple[Narrow, Any]:
    """Factorise strings. Those that seldom repeat are ranked, since a hash table would take many times their memory."""
    sample = column.iloc[:: 1 + len(column) // SAMPLED_STRINGS]
    if sample.nunique() <= len(sample) / 2:
        code, texts = column.factorize(sort=True)
        return narrowed(code), texts
    import pyarrow as pa
    import pyarrow.compute as pc

    strings = pa.array(column, from_pandas=True)
    code = narrowed(np.asarray(pc.rank(strings, tiebreaker="dense"))) - 1  # Missing values have the last rank.
    release_arrow_memory()
    holder = np.empty(int(code.max()) + 1, dtype=np.int32)
    holder[code] = np.arange(len(code), dtype=np.int32)
    code[column.isna().to_numpy()] = -1
    return code, Coded(column.array, holder[: len(holder) - column.hasnans])


class Indicators(NamedTuple):
    """Conditions such as `sex is 'F'`. A row meets at most one: that whose number in `conditions` is its `code`."""

    conditions: dict[str, int]
    code: Narrow

    def counts(self, among: Any = slice(None)) -> Indices:
        """Count the rows that meet each condition, by number."""
        return np.bincount(self.code[among], minlength=MAX_CATEGORIES + 2)


def indicators(column: Any) -> Indicators:
    """Return the conditions for missing values and for a column's most common categories."""
    is_missing = column.isna().to_numpy()
    conditions = {f"{column.name} is missing": 1} if is_missing.any() else {}
    code = is_missing.astype(np.int8)
    if column.dtype.kind not in "iufmM":
        text, texts = as_texts(column, lambda cells: cells.map(str).astype(object).where(cells.notna()))
        counts = np.bincount(text[~is_missing], minlength=len(texts))
        number = np.zeros(len(texts) + 1, dtype=np.int8)
        common = np.flatnonzero(counts > 2)  # A single pair already repeats a value twice.
        for rank, index in enumerate(common[np.argsort(-counts[common], kind="stable")[:MAX_CATEGORIES]], start=2):
            conditions[f"{column.name} is {texts[index]!r:.80}"] = number[index] = rank
        code += number[text]
    return Indicators(conditions, code)


class PairFeatures:
    """A `[pairs, features]` matrix of a table's median-imputed numeric columns and one-hot encoded categories.

    A pair's features are the mean of its two members'. Categories are expanded only for the pairs that are selected.
    """

    def __init__(self, table: PandasTable, first: Indices, second: Indices) -> None:
        self._count = len(first)
        # Texts are read before the numbers accumulate, since they take much temporary memory.
        by_name: dict[Any, list[Any]] = {name: [] for name in table.names}
        is_text = {name: dtype.kind == "O" for name, dtype in zip(table.names, table.dtypes, strict=True)}
        for name, column in table.only(sorted(table.names, key=lambda name: not is_text[name])).columns():
            values = numeric_values(column)
            if values is not None and not (is_missing := np.isnan(values)).all():
                if is_missing.any():
                    values = np.where(is_missing, np.nanmedian(values), values)
                by_name[name].append((values[first] + values[second]) / 2)
            conditions, code = indicators(column)
            if conditions:
                by_name[name].append((np.array(list(conditions.values()), dtype=np.int8), code[first], code[second]))
        self._columns = [column for columns in by_name.values() for column in columns]

    @property
    def is_empty(self) -> bool:
        return not self._columns

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, pairs: Indices | slice) -> Floats:
        def features(column: Floats | tuple[Narrow, Narrow, Narrow]) -> Floats:
            if not isinstance(column, tuple):
                return column[None, pairs]
            numbers, first, second = column
            return ((numbers[:, None] == first[pairs]).view(np.int8) + (numbers[:, None] == second[pairs])) / 2

        return np.concatenate(list(map(features, self._columns))).T
