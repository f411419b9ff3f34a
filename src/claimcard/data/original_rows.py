"""The rows that a column swap's pairs were made from, as examples without pairs."""

import numpy as np

from claimcard.core.record import Value
from claimcard.data.column_swap import GRID
from claimcard.data.columns import Column, fold
from claimcard.data.examples import Examples


def original_rows(pairs: Examples) -> Examples | None:
    """One member of each pair, under its row's original value. That is only right if the model ignores the change.

    None if the original values are unknown. Values that were not among those swapped are left out.
    """
    if pairs.pair is None or not pairs.original_values:
        return None
    known = [pairs.original_values.get(str(name)) for name in pairs.pair.values]
    numeric = all(isinstance(value, int | float | None) for value in known) and len(set(known)) > GRID + 3
    swapped = {_key(value): value for value in pairs.concept.values}
    values = known if numeric else [None if value is None else swapped.get(_key(value)) for value in known]
    kept = [index for index, value in enumerate(values) if value is not None]
    if len({values[index] for index in kept}) < 2:
        return None
    rows = np.unique(pairs.pair.codes, return_index=True)[1][kept]

    def cells(column: Column | None) -> list[Value] | None:
        return column.cells(rows) if column else None

    examples = Examples(
        pairs.inputs.take(rows),
        [values[index] for index in kept],
        cells(pairs.label),
        group=cells(pairs.group),
        by={column.name: cells(column) for column in pairs.by},
        numeric=numeric,
        name=pairs.concept.name,
    )
    examples.concept_columns = pairs.concept_columns
    return examples


def _key(value: Value) -> Value:
    return fold(value) if isinstance(value, str) else value
