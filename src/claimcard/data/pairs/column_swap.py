"""Build counterfactual pairs from a table's rows, preserving its columns and their types.

A `ColumnSwap` sets a column to each of its values in turn. A user's function is applied row by row.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Indices, narrowed
from claimcard.core.constants import MAX_DISTINCT_VALUES, MAX_TABLE_ROWS, check_rows
from claimcard.core.errors import InputError, listing
from claimcard.data import features
from claimcard.data.coded import Cells, Coded, as_cells
from claimcard.data.columns import fold
from claimcard.data.original_values import OriginalValues
from claimcard.data.roles import join_values
from claimcard.data.tables import Table

GRID_SIZE = 9
MAX_COMPARISONS = 10_000_000
MIN_EXPECTED_COUNT = 10
RARE_FRACTION = 0.01  # As a fraction of a combination's expected count, if its two columns were independent.


class ColumnSwap:
    """Set a column of a table to each value in turn, for `make_pairs`.

    Args:
        column: The column's name, or its position in an array or a sparse matrix.
        values: The values to set. The default is every value in the column, or for a numeric column with many values,
            nine that span its range.
        along: Dependent columns that must change with it, each with one entry for each of `values`. A cell that holds
            one of these entries is set to the entry for the new value. Other cells are unchanged.

    Raises:
        InputError: If there are fewer than two values, a value repeats, or `along` lacks an entry for a value.

    Examples:
        >>> import pandas as pd
        >>> people = pd.DataFrame({"sex": ["F", "M", "M"], "role": ["wife", "husband", "son"]})
        >>> swap = cc.ColumnSwap("sex", ["F", "M"], along={"role": ["wife", "husband"]})
        >>> pairs = cc.make_pairs(people, swap)
        >>> len(pairs), pairs.concept.values
        (6, ['F', 'M'])
    """

    def __init__(
        self,
        column: Hashable,
        values: Sequence[Any] | None = None,
        *,
        along: Mapping[Hashable, Sequence[Any]] | None = None,
    ) -> None:
        if isinstance(values, str):
            raise InputError(f"values is the single string {values!r}. Give a list, such as ['Female', 'Male'].")
        self.column = column
        self.values = None if values is None else [_to_python(value) for value in values]
        self.along = {name: list(entries) for name, entries in (along or {}).items()}
        for name, entries in {column: self.values or (), **self.along}.items():
            _check_scalars(name, entries)
        if self.values is not None and not 2 <= len(set(self.values)) == len(self.values) <= MAX_DISTINCT_VALUES:
            raise InputError(
                f"The values of {column!r} are {listing(self.values)}. Give 2 to {MAX_DISTINCT_VALUES}, each once."
            )
        for name, entries in self.along.items():
            if self.values is None or len(entries) != len(self.values) or name == column:
                raise InputError(
                    f"Cannot determine which entry of {name!r} goes with which value of {column!r}. Name the values, "
                    "and give another column one entry for each, in their order."
                )

    def __repr__(self) -> str:
        along = f", along={self.along!r}" if self.along else ""
        return f"ColumnSwap({self.column!r}, {self.values!r}{along})"


def _values_to_set(table: Table, swap: ColumnSwap) -> list[Any]:
    """Return the values to set, after validating the swap against the table."""
    for name in (swap.column, *swap.along):
        if (cells := table.series(name)).dtype.kind == "O":
            _check_scalars(name, Coded.of(cells).entries)
    column = table.series(swap.column)
    for name, entries in swap.along.items():
        _check_type_and_spelling(table.series(name), entries)
        if not table.series(name).isin(_cast_to_column(table, name, entries)).any():
            raise InputError(
                f"{name!r} is never {listing(entries)} in the data, so none of its cells would change with "
                f"{swap.column!r}. Give entries that occur in it, or remove it from along= (--along)."
            )
    if swap.values is not None:
        _check_type_and_spelling(column, swap.values)
        return swap.values
    distinct = column.dropna().unique()
    if column.dtype.kind in "iuf" and len(distinct) > GRID_SIZE + 3:
        return _grid(column.dropna().to_numpy(), np.sort(np.asarray(distinct)))
    present = sorted(map(_to_python, distinct), key=lambda value: (isinstance(value, str), value))
    if not 2 <= len(present) <= MAX_DISTINCT_VALUES:
        raise InputError(
            f"{swap.column!r} has {len(present)} value(s), and a swap needs 2 to "
            f"{MAX_DISTINCT_VALUES}. List the values to set."
        )
    return present


def _cast_to_column(table: Table, name: Hashable, values: Sequence[Any]) -> list[Any]:
    """Cast values to a column's dtype. For example, 0.1 is a slightly different number in a float32 column."""
    return table.take(np.zeros(len(values), dtype=np.intp)).with_values(name, values).series(name).tolist()


