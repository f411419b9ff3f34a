"""Counterfactual pairs from the rows of a table, which keep its columns and their types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError, listing
from claimcard.core.record import Value
from claimcard.data.column_swap import ColumnSwap, as_stored, new_values, unseen_combinations, values_in, with_value
from claimcard.data.limits import MOST_VALUES, check_rows
from claimcard.data.roles import combined
from claimcard.data.tables import Cells, Table, as_cells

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
