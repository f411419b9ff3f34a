"""Inputs without a concept: the data that a screen searches, or on which a repair preserves a model's behaviour."""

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
class PlainInputs:
    inputs: Rows
    label: Column | None = None
    group: Column | None = None
    notes: Sequence[str] = ()


def resolve_plain_inputs(inputs: Any, label: Any = None, group: Any = None) -> PlainInputs:
    """Accept `Examples`, or any inputs that `Examples` accepts. With a table, `label` and `group` may name columns."""
    if isinstance(inputs, PlainInputs):
        return inputs
    if isinstance(inputs, Examples):
        plain = _resolve_inputs(Roles(inputs.inputs), (), label, group, inputs.notes)
        return replace(plain, label=plain.label or inputs.label, group=plain.group or inputs.group or inputs.pair)
    return _resolve_inputs(Roles(inputs), (), label, group, ())


def read_plain_inputs(
    path: Path,
    input: Sequence[str],
    label: str | None,
    group: str | None,
    encoding: str,
    column_types: Mapping[str, str] | None = None,
) -> PlainInputs:
    roles = FileRoles(path, [*input, label, group], encoding, column_types)
    return _resolve_inputs(roles, input, label, group, roles.file.notes)


def _resolve_inputs(roles: Roles, input: Sequence[str], label: Any, group: Any, notes: Sequence[str]) -> PlainInputs:
    cells = {"label": roles.label(label), "group": roles.ids(group)}
    inputs = Rows.of(roles.inputs(input))
    columns = [None if values is None else Column.of(role, values, len(inputs)) for role, values in cells.items()]
    return PlainInputs(inputs, columns[0], columns[1], list(dict.fromkeys([*notes, *inputs.notes])))