def _set_values(table: Table, swap: ColumnSwap, values: list[Any], chosen: Any) -> Table:
    """Return a copy in which row `i` has `values[chosen[i]]`, with the dependent columns updated to match."""
    changed = table.with_values(swap.column, Coded(as_cells(values), chosen))
    for name, entries in swap.along.items():
        should_change = table.series(name).isin(_cast_to_column(table, name, entries)).to_numpy()
        before = table.coded(name)
        codes = np.where(should_change, chosen, before.codes + np.intp(len(entries)))
        changed = changed.with_values(name, Coded(as_cells([*entries, *before.entries.tolist()]), codes))
    return changed


def _unseen_combination_warnings(table: Table, swap: ColumnSwap, values: list[Any], members: Table) -> list[str]:
    """Return a warning if the swap creates combinations that are almost absent from the data: a female husband."""
    column = table.series(swap.column)
    if column.dtype.kind in "iuf":  # Assign each number to the nearest swapped value.
        distances = abs(column.to_numpy(dtype=float, na_value=np.nan)[:, None] - np.array(values, dtype=float))
        has_value = (distances == distances.min(1, keepdims=True)) & np.isfinite(distances)
    else:
        has_value = np.array([column.isin([value]).to_numpy() for value in values]).T
    rows_with_value = [np.flatnonzero(flags) for flags in has_value.T]
    shares = has_value.mean(0)

    @cache
    def is_set_to(index: int) -> Indices:
        return np.flatnonzero(members.series(swap.column).isin([values[index]]))

    unseen = []
    for name, other in table.for_statistics().without([swap.column]).columns():
        known = features.indicators(other)
        seen = np.array([known.counts(rows) for rows in rows_with_value])  # [values, conditions]
        expected = shares[:, None] * known.counts()
        is_unseen = (expected >= MIN_EXPECTED_COUNT) & (seen <= RARE_FRACTION * expected)
        if not is_unseen[:, list(known.conditions.values())].any():
            continue
        made = features.indicators(members.series(name))
        for condition in known.conditions.keys() & made.conditions.keys():
            number = known.conditions[condition]
            for index in np.flatnonzero(is_unseen[:, number]).tolist():
                count = made.counts(is_set_to(index))[made.conditions[condition]]
                if count > 2 * seen[index, number]:
                    combination = f"{swap.column} is {values[index]!r} and {condition}"
                    unseen.append((count, f"{combination} ({count:,} made, {seen[index, number]} in the data)"))
    if not unseen:
        return []
    most_common = "; ".join(text for _, text in sorted(unseen, reverse=True)[:3])
    return [
        f"The swap makes {len(unseen)} combination(s) that almost never occur in the data: {most_common}. The model's "
        "outputs on them may be unreliable. Change dependent columns too, with along= (--along)."
    ]


def _check_scalars(name: Hashable, cells: Iterable[Any]) -> None:
    for cell in cells:
        if not isinstance(cell, Hashable):
            raise InputError(
                f"A ColumnSwap sets single values, and {name!r} has a list or a dict. Pass a function "
                "that changes the row instead."
            )


