"""Inputs with no concept: those that a screen searches, and those on which a repair keeps a model's behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claimcard.data.categories import read_categories
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.frames import copies_of, frame_cells, frame_columns, frame_inputs, frame_source, input_columns
from claimcard.data.inputs import Inputs
from claimcard.data.readers import read_table
from claimcard.data.reading import read_inputs


@dataclass(frozen=True, eq=False)
class Given:
    inputs: Inputs
    input_names: list[str]
    label: Column | None
    group: Column | None
    notes: list[str]


def given_rows(inputs: Any, label: Any = None, group: Any = None) -> Given:
    """From `Examples`, or any form of inputs that they take. With a frame, `label` and `group` may name columns."""
    if isinstance(inputs, Given):
        return inputs
    if isinstance(inputs, Examples):
        own = _of(inputs.inputs, inputs.input_names, label, group, inputs.notes)
        return replace(own, label=own.label or inputs.label, group=own.group or inputs.group or inputs.pair)
    if frame_columns(inputs) is None:
        return _of(Inputs.of(inputs), [], label, group, [])
    withheld = [role for role in (label, group) if isinstance(role, str)] + copies_of(inputs, label)
    label, group = (frame_cells(inputs, role) if isinstance(role, str) else role for role in (label, group))
    rows = Inputs.of_columns(frame_inputs(inputs, None, withheld), frame_source(inputs, None, (), withheld))
    return _of(rows, list(map(str, input_columns(inputs, None, withheld))), label, group, [])


def given_file(path: Path, input: Sequence[str], label: str | None, group: str | None, encoding: str) -> Given:
    withheld = [name for name in (label, group) if name is not None]
    table = read_table(path, [*input, *withheld], encoding)
    found = read_inputs(table, input, (), withheld)
    labels = None if label is None else read_categories(table, label)[0]
    groups = None if group is None else [cell.strip() for cell in table.column(group)]
    return _of(Inputs.of_columns(found.cells, found.source), found.names, labels, groups, [*table.notes, *found.notes])


def _of(inputs: Inputs, names: list[str], label: Any, group: Any, notes: list[str]) -> Given:
    def column(title: str, cells: Any) -> Column | None:
        return None if cells is None else Column.of(title, cells, len(inputs))

    return Given(
        inputs, names, column("label", label), column("group", group), list(dict.fromkeys([*notes, *inputs.notes]))
    )
