"""The stock changes of a table: each column's value, and its being missing."""

from collections.abc import Callable, Hashable
from contextlib import suppress

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.data.features import quantity
from claimcard.data.table_pairs import in_turn
from claimcard.data.tables import Cells, SparseTable, Table
from claimcard.models.asking import RejectedInputsError
from claimcard.screening.changes import Change, Made, Proposals, groups_of_couples, mean_movement
from claimcard.screening.pool import Pool

MOST_WITHOUT_A_PILOT = 40
MISSING = "missing values"


def stock_for_a_table(pool: Pool, table: Table) -> Proposals:
    columns = list(table.frame.columns)
    found = Proposals()
    if untried := len(table.names) - len(columns):
        cause = "only the fullest are tried" if isinstance(table, SparseTable) else "they share a name"
        found.not_tried[f"{untried:,} further columns"] = cause
    if len(columns) > MOST_WITHOUT_A_PILOT:
        columns = _by_a_pilot(pool, table)
    for name in columns:
        found.changes.append(_value(pool, table, name, pool.confirming))
    if pool.inputs.kind == "table" and not isinstance(table, SparseTable):
        found.changes += [_missing(pool, table, name) for name in columns]
    else:
        found.not_tried[MISSING] = "the model takes only numbers"
    return found


def _by_a_pilot(pool: Pool, table: Table) -> list[Hashable]:
    """The budget may not cover every column, so a few of the mining rows put the likeliest first."""
    count = min(pool.rows_left // (3 * table.frame.shape[1]), 32)
    if count < 2:
        return list(table.frame.columns)
    reach = {}
    for name in table.frame.columns:
        change = _value(pool, table, name, pool.mining)
        reach[name] = 0.0
        with suppress(RejectedInputsError):
            reach[name] = change.occurs and change.occurs * mean_movement(pool, change.make, change.rows[:count])
    return sorted(reach, key=lambda name: -reach[name])


def maker(pool: Pool, table: Table, changed: Callable[[Indices], Table], is_second: Flags) -> Callable[[Indices], Made]:
    """`is_second` marks the rows of the table that have the second value as they stand."""

    def make(rows: Indices) -> Made:
        members = in_turn(table.take(rows), changed(rows), swapped=is_second[rows])
        return Made(pool.inputs.holding(members), is_second[rows].astype(np.intp))

    return make


def _with_cells(table: Table, name: Hashable, cells: Cells) -> Callable[[Indices], Table]:
    return lambda rows: table.take(rows).with_values(name, cells[rows])


def _value(pool: Pool, table: Table, name: Hashable, among: Indices) -> Change:
    """Two rows exchange their cells, so every value is one that occurs."""
    column = table.series(name)
    couples = pool.couples(among[column.notna().to_numpy()[among]], by_decision=False)
    numbers = quantity(column)
    levels, order = np.unique(np.array(list(map(str, column))) if numbers is None else numbers, return_inverse=True)
    couples = couples[order[couples[:, 0]] != order[couples[:, 1]]]
    donor = np.arange(len(table))
    donor[couples] = couples[:, ::-1]

    present = np.unique(order[column.notna().to_numpy()])
    values = ("less", "more") if numbers is not None else ("as given", "from another row")
    if len(present) == 2:
        first, second = (str(level).strip() if numbers is None else f"{level:.12g}" for level in levels[present])
        values = (first, second)
    is_ordered = numbers is not None or len(present) == 2
    return Change(
        name=table.title(name),
        source="stock",
        description="Two rows exchange their cells in this column.",
        values=values,
        rows=couples.ravel(),
        make=maker(
            pool, table, _with_cells(table, name, table.cells(name)[donor]), is_ordered & (order > order[donor])
        ),
        occurs=couples.size / len(among),
        group=groups_of_couples(pool, couples),
    )


def _missing(pool: Pool, table: Table, name: Hashable) -> Change:
    column = table.series(name)
    is_missing = column.isna().to_numpy()
    filled = np.flatnonzero(~is_missing)
    # A cell that is missing gets another row's, and any other is emptied.
    donors = pool.rng(f"filling {name}").choice(filled, len(table)) if len(filled) else np.arange(len(table))
    cells = table.cells(name)[donors]
    cells[~is_missing] = table.missing
    return Change(
        name=f"{table.title(name)} being missing",
        source="stock",
        description="The cell is emptied, or an empty one is filled from another row.",
        values=("filled", "missing"),
        rows=pool.confirming if len(filled) else pool.confirming[:0],
        make=maker(pool, table, _with_cells(table, name, cells), is_missing),
        occurs=float(is_missing.mean()),
        is_a_presence=True,
    )
