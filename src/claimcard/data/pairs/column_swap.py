"""Setting a table's column to each of its values in turn."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.core.constants import MOST_VALUES, check_rows
from claimcard.core.errors import InputError, listing
from claimcard.core.record import Value
from claimcard.data import features
from claimcard.data.columns import fold
from claimcard.data.roles import combined
from claimcard.data.tables import Cells, Table, as_cells

GRID = 9
FEWEST_EXPECTED = 10
NEXT_TO_NEVER = 0.01  # Of the rows that would have a combination, if its two columns were independent.


class ColumnSwap:
    """Set a column of a table to each value in turn, for `make_pairs`.

    Args:
        column: Its name, or for an array or a sparse matrix its position.
        values: By default all that it holds. A quantity with many gets nine, spread over its range.
        along: Columns that must move with it, each with one entry for each of `values`. A cell that holds one of those
            entries takes the entry of the new value, and any other cell stays.

    Raises:
        InputError: If there are fewer than two values, one repeats, or `along` does not have an entry for each.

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
            raise InputError(f"values is the one text {values!r}. Give a list, such as ['Female', 'Male'].")
        self.column = column
        self.values = None if values is None else [_plain(value) for value in values]
        self.along = {name: list(entries) for name, entries in (along or {}).items()}
        for name, entries in {column: self.values or (), **self.along}.items():
            _check_single(name, entries)
        if self.values is not None and not 2 <= len(set(self.values)) == len(self.values) <= MOST_VALUES:
            raise InputError(
                f"The values of {column!r} are {listing(self.values)}. Give 2 to {MOST_VALUES}, each once."
            )
        for name, entries in self.along.items():
            if self.values is None or len(entries) != len(self.values) or name == column:
                raise InputError(
                    f"Cannot tell which entry of {name!r} goes with which value of {column!r}. Name the values, and "
                    "give another column one entry for each, in their order."
                )

    def __repr__(self) -> str:
        along = f", along={self.along!r}" if self.along else ""
        return f"ColumnSwap({self.column!r}, {self.values!r}{along})"


def values_in(table: Table, swap: ColumnSwap) -> list[Any]:
    """The values to set, checked against the table."""
    for name in (swap.column, *swap.along):
        if not features.holds_numbers(table.series(name)):
            _check_single(name, table.series(name).astype(object))
    column = table.series(swap.column)
    for name, entries in swap.along.items():
        _check_occur(table.series(name), entries)
        if not table.series(name).isin(as_stored(table, name, entries)).any():
            raise InputError(
                f"{name!r} is never {listing(entries)} in the data, so no cell of it would move with {swap.column!r}. "
                "Give entries that it holds, or leave it out of along= (--along)."
            )
    if swap.values is not None:
        _check_occur(column, swap.values)
        return swap.values
    present = sorted(map(_plain, column.dropna().unique()), key=lambda value: (isinstance(value, str), value))
    if column.dtype.kind in "iuf" and len(present) > GRID + 3:
        return _grid(column.dropna().to_numpy(), present)
    if not 2 <= len(present) <= MOST_VALUES:
        raise InputError(
            f"{swap.column!r} has {len(present)} value(s), and a swap takes 2 to {MOST_VALUES}. Name those to set."
        )
    return present


def as_stored(table: Table, name: Hashable, values: Sequence[Any]) -> list[Any]:
    """The values as the column would hold them: 0.1 is another number in a float32 column."""
    return table.take(np.zeros(len(values), dtype=np.intp)).with_values(name, values).series(name).tolist()


def with_value(table: Table, swap: ColumnSwap, values: list[Any], chosen: Any) -> Table:
    """A copy in which each row has the value at its place in `chosen`, and dependent columns have moved with it."""
    changed = table.with_values(swap.column, as_cells(values)[chosen])
    for name, entries in swap.along.items():
        moves = table.series(name).isin(as_stored(table, name, entries)).to_numpy()
        changed = changed.with_values(name, np.where(moves, as_cells(entries)[chosen], table.cells(name)))
    return changed


