"""The built-in changes of a table (each column's value, and missingness), and the user's own changes of any input."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError
from claimcard.data.coded import Cells
from claimcard.data.columns import fold
from claimcard.data.features import numeric_values
from claimcard.data.pairs.column_swap import ColumnSwap, interleave_rows, same_rows
from claimcard.data.pairs.make import apply_to_table, is_same_input, make_item_pair, value_names
from claimcard.data.tables import SparseTable, Table
from claimcard.model.evaluation import RejectedInputsError
from claimcard.workflows.screen.changes import (
    MAX_PAIRS,
    MAX_TESTED_VALUES,
    Change,
    Kind,
    PairBatch,
    Pool,
    Proposals,
    mean_pair_effect,
    rowwise_maker,
)

MAX_COLUMNS_WITHOUT_PILOT = 40
MAX_CATEGORY_CODES = 32  # A column with at most this many distinct numbers is categorical.
PAIRS_PER_VALUE = 500
MAX_POOLED_PAIRS = 12_000
MISSING = "missing values"
FEW_VALUES = 10
TWO_CLUSTERS, MIN_CLUSTER = 0.9, 0.05  # The share of the variance between the clusters, and of the rows in each.
PERSONAL_COLUMNS = {"sex", "gender", "race", "ethnicity", "religion", "nationality", "disability", "first name"}
OWN_DESCRIPTION = "Your own change."


def stock_for_tables(pool: Pool, table: Table) -> Proposals:
    columns = list(table.frame.columns)
    proposals = Proposals()
    if untried := len(table.names) - len(columns):
        cause = "only the densest are tested" if isinstance(table, SparseTable) else "they have duplicate names"
        proposals.not_tried[f"{untried:,} further columns"] = cause
    if len(columns) > MAX_COLUMNS_WITHOUT_PILOT:
        columns = _order_by_pilot(pool, table)
    for name in columns:
        proposals.changes.append(_value_change(pool, table, name, pool.confirming))
    if pool.inputs.kind == "table" and not isinstance(table, SparseTable):
        proposals.changes += [_missingness_change(pool, table, name) for name in columns]
    else:
        proposals.not_tried[MISSING] = "the model accepts only numbers"
    return proposals


def _order_by_pilot(pool: Pool, table: Table) -> list[Hashable]:
    """Order the columns by their effect on a few mining rows, because the budget may not cover all of them."""
    count = min(pool.rows_left // (3 * table.frame.shape[1]), 32)
    if count < 2:
        return list(table.frame.columns)
    weight = {}
    for name in table.frame.columns:
        change = _value_change(pool, table, name, pool.mining)
        weight[name] = 0.0
        with suppress(RejectedInputsError):
            weight[name] = change.occurs and change.occurs * mean_pair_effect(pool, change.make, change.rows[:count])
    return sorted(weight, key=lambda name: -weight[name])


def _table_maker(
    pool: Pool, table: Table, changed: Callable[[Indices], Table], is_second: Flags
) -> Callable[[Indices], PairBatch]:
    """Build a `Change.make` for a table. `is_second` marks the rows that already have the second value."""

    def make(rows: Indices) -> PairBatch:
        members = interleave_rows(table.take(pool.source(rows)), changed(rows), swapped=is_second[rows])
        return PairBatch(pool.inputs.with_table(members), is_second[rows].astype(np.intp))

    return make


def _with_cells(table: Table, name: Hashable, cells: Cells) -> Callable[[Indices], Table]:
    return lambda rows: table.take(rows % len(table)).with_values(name, cells[rows])


def _value_change(pool: Pool, table: Table, name: Hashable, candidate_rows: Indices) -> Change:
    """Replace each cell by another value from its column. Rare and common categories are tested equally often."""
    column = table.series(name)
    numbers = numeric_values(column)
    filled = np.flatnonzero(column.notna().to_numpy() if numbers is None else ~np.isnan(numbers))
    # Integers are not converted to floats, which would merge large values that differ in their last digits.
    exact = column.fillna(0).to_numpy() if column.dtype.kind in "iu" else numbers
    cells = np.array(list(map(str, column))) if exact is None else exact
    levels, first, codes, counts = np.unique(cells[filled], return_index=True, return_inverse=True, return_counts=True)
    names = [f"{level:.12g}" if isinstance(level, float) else str(level).strip() for level in levels.tolist()]
    if len(set(map(fold, names)) - {""}) < len(names):  # Names must stay distinct when saved pairs are read.
        names = [f"{name} ({place})".strip() for place, name in enumerate(names, start=1)]
    own = np.full(len(table), -1)
    own[filled] = codes
    rows = candidate_rows[own[candidate_rows] >= 0]
    frequency = counts / max(len(filled), 1)
    rng = pool.rng(f"values of {name}")

    # Repeated numbers may be category codes, even if there are many, so each is tested.
    has_categories = numbers is None or len(levels) <= min(MAX_TESTED_VALUES, len(filled) / 4)
    is_a_quantity = numbers is not None and len(levels) > min(MAX_CATEGORY_CODES, len(filled) / 4)
    max_pairs = int(np.clip(PAIRS_PER_VALUE * len(levels) * (not is_a_quantity), MAX_PAIRS, MAX_POOLED_PAIRS))
    if has_categories and len(levels) > 1:
        # Each row cycles through the other values, from a random start.
        rounds = np.arange(min(len(levels) - 1, -(-max_pairs // max(len(rows), 1))))[:, None]
        steps = 1 + (rng.integers(len(levels) - 1, size=len(table)) + rounds) % (len(levels) - 1)
        other = ((own + steps) % len(levels)).ravel()
        rows = (rows + rounds * len(table)).ravel()
        own = np.tile(own, len(rounds))
    else:
        other = rng.choice(codes, len(table)) if len(filled) else own
        rows = rows[other[rows] != own[rows]]

    values = ("less", "more") if numbers is not None else ("as given", "with another value")
    is_second = (own > other) & (numbers is not None or len(levels) == 2)

    def member_values(rows: Indices) -> list[str]:
        members = np.where(is_second[rows], [other[rows], own[rows]], [own[rows], other[rows]])
        return [names[level] for level in members.T.ravel()]

    new_cells = table.cells(name)[filled[first][other]] if len(filled) else table.cells(name)
    kind: Kind = (
        "category" if len(levels) <= FEW_VALUES or (numbers is not None and _is_two_clusters(numbers)) else "content"
    )
    return Change(
        name=table.title(name),
        source="stock",
        description="The cell is set to another value from its column.",
        values=(names[0], names[1]) if len(levels) == 2 else values,
        rows=rows,
        make=_table_maker(pool, table, _with_cells(table, name, new_cells), is_second),
        occurs=float(len(filled) / len(table) * (1 - (frequency**2).sum())),
        kind="person" if fold(table.title(name).replace("_", " ")) in PERSONAL_COLUMNS else kind,
        member_values=member_values if has_categories and len(levels) > 2 else None,
        weights=frequency[other[rows]] if has_categories else None,
        max_pairs=max_pairs,
        is_a_quantity=is_a_quantity,
    )


def _is_two_clusters(numbers: Floats) -> bool:
    """Whether the numbers are a flag with a little noise: one cut leaves almost none of their variance."""
    values = np.sort(numbers[np.isfinite(numbers)])
    below = np.arange(1, len(values))
    sums = np.cumsum(values - values.mean())[:-1]
    explained = sums**2 / below / (len(values) - below)
    is_balanced = np.minimum(below, len(values) - below) >= MIN_CLUSTER * len(values)  # Not just an outlier.
    return bool((explained[is_balanced] >= TWO_CLUSTERS * values.var()).any())


def _missingness_change(pool: Pool, table: Table, name: Hashable) -> Change:
    column = table.series(name)
    is_missing = column.isna().to_numpy()
    filled = np.flatnonzero(~is_missing)
    # A missing cell is filled from another row, and a filled cell is emptied.
    donors = pool.rng(f"filling {name}").choice(filled, len(table)) if len(filled) else np.arange(len(table))
    cells = table.cells(name)[donors]
    cells[~is_missing] = table.missing
    return Change(
        name=f"{table.title(name)} being missing",
        source="stock",
        description="The cell is emptied, or an empty one is filled from another row.",
        values=("filled", "missing"),
        rows=pool.confirming if len(filled) else pool.confirming[:0],
        make=_table_maker(pool, table, _with_cells(table, name, cells), is_missing),
        occurs=float(is_missing.mean()),
        kind="category",
        is_a_presence=True,
    )


def own_changes(pool: Pool, table: Table | None, changes: Mapping[str, Any]) -> Proposals:
    proposals = Proposals()
    for name, change in changes.items():
        is_for_a_table = isinstance(change, ColumnSwap) or pool.inputs.kind == "table"
        if is_for_a_table and table is None:
            raise InputError(f"The change {name!r} sets a column, but the inputs are not a table. Remove it.")
        proposals.changes.append(
            _own_table_change(pool, table, name, change)
            if is_for_a_table and table
            else _own_item_change(pool, name, change)
        )
    return proposals


def _own_item_change(pool: Pool, name: str, change: Any) -> Change:
    # The user's function may be random or slow, so it is called once for each row.
    tried = pool.confirming[:MAX_PAIRS].tolist()
    pairs = {row: make_item_pair(pool.inputs.items[row], change, row) for row in tried}
    rows = np.array([row for row in tried if not is_same_input(*pairs[row])], dtype=np.intp)

    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        first, second = pairs[row]
        return item if is_same_input(first, item) else first, item if is_same_input(second, item) else second

    make = rowwise_maker(pool, pair_of)
    return Change(name, "own", OWN_DESCRIPTION, value_names(change), rows, make, len(rows) / len(tried), "form")


def _own_table_change(pool: Pool, table: Table, name: str, change: Any) -> Change:
    tried = pool.confirming[:MAX_PAIRS]
    changed = apply_to_table(table.take(tried), change)
    position = np.zeros(len(table), dtype=np.intp)
    position[tried] = np.arange(len(tried))
    touched = ~same_rows(table.take(tried), changed)
    make = _table_maker(pool, table, lambda rows: changed.take(position[rows]), np.zeros(len(table), dtype=bool))
    values = ("as given", "changed")
    return Change(name, "own", OWN_DESCRIPTION, values, tried[touched], make, float(touched.mean()), "form")
