"""The changes that a user adds to a screen."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from claimcard.core.errors import InputError
from claimcard.data.column_swap import ColumnSwap
from claimcard.data.making import changed_table, is_same, pair_of_item, value_names
from claimcard.data.table_pairs import same_rows
from claimcard.data.tables import Table
from claimcard.screening.changes import MOST_PAIRS, Change, Proposals, one_by_one
from claimcard.screening.columns import maker
from claimcard.screening.pool import Pool

DESCRIPTION = "Your own change."


def own_changes(pool: Pool, table: Table | None, changes: Mapping[str, Any]) -> Proposals:
    found = Proposals()
    for name, change in changes.items():
        is_for_a_table = isinstance(change, ColumnSwap) or pool.inputs.kind == "table"
        if is_for_a_table and table is None:
            raise InputError(f"The change {name!r} sets a column, and the inputs are no table. Leave it out.")
        found.changes.append(
            _of_a_table(pool, table, name, change) if is_for_a_table and table else _of_items(pool, name, change)
        )
    return found


def _of_items(pool: Pool, name: str, change: Any) -> Change:
    # The user's function may be random or slow, so it is called once for each row.
    tried = pool.confirming[:MOST_PAIRS].tolist()
    pairs = {row: pair_of_item(pool.inputs.items[row], change, row) for row in tried}
    rows = np.array([row for row in tried if not is_same(*pairs[row])], dtype=np.intp)

    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        first, second = pairs[row]
        return item if is_same(first, item) else first, item if is_same(second, item) else second

    return Change(
        name, "own", DESCRIPTION, value_names(change), rows, one_by_one(pool, pair_of), len(rows) / len(tried)
    )


def _of_a_table(pool: Pool, table: Table, name: str, change: Any) -> Change:
    tried = pool.confirming[:MOST_PAIRS]
    changed = changed_table(table.take(tried), change)
    place = np.zeros(len(table), dtype=np.intp)
    place[tried] = np.arange(len(tried))
    touched = ~same_rows(table.take(tried), changed)
    make = maker(pool, table, lambda rows: changed.take(place[rows]), np.zeros(len(table), dtype=bool))
    return Change(name, "own", DESCRIPTION, ("as given", "changed"), tried[touched], make, float(touched.mean()))