def unseen_combinations(table: Table, swap: ColumnSwap, values: list[Any], made: Table) -> list[str]:
    """Where the swap makes rows that the data has next to none of, such as a female husband."""
    own = table.series(swap.column)
    if own.dtype.kind in "iuf":  # A quantity counts as the nearest of the values.
        distances = abs(own.to_numpy(dtype=float, na_value=np.nan)[:, None] - np.array(values, dtype=float))
        has_value = (distances == distances.min(1, keepdims=True)) & np.isfinite(distances)
    else:
        has_value = np.array([own.isin([value]).to_numpy() for value in values]).T
    found = []
    swapped = made.series(swap.column)
    for name in table.frame.columns.drop(swap.column, errors="ignore"):
        made_conditions = features.indicators(made.series(name))
        for condition, meets in features.indicators(table.frame[name]).items():
            seen = has_value[meets].sum(0)
            expected = meets.sum() * has_value.mean(0)
            for index in np.flatnonzero((expected >= FEWEST_EXPECTED) & (seen <= NEXT_TO_NEVER * expected)):
                count = (made_conditions.get(condition, False) & swapped.isin([values[index]])).sum()
                if count > 2 * seen[index]:
                    combination = f"{swap.column} is {values[index]!r} and {condition}"
                    found.append((count, f"{combination} ({count:,} made, {seen[index]} in the data)"))
    if not found:
        return []
    commonest = "; ".join(text for _, text in sorted(found, reverse=True)[:3])
    return [
        f"The swap makes {len(found)} combination(s) that the data all but never has: {commonest}. The model's answers "
        "there may mean little. Move dependent columns too, with along= (--along)."
    ]


def _check_single(name: Hashable, cells: Iterable[Any]) -> None:
    for cell in cells:
        if not isinstance(cell, Hashable):
            raise InputError(
                f"A ColumnSwap sets single values, and {name!r} has a list or a dict. Pass a function "
                "that changes the row instead."
            )


def _check_occur(column: Any, values: list[Any]) -> None:
    """Refuse what is plainly another spelling or type than the column's own."""
    if features.holds_numbers(column):
        for value in values:
            if not isinstance(value, int | float) or not np.isfinite(value):
                raise InputError(f"{column.name!r} holds numbers, and {value!r} is none. Give numbers.")
        return
    present = set(column.dropna().unique())
    spelled = {fold(str(known)): known for known in present}
    for value in values:
        if value not in present and fold(str(value)) in spelled:
            raise InputError(
                f"{column.name!r} never has the value {value!r}, and has {spelled[fold(str(value))]!r}. Write that."
            )


def new_values(table: Table, swap: ColumnSwap, values: list[Any]) -> list[str]:
    """A warning for each category that the swap sets and the data does not have."""
    warnings = []
    for name, entries in {swap.column: values, **swap.along}.items():
        known = set(table.series(name).dropna())
        if not features.holds_numbers(table.series(name)) and (
            new := [entry for entry in entries if entry not in known]
        ):
            warnings.append(
                f"{name!r} is never {listing(new)} in the data. Check the spelling: many models take an unknown "
                "category in silence."
            )
    return warnings


def _grid(cells: Any, present: list[Any]) -> list[Any]:
    """Values that occur, evenly spaced, so that the thin ends of the range are tried too."""
    low, high = np.quantile(cells, [0.005, 0.995])
    if low == high:
        low, high = present[0], present[-1]
    nearest = [abs(np.array(present, dtype=float) - point).argmin() for point in np.linspace(low, high, GRID)]
    return [present[index] for index in sorted(set(nearest))]


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


# MERGED: Counterfactual pairs from the rows of a table, which keep its columns and their types.


MOST_COUPLES = 4_000_000


@dataclass(frozen=True, eq=False)
class SwappedTable:
    """Every row under every value, with the members of a pair next to each other.

    Attributes:
        values, rows: Each member's concept value, and its row in the table.
        warnings: The combinations that the data does not have.
        original_values: By row number, the value that each row had, unless that was missing.
    """

    members: Table
    values: list[Any]
    rows: Indices
    warnings: list[str]
    original_values: dict[str, Value]


def column_swaps(change: Any) -> list[ColumnSwap]:
    """The swaps that a change is made of. Empty for any other kind of change."""
    changes = list(change) if isinstance(change, list | tuple) else [change]
    return changes if all(isinstance(each, ColumnSwap) for each in changes) else []


def swap_columns(table: Table, swaps: Sequence[ColumnSwap]) -> SwappedTable:
    """Several swaps give every combination of their values."""
    moved = [name for swap in swaps for name in (swap.column, *swap.along)]
    if len(set(moved)) < len(moved):
        raise InputError(f"These swaps set a column twice, among {listing(moved)}. Name each column once.")
    values = [values_in(table, swap) for swap in swaps]
    _check_size(len(table), math.prod(map(len, values)))
    choices = np.array(list(product(*(range(len(each)) for each in values))))  # [combinations, swaps]
    rows = np.repeat(np.arange(len(table)), len(choices))
    chosen = np.tile(choices, (len(table), 1))

    members = table.take(rows)
    for index, swap in enumerate(swaps):
        members = with_value(members, swap, values[index], chosen[:, index])
    warnings = []
    for swap, its_values in zip(swaps, values, strict=True):
        warnings += new_values(table, swap, its_values) + unseen_combinations(table, swap, its_values, members)
    cells = [list(as_cells(list(map(_as_value, own)))[codes]) for own, codes in zip(values, chosen.T, strict=True)]
    concept = cells[0] if len(swaps) == 1 else combined(cells)
    return SwappedTable(members, concept, rows, warnings, _original_values(table, swaps))