def _check_type_and_spelling(column: Any, values: list[Any]) -> None:
    """Reject values whose type or spelling clearly differs from the column's."""
    if features.holds_numbers(column):
        for value in values:
            if not isinstance(value, int | float) or not np.isfinite(value):
                raise InputError(f"{column.name!r} holds numbers, but {value!r} is not a finite number. Give numbers.")
        return
    present = set(column.dropna().unique())
    spelled = {fold(str(known)): known for known in present}
    for value in values:
        if value not in present and fold(str(value)) in spelled:
            raise InputError(
                f"{column.name!r} never has the value {value!r}, but has {spelled[fold(str(value))]!r}. Use that value "
                "instead."
            )


def _new_value_warnings(table: Table, swap: ColumnSwap, values: list[Any]) -> list[str]:
    """Return a warning for each column that the swap sets to a category that is absent from the data."""
    warnings = []
    for name, entries in {swap.column: values, **swap.along}.items():
        column = table.series(name)
        known = set(entries if features.holds_numbers(column) else column.dropna().unique())
        if new := [entry for entry in entries if entry not in known]:
            warnings.append(
                f"{name!r} is never {listing(new)} in the data. Check the spelling: many models silently accept an "
                "unknown category."
            )
    return warnings


def _grid(cells: Any, present: Any) -> list[Any]:
    """Return observed values that are evenly spaced over the range, so that its sparse tails are tested too."""
    low, high = np.quantile(cells, [0.005, 0.995])
    if low == high:
        low, high = present[[0, -1]].tolist()
    nearest = [abs(present.astype(float) - point).argmin() for point in np.linspace(low, high, GRID_SIZE)]
    return present[sorted(set(nearest))].tolist()


def _to_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True, eq=False)
class SwappedTable:
    """Every row with every value. The members of each pair are adjacent.

    Attributes:
        values, rows: Each member's concept value, and its row in the source table.
        warnings: Warnings about values and combinations that are absent from the data.
        original_values: Each row's original value, by row number, unless it was missing.
    """

    members: Table
    values: Coded
    rows: Indices
    warnings: list[str]
    original_values: OriginalValues


def column_swaps(change: Any) -> list[ColumnSwap]:
    """Return a change as a list of column swaps, or an empty list for any other kind of change."""
    changes = list(change) if isinstance(change, list | tuple) else [change]
    return changes if all(isinstance(item, ColumnSwap) for item in changes) else []


def swap_columns(table: Table, swaps: Sequence[ColumnSwap]) -> SwappedTable:
    """Apply swaps to every row. Several swaps produce every combination of their values."""
    changed_columns = [name for swap in swaps for name in (swap.column, *swap.along)]
    if len(set(changed_columns)) < len(changed_columns):
        raise InputError(f"These swaps set a column twice, among {listing(changed_columns)}. Name each column once.")
    values = [_values_to_set(table, swap) for swap in swaps]
    _check_size(len(table), math.prod(map(len, values)))
    choices = np.array(list(product(*(range(len(options)) for options in values))))  # [combinations, swaps]
    rows = np.repeat(np.arange(len(table)), len(choices))
    chosen = np.tile(narrowed(choices), (len(table), 1))

    members = table.take(rows)
    for index, swap in enumerate(swaps):
        members = _set_values(members, swap, values[index], chosen[:, index])
    warnings = []
    for swap, swap_values in zip(swaps, values, strict=True):
        warnings += _new_value_warnings(table, swap, swap_values)
        warnings += _unseen_combination_warnings(table, swap, swap_values, members)
    cells = [Coded(as_cells(level), codes).mapped(_as_value) for level, codes in zip(values, chosen.T, strict=True)]
    concept = cells[0] if len(swaps) == 1 else join_values(cells)
    return SwappedTable(members, concept, rows, warnings, _original_values(table, swaps))


def _original_values(table: Table, swaps: Sequence[ColumnSwap]) -> OriginalValues:
    columns = [table.series(swap.column).factorize() for swap in swaps]
    is_complete = np.all([codes >= 0 for codes, _ in columns], axis=0)
    if not is_complete.any():
        return OriginalValues()
    cells = [Coded(as_cells(values.tolist()), codes[is_complete]).mapped(_as_value) for codes, values in columns]
    original = cells[0] if len(swaps) == 1 else join_values(cells)
    codes = np.full(len(table), -1)
    codes[is_complete] = original.codes
    return OriginalValues(original.entries.tolist(), codes)


