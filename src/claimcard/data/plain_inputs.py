"""Inputs without a concept: the data that a screen searches, or on which a repair preserves a model's behaviour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from claimcard.data.columns import Column, fold
from claimcard.data.examples import Examples
from claimcard.data.file_roles import FileRoles
from claimcard.data.roles import Roles
from claimcard.data.rows import Rows


@dataclass(frozen=True, eq=False)
class PlainInputs:
    inputs: Rows
    label: Column | None = None
    group: Column | None = None
    notes: Sequence[str] = ()
    by: Sequence[Column] = ()


def resolve_plain_inputs(inputs: Any, label: Any = None, group: Any = None, by: Sequence[str] = ()) -> PlainInputs:
    """Accept `Examples`, or any inputs that `Examples` accepts. With a table, `label` and `group` may name columns.

    Those of the subgroup columns `by` that the table has are read too.
    """
    if isinstance(inputs, PlainInputs):
        return inputs
    if isinstance(inputs, Examples):
        plain = _resolve_inputs(Roles(inputs.inputs), (), label, group, inputs.notes)
        group = plain.group or inputs.group or inputs.pair
        return replace(plain, label=plain.label or inputs.label, group=group, by=inputs.by)
    return _resolve_inputs(Roles(inputs), (), label, group, (), by)


def read_plain_inputs(
    path: Path,
    input: Sequence[str],
    label: str | None,
    group: str | None,
    encoding: str,
    column_types: Mapping[str, str] | None = None,
    by: Sequence[str] = (),
) -> PlainInputs:
    roles = FileRoles(path, [*input, label, group], encoding, column_types)
    return _resolve_inputs(roles, input, label, group, roles.file.notes, by)


def present_column(path: Path, name: str | None, input: Sequence[str], encoding: str) -> str | None:
    """Return the name if the file has such a column, and otherwise None."""
    return name if name and _has_column(FileRoles(path, input, encoding), name) else None


def _has_column(roles: Roles, name: str) -> bool:
    if isinstance(roles, FileRoles):
        return fold(name) in (fold(str(title)) for title in roles.names)
    return name in roles.names


def _resolve_inputs(
    roles: Roles, input: Sequence[str], label: Any, group: Any, notes: Sequence[str], by: Sequence[str] = ()
) -> PlainInputs:
    cells = {"label": roles.label(label), "group": roles.ids(group)}
    subgroups = roles.by([name for name in by if _has_column(roles, name)])
    inputs = Rows.of(roles.inputs(input))
    columns = [None if values is None else Column.of(role, values, len(inputs)) for role, values in cells.items()]
    named = [Column.of(name, values, len(inputs)) for name, values in subgroups.items()]
    return PlainInputs(inputs, columns[0], columns[1], list(dict.fromkeys([*notes, *inputs.notes])), named)
