"""Counterfactual pairs from the rows of a table, which keep its columns and their types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.column_swap import ColumnSwap, new_values, unseen_combinations, values_in, with_value
from claimcard.data.frames import combined
from claimcard.data.limits import MOST_VALUES, check_rows
from claimcard.data.tabular import Frame, check_names

MOST_COUPLES = 4_000_000


@dataclass(frozen=True, eq=False)
class SwappedTable:
    """Every row under every value, with the members of a pair next to each other.

    Attributes:
        values, rows: Each member's concept value, and its row in the table.
        warnings: The combinations that the data does not have.
    """

    members: Frame
    values: list[Any]
    rows: Indices
    warnings: list[str]


def column_swaps(change: Any) -> list[ColumnSwap]:
    """The swaps that a change is made of. Empty for any other kind of change."""
    changes = list(change) if isinstance(change, list | tuple) else [change]
    return changes if all(isinstance(each, ColumnSwap) for each in changes) else []


def swap_columns(frame: Frame, swaps: Sequence[ColumnSwap]) -> SwappedTable:
    """Several swaps give every combination of their values."""
    check_names(frame)
    moved = [name for swap in swaps for name in (swap.column, *swap.along)]
    if len(set(moved)) < len(moved):
        raise InputError(f"These swaps set a column twice, among {listing(moved)}. Name each column once.")
    values = [values_in(frame, swap) for swap in swaps]
    _check_size(len(frame), math.prod(map(len, values)))
    choices = np.array(list(product(*(range(len(each)) for each in values))))  # [combinations, swaps]
    rows = np.repeat(np.arange(len(frame)), len(choices))
    chosen = np.tile(choices, (len(frame), 1))

    members = frame.take(rows).reset_index(drop=True)
    for index, swap in enumerate(swaps):
        members = with_value(members, swap, values[index], chosen[:, index])
    warnings = []
    for swap, its_values in zip(swaps, values, strict=True):
        warnings += new_values(frame, swap, its_values) + unseen_combinations(frame, swap, its_values, members)
    cells = [
        [_as_value(its_values[code]) for code in codes] for its_values, codes in zip(values, chosen.T, strict=True)
    ]
    return SwappedTable(members, cells[0] if len(swaps) == 1 else combined(cells), rows, warnings)


def with_next_value(frame: Frame, swap: ColumnSwap) -> Frame:
    """For a placebo: each row with the value that follows its own, and the first after the last."""
    values = values_in(frame, swap)
    place = {value: index for index, value in enumerate(values)}
    own = np.array([place.get(cell, -1) for cell in frame[swap.column].tolist()])
    return with_value(frame, swap, values, (own + 1) % len(values))


def row_by_row(frame: Frame, change: Callable[[Any, int], Any]) -> Frame:
    """The table after a change of each row, which is given as a `Series` with its number."""
    import pandas as pd

    rows = []
    for number, (_, row) in enumerate(frame.astype(object).iterrows()):
        changed = change(row, number)
        if not hasattr(changed, "keys") or set(changed.keys()) != set(frame.columns):
            raise InputError(f"The change did not return a row for input {number}. Return it with all its columns.")
        rows.append([changed[name] for name in frame.columns])
    result = pd.DataFrame(rows, columns=frame.columns)
    for name in frame.columns:
        if frame[name].dtype == "category" and result[name].dropna().isin(frame[name].cat.categories).all():
            result[name] = result[name].astype(frame[name].dtype)
    return result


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
