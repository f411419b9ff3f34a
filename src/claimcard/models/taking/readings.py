"""Settling how a model reads the columns whose type a file leaves open, and checking its categories.

A column that is read in the wrong way is often ignored in silence, which would clear the model. So the categories
that the model declares decide. Where it declares none, a choice that changes its outputs is the user's to make.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.column_types import READINGS
from claimcard.data.columns import fold
from claimcard.data.numbers import exact_value
from claimcard.data.rows import Rows
from claimcard.data.sources import Source
from claimcard.models.calling import Interface
from claimcard.models.predictors.adapter import Adapter
from claimcard.models.predictors.runner import spread_rows
from claimcard.models.taking.forms import Form, agree, declaring, outputs_on

COMPARED_ROWS = 256


def with_declared_readings(
    source: Source, form: Form, adapter: Adapter, concept: Collection[Any]
) -> tuple[Form, list[str]]:
    """The reading of each categorical column under which the model knows most of its cells, and notes for the card."""
    table = form.table(source)
    source_name = dict(zip(table.names, form.names(source), strict=True))
    readings = {}
    notes = []
    for title, known in adapter.categories(table).items():
        name = source_name[title]
        column = table.series(title)
        if stored := source.columns.stored.get(name):
            usable = stored.readings[name in source.columns.problems :]
            options = {reading: stored.read(reading) for reading in usable}
            readings[name], column = max(options.items(), key=lambda option: option[1].isin(known).sum())
        notes += _check_known(str(title).strip(), column, known, is_concept=name in concept)
    return replace(form, readings=readings), notes


def _check_known(title: str, column: Any, known: Sequence[Any], is_concept: bool) -> list[str]:
    counts = column.value_counts()
    unknown = counts[(counts > 0) & ~counts.index.isin(known)]
    if unknown.empty:
        return []
    by_key = {_key(value): value for value in known}
    misspelled = unknown[[_key(value) in by_key for value in unknown.index]]
    if len(misspelled) and (is_concept or 2 * misspelled.sum() > counts.sum()):
        value = misspelled.index.tolist()[0]
        raise InputError(
            f"{title!r} holds {value!r}, and the model was fitted on {by_key[_key(value)]!r}. To the model that is an "
            "unknown category, so the audit would show no effect. Write the values as in the training data."
        )
    if is_concept and unknown.sum() == counts.sum():
        raise InputError(
            f"{title!r} holds {listing(unknown.index.tolist(), 3)}, and the model knows only {listing(known, 5)}, so "
            "it cannot tell them apart. Write the values as in the training data."
        )
    return [f"In {title!r}, the model was not fitted on {listing(unknown.index.tolist(), 3)} ({unknown.sum():,} rows)."]


def _key(value: Any) -> Any:
    """The same for values that differ only in type, letter case or spaces."""
    number = exact_value(str(value), ".")
    return fold(str(value)) if number is None else number


def check_readings_agree(
    interface: Interface, source: Source, form: Form, settled: Collection[Any], concept: Collection[Any], pair: Any
) -> None:
    """Refuse a column whose other reading may be the deployed one. The model has declared the `settled` ones."""
    taken = set(form.names(source)) - set(settled)
    stored = {name: column for name, column in source.columns.stored.items() if name in taken}
    for name in stored.keys() & source.columns.problems.keys():
        raise source.columns.problems[name]
    adapter = declaring(interface)

    def rows_under(readings: dict[Any, str]) -> Rows:
        return replace(form, readings={**form.readings, **readings}).rows(source, adapter)

    for name, column in stored.items():
        if column.is_ambiguous:
            rows = np.union1d(spread_rows(len(source.table), COMPARED_ROWS), column.telling_rows(COMPARED_ROWS))
            outputs = [_outputs(interface, rows_under({name: each}), rows) for each in column.readings[:2]]
            if outputs[0] is not None and outputs[1] is not None and not agree(outputs[0], outputs[1]):
                raise _choice(name, column.readings[:2], column.telling_cell(), "gives other outputs under each")

    # The usual reading of any other column is in doubt only if the model ignores the column under it alone.
    usual = {name: column for name, column in stored.items() if not (column.is_ambiguous or name in form.readings)}
    for other in ("trimmed", "text"):
        suspects = [name for name, column in usual.items() if other in column.readings[1:]]
        suspects = [name for name in suspects if name in concept or (other == "trimmed" and not concept)]
        if not suspects:
            continue
        positions = [form.names(source).index(name) for name in suspects]
        if _responds(interface, rows_under({}), positions, pair) is False and _responds(
            interface, rows_under(dict.fromkeys(suspects, other)), positions, pair
        ):
            column = usual[suspects[0]]
            raise _choice(suspects[0], [column.readings[0], other], column.telling_cell(), "ignores it under the first")


def _outputs(interface: Interface, inputs: Rows, rows: Indices) -> Floats | None:
    """None if the model does not take such rows, which rules that reading out."""
    with suppress(InputError):
        return outputs_on(interface, inputs, rows)
    return None


def _responds(interface: Interface, inputs: Rows, positions: Sequence[int], pair: Indices | None) -> bool | None:
    """Whether the outputs move with these columns: within pairs, or when rows exchange their cells."""
    if pair is not None:
        rows = np.flatnonzero(np.isin(pair, spread_rows(pair.max() + 1, COMPARED_ROWS)))
        outputs = _outputs(interface, inputs, rows)
        _, first, own = np.unique(pair[rows], return_index=True, return_inverse=True)
        return None if outputs is None else not agree(outputs, outputs[first[own]])
    given = changed = inputs.take(spread_rows(len(inputs), COMPARED_ROWS))
    table = given.as_table()
    assert table is not None
    for name in (table.names[position] for position in positions):
        changed = changed.with_values(name, np.roll(table.cells(name), 1))
    before, after = (_outputs(interface, each, each.rows) for each in (given, changed))
    return None if before is None or after is None else not agree(before, after)


def _choice(name: Any, readings: Sequence[str], cell: str, finding: str) -> InputError:
    title = str(name).strip()
    flags = " or ".join(f"--column-type {title}={reading}" for reading in readings)
    return InputError(
        f"The column {title!r} holds cells such as {cell!r}, which can be read as {READINGS[readings[0]]} or as "
        f"{READINGS[readings[1]]}, and the model {finding}. Say how your deployment reads it: {flags} (column_types= "
        "in Python). A Parquet file or a data frame states its types."
    )