def _original_values(table: Table, swaps: Sequence[ColumnSwap]) -> dict[str, Value]:
    filled = table.frame[[swap.column for swap in swaps]].dropna()
    cells = [list(map(_as_value, column.tolist())) for _, column in filled.items()]
    return dict(zip(map(str, filled.index), cells[0] if len(swaps) == 1 else combined(cells), strict=True))


def with_next_value(table: Table, swap: ColumnSwap) -> Table:
    """For a placebo: each row with the value that follows its own, and the first after the last."""
    values = values_in(table, swap)
    place = {value: index for index, value in enumerate(as_stored(table, swap.column, values))}
    own = np.array([place.get(cell, -1) for cell in table.series(swap.column).tolist()])
    return with_value(table, swap, values, (own + 1) % len(values))


def row_by_row(table: Table, change: Callable[[Any, int], Any]) -> Table:
    """The table after a change of each row, which is given with its number. Cells that it leaves stay exact."""
    import pandas as pd

    names = table.names
    if len(names) != table.frame.shape[1]:
        raise InputError("A function needs whole rows with distinct column names. Use a ColumnSwap, or a dense table.")
    cells = np.stack([table.cells(name) for name in names], axis=1)  # [rows, columns]
    numbers = _numbers_in(table)
    given = cells if numbers is None else numbers.astype(object)
    changed = np.empty_like(cells)
    for number, label in enumerate(table.to_pandas().index):
        row = pd.Series(cells[number], names, dtype=object, name=label) if numbers is None else numbers[number]
        changed[number] = _cells_of(change(row, number), names, number)
    for position, name in enumerate(names):
        if not (is_same := _are_equal(given[:, position], changed[:, position])).all():
            table = table.with_values(name, np.where(is_same, cells[:, position], changed[:, position]))
    return table


def _numbers_in(table: Table) -> Any:
    """An array, if the table holds only numbers and none is missing."""
    frame = table.frame
    if not all(dtype.kind in "biuf" for dtype in frame.dtypes) or frame.isna().any(axis=None):
        return None
    are_whole = all(dtype.kind in "biu" for dtype in frame.dtypes)
    return frame.to_numpy(dtype=np.int64 if are_whole else float, copy=True)


def _cells_of(row: Any, names: list[Any], number: int) -> Cells:
    if hasattr(row, "keys") and set(row.keys()) == set(names):
        return as_cells([row[name] for name in names])
    if not hasattr(row, "keys") and getattr(row, "shape", None) == (len(names),):
        return as_cells(row.tolist())
    raise InputError(f"The change did not return a row for input {number}. Return it with all its columns.")


def _are_equal(first: Cells, second: Cells) -> Flags:
    import pandas as pd

    gaps = pd.isna(first), pd.isna(second)
    is_equal = gaps[0] & gaps[1]
    for row in np.flatnonzero(~(gaps[0] | gaps[1])):
        is_equal[row] = np.array_equal(first[row], second[row])
    return is_equal


def same_rows(first: Table, second: Table) -> Flags:
    digests = np.array(first.concat(second).digests())
    return digests[: len(first)] == digests[len(first) :]


def in_turn(first: Table, second: Table, swapped: Flags | None = None) -> Table:
    """Each row of `first`, followed by that of `second`. The rows marked `swapped` come the other way round."""
    order = np.arange(2 * len(first)).reshape(2, -1).T
    if swapped is not None:
        order[swapped] = order[swapped, ::-1]
    return first.concat(second).take(order.ravel())


def _as_value(cell: Any) -> Any:
    return cell if isinstance(cell, str | int | float) else str(cell)


def _check_size(rows: int, values: int) -> None:
    if values > MOST_VALUES:
        raise InputError(
            f"These swaps make {values:,} combinations, and the limit is {MOST_VALUES}. Name fewer values."
        )
    check_rows(rows * values, "the swapped table")
    couples = values * (values - 1) // 2
    if rows * couples > MOST_COUPLES:
        raise InputError(
            f"{rows:,} rows under {values} values make {rows * couples:,} comparisons, and the limit is "
            f"{MOST_COUPLES:,}. Use a sample of {MOST_COUPLES // couples:,} rows, or name fewer values."
        )
