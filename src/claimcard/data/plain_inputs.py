"""Inputs with no concept: those that a screen searches, and those on which a repair keeps a model's behaviour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.file_roles import FileRoles
from claimcard.data.roles import Roles
from claimcard.data.rows import Rows


@dataclass(frozen=True, eq=False)
class Given:
    inputs: Rows
    label: Column | None = None
    group: Column | None = None
    notes: Sequence[str] = ()


def given_rows(inputs: Any, label: Any = None, group: Any = None) -> Given:
    """From `Examples`, or any form of inputs that they take. With a table, `label` and `group` may name columns."""
    if isinstance(inputs, Given):
        return inputs
    if isinstance(inputs, Examples):
        own = _resolved(Roles(inputs.inputs), (), label, group, inputs.notes)
        return replace(own, label=own.label or inputs.label, group=own.group or inputs.group or inputs.pair)
    return _resolved(Roles(inputs), (), label, group, ())


def given_file(
    path: Path,
    input: Sequence[str],
    label: str | None,
    group: str | None,
    encoding: str,
    column_types: Mapping[str, str] | None = None,
) -> Given:
    roles = FileRoles(path, [*input, label, group], encoding, column_types)
    return _resolved(roles, input, label, group, roles.file.notes)


def _resolved(roles: Roles, input: Sequence[str], label: Any, group: Any, notes: Sequence[str]) -> Given:
    cells = {"label": roles.label(label), "group": roles.ids(group)}
    inputs = Rows.of(roles.inputs(input))
    columns = [None if values is None else Column.of(role, values, len(inputs)) for role, values in cells.items()]
    return Given(inputs, columns[0], columns[1], list(dict.fromkeys([*notes, *inputs.notes])))
