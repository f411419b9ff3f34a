"""The stock changes of a table: each column's value, and its being missing."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.data.tabular import Frame, quantity
from claimcard.screening.changes import Change, Made, Proposals, groups_of_couples, mean_movement
from claimcard.screening.pool import Pool

MOST_WITHOUT_A_PILOT = 40
MISSING = "missing values"


def stock_for_a_table(pool: Pool, table: Frame) -> Proposals:
    columns = list(table.columns)
    found = Proposals()
    if len(columns) > MOST_WITHOUT_A_PILOT:
        columns = _by_a_pilot(pool, table)
    for name in columns:
        found.changes.append(_value(pool, table, name, pool.confirming))
    if pool.inputs.kind == "frame":
        found.changes += [_missing(pool, table, name) for name in columns]
    else:
        found.not_tried[MISSING] = "the model takes only numbers"
    return found


def _by_a_pilot(pool: Pool, table: Frame) -> list[Hashable]:
    """The budget may not cover every column, so a few of the mining rows put the likeliest first."""
    count = min(pool.rows_left // (3 * table.shape[1]), 32)
    if count < 2:
        return list(table.columns)
    reach = {}
    for name in table.columns:
        change = _value(pool, table, name, pool.mining)
        reach[name] = change.occurs and change.occurs * mean_movement(pool, change.make, change.rows[:count])
    return sorted(reach, key=lambda name: -reach[name])


def maker(pool: Pool, table: Frame, changed: Callable[[Indices], Frame], is_second: Flags) -> Callable[[Indices], Made]:
    """`is_second` marks the rows of the table that have the second value as they stand."""
    import pandas as pd

    def make(rows: Indices) -> Made:
        own = is_second[rows].astype(np.intp)
        places = np.arange(len(rows))
        in_turn = np.stack([places + len(rows) * own, places + len(rows) * (1 - own)], axis=1).ravel()
        both = pd.concat([table.take(rows), changed(rows)], ignore_index=True)
        return Made(pool.inputs.holding(both.take(in_turn)), own)

    return make


def _with_cells(table: Frame, name: Hashable, cells: Any) -> Callable[[Indices], Frame]:
    def changed(rows: Indices) -> Frame:
        part = table.take(rows).reset_index(drop=True)
        part[name] = cells.take(rows).reset_index(drop=True)
        return part

    return changed


def _value(pool: Pool, table: Frame, name: Hashable, among: Indices) -> Change:
    """Two rows exchange their cells, so every value is one that occurs."""
    column = table[name]
    couples = pool.couples(among[column.notna().to_numpy()[among]], by_decision=False)
    numbers = quantity(column)
    levels, order = np.unique(np.array(list(map(str, column))) if numbers is None else numbers, return_inverse=True)
    couples = couples[order[couples[:, 0]] != order[couples[:, 1]]]
    donor = np.arange(len(table))
    donor[couples] = couples[:, ::-1]

    present = np.unique(order[column.notna().to_numpy()])
    values = ("less", "more") if numbers is not None else ("as given", "from another row")
    if len(present) == 2:
        first, second = (str(level) if numbers is None else f"{level:.12g}" for level in levels[present])
        values = (first, second)
    is_ordered = numbers is not None or len(present) == 2
    return Change(
        name=str(name),
        source="stock",
        description="Two rows exchange their cells in this column.",
        values=values,
        rows=couples.ravel(),
        make=maker(pool, table, _with_cells(table, name, column.take(donor)), is_ordered & (order > order[donor])),
        occurs=couples.size / len(among),
        group=groups_of_couples(pool, couples),
    )


def _missing(pool: Pool, table: Frame, name: Hashable) -> Change:
    column = table[name].reset_index(drop=True)
    is_missing = column.isna().to_numpy()
    filled = np.flatnonzero(~is_missing)
    # A cell that is missing gets another row's, and any other is emptied.
    donors = pool.rng(f"filling {name}").choice(filled, len(table)) if len(filled) else np.arange(len(table))
    cells = column.take(donors).reset_index(drop=True).where(is_missing)
    return Change(
        name=f"{name} being missing",
        source="stock",
        description="The cell is emptied, or an empty one is filled from another row.",
        values=("filled", "missing"),
        rows=pool.confirming if len(filled) else pool.confirming[:0],
        make=maker(pool, table, _with_cells(table, name, cells), is_missing),
        occurs=float(is_missing.mean()),
        is_a_presence=True,
    )