def with_next_value(table: Table, swap: ColumnSwap) -> Table:
    """Set each row to the next of the swap's values, cyclically. This makes a placebo."""
    values = _values_to_set(table, swap)
    index_of = {value: index for index, value in enumerate(_cast_to_column(table, swap.column, values))}
    codes, cells = table.series(swap.column).factorize(use_na_sentinel=False)
    current = np.array([index_of.get(cell, -1) for cell in cells.tolist()])[codes]
    return _set_values(table, swap, values, (current + 1) % len(values))


def map_rows(table: Table, change: Callable[[Any, int], Any]) -> Table:
    """Apply `change(row, number)` to each row. Cells that it does not alter keep their exact values."""
    import pandas as pd

    check_rows(len(table), "the inputs of a function")
    names = table.names
    if len(names) != table.frame.shape[1]:
        raise InputError("A function needs whole rows with distinct column names. Use a ColumnSwap, or a dense table.")
    cells = np.stack([table.cells(name) for name in names], axis=1)  # [rows, columns]
    numbers = _as_numeric_array(table)
    original = cells if numbers is None else numbers.astype(object)
    changed = np.empty_like(cells)
    for number, label in enumerate(table.to_pandas().index):
        row = pd.Series(cells[number], names, dtype=object, name=label) if numbers is None else numbers[number]
        changed[number] = _row_cells(change(row, number), names, number)
    for position, name in enumerate(names):
        if not (is_same := _are_equal(original[:, position], changed[:, position])).all():
            table = table.with_values(name, np.where(is_same, cells[:, position], changed[:, position]))
    return table


def _as_numeric_array(table: Table) -> Any:
    """Return the table as an array if it is entirely numeric with no missing values, and otherwise None."""
    frame = table.frame
    if not all(dtype.kind in "biuf" for dtype in frame.dtypes) or frame.isna().any(axis=None):
        return None
    are_integers = all(dtype.kind in "biu" for dtype in frame.dtypes)
    return frame.to_numpy(dtype=np.int64 if are_integers else float, copy=True)


def _row_cells(row: Any, names: list[Any], number: int) -> Cells:
    if hasattr(row, "keys") and set(row.keys()) == set(names):
        return as_cells([row[name] for name in names])
    if not hasattr(row, "keys") and getattr(row, "shape", None) == (len(names),):
        return as_cells(row.tolist())
    raise InputError(f"The change did not return a row for input {number}. Return it with all its columns.")


def _are_equal(first: Cells, second: Cells) -> Flags:
    import pandas as pd

    missing = pd.isna(first), pd.isna(second)
    is_equal = missing[0] & missing[1]
    for row in np.flatnonzero(~(missing[0] | missing[1])):
        is_equal[row] = np.array_equal(first[row], second[row])
    return is_equal


def same_rows(first: Table, second: Table) -> Flags:
    keys = first.concat(second).keys
    return keys[: len(first)] == keys[len(first) :]


def interleave_rows(first: Table, second: Table, swapped: Flags | None = None) -> Table:
    """Interleave the rows of `first` and `second`. Where `swapped` is set, the row of `second` comes first."""
    order = np.arange(2 * len(first)).reshape(2, -1).T
    if swapped is not None:
        order[swapped] = order[swapped, ::-1]
    return first.concat(second).take(order.ravel())


def _as_value(cell: Any) -> Any:
    return cell if isinstance(cell, str | int | float) else str(cell)


def _check_size(rows: int, values: int) -> None:
    if values > MAX_DISTINCT_VALUES:
        raise InputError(
            f"These swaps make {values:,} combinations, and the limit is {MAX_DISTINCT_VALUES}. Name fewer values."
        )
    check_rows(rows * values, "the swapped table", MAX_TABLE_ROWS)
    comparisons = values * (values - 1) // 2
    if rows * comparisons > MAX_COMPARISONS:
        raise InputError(
            f"{rows:,} rows with {values} values make {rows * comparisons:,} comparisons, and the limit is "
            f"{MAX_COMPARISONS:,}. Use a sample of {MAX_COMPARISONS // comparisons:,} rows, or name fewer values."
        )
