"""Decide which columns of a table are model inputs, and which have a role: concept, label, pair or group.

Every argument that may name a column is resolved here. Role columns from a file are parsed leniently. Model inputs are
never parsed.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import narrowed
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import codes, first_rows
from claimcard.data.coded import Coded, as_cells
from claimcard.data.column_types import TypedColumns
from claimcard.data.columns import Column
from claimcard.data.file_table import DEFAULT_INPUTS
from claimcard.data.original_values import OriginalValues
from claimcard.data.tables import PandasTable, Table, table_of

INTERSECTION_SEPARATOR = " & "
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")
EXTRA_INPUT = re.compile(r"\w+_(ids|mask)|pixel_values|bbox")
NON_INPUTS = ("special_tokens_mask", "word_ids", "label_ids")


@dataclass(frozen=True, eq=False)
class Source:
    """The table that inputs were selected from, retained because the model determines which columns it needs.

    The table is loaded on first use, so it is never loaded for a text model.

    Attributes:
        load: Returns every column that the model may receive. The label and id columns are excluded.
        optional: The columns that also have a role, as the concept or a subgroup.
        withheld: The names of the label and id columns.
        on_request: The columns that are passed only to a model that names them, such as a CSV file's row numbers.
        is_from_file: Whether claimcard chose the container, and column names may be spelled differently by the model.
        is_one_numeric_column: Whether the inputs are numeric texts, such as years, which are passed as numbers to a
            model without a tokenizer.
        text_error: Why the `text` or `image` column could not be used as the inputs. It is raised if the model does
            not accept a table.
    """

    load: Callable[[], TypedColumns]
    optional: tuple[Hashable, ...] = ()
    withheld: tuple[Hashable, ...] = ()
    on_request: tuple[Hashable, ...] = ()
    is_from_file: bool = False
    is_one_numeric_column: bool = False
    text_error: InputError | None = None

    @classmethod
    def of(cls, table: Table) -> "Source":
        return cls(lambda: TypedColumns(table))

    @cached_property
    def columns(self) -> TypedColumns:
        return self.load()

    @property
    def table(self) -> Table:
        return self.columns.table


class Selection(NamedTuple):
    """The selected input columns. `items` is a `Table`, or a list of texts, images, conversations or tokens."""

    items: Any
    names: list[str]
    source: Source
    notes: Sequence[str] = ()


class Roles:
    """Resolves the role arguments for inputs in any container. Each argument is a column name or a list of values.

    Call `inputs` last, because the inputs default to the columns that have no role.
    """

    def __init__(self, data: Any) -> None:
        self._data = data
        self._table = table_of(data)
        self.names: list[Any] = self._table.names if self._table is not None and self._table.has_names else []
        self.optional: list[Any] = []
        self.withheld: list[Any] = []
        self.concept_columns: list[str] = []
        self.merged: dict[str, dict[str, list[str]]] = {}

    @property
    def table(self) -> Table:
        if self._table is None or not self.names:
            raise InputError("Column names require a table with named columns. Pass the values instead.")
        return self._table

    def label(self, role: Any) -> Any:
        """Resolve the label. Its column is withheld from the model whether passed by name or as `frame["salary"]`."""
        if isinstance(name := getattr(role, "name", None), str) and name in self.names:
            self.withheld.append(name)
        return self._categories(self._withhold(role)) if isinstance(role, str) else role

    def ids(self, role: Any) -> Any:
        return self._ids(self._withhold(role)) if isinstance(role, str) else role

    def column(self, name: str) -> Sequence[Any]:
        """Return a column of ids, which may also be an input."""
        return self._ids(name)

    def title(self, name: str) -> Any:
        """Return the table's own spelling of a column's name."""
        return self._find(name)

    def has_role(self, name: str) -> bool:
        return self._find(name) in (*self.withheld, *self.optional)

    def outputs(self, name: str, as_text: bool) -> list[Any]:
        """Return a column of a system's outputs: floats and texts, or only texts, with None for an empty cell."""
        import pandas as pd

        check_rows(len(self.table), "the recorded outputs")
        cells: list[Any] = []
        for row, cell in enumerate(self._cells(name)):
            if not pd.api.types.is_scalar(cell):
                raise InputError(f"In row {row}, {name!r} holds several values. Use one value per cell.")
            is_empty = pd.isna(cell) or (isinstance(cell, str) and not cell.strip())
            is_number = isinstance(cell, Number | np.bool_) and not as_text
            cells.append(None if is_empty else float(cell) if is_number else str(cell))
        return cells

    def concept(self, role: Any, name: str, numeric: bool) -> tuple[Any, str]:
        """Return the concept's values and name. Several columns are combined into their intersections."""
        titles = self._concept_column_names(role)
        if not titles:
            own_name = getattr(role, "name", None)
            if isinstance(own_name, str) and self.names.count(own_name) == 1 and self._column_equals(own_name, role):
                self.concept_columns = [own_name.strip()]
            return role, own_name if name == "concept" and self.names and isinstance(own_name, str) else name
        if len(titles) > 1 and numeric:
            raise InputError("A numeric concept must be a single column. Name one, or omit numeric (--numeric).")
        self.optional += map(self._find, titles)
        self.concept_columns = [str(self._find(title)).strip() for title in titles]
        name = INTERSECTION_SEPARATOR.join(title.strip() for title in titles) if name == "concept" else name
        if len(titles) == 1:
            return self._numbers(titles[0]) if numeric else self._categories(titles[0]), name
        parts = {title: self._categories(title) for title in titles}
        return join_values([Column.of(title, parts[title], len(parts[title])).coded for title in titles]), name

    def by(self, role: Any) -> dict[str, Any]:
        named = role if isinstance(role, Mapping) else {title: title for title in as_name_list(role or ())}
        self.optional += [self._find(value) for value in named.values() if isinstance(value, str)]
        return {title: self._categories(value) if isinstance(value, str) else value for title, value in named.items()}

    def answers(self, role: Any) -> Any:
        # A row's answers are never a single string, so strings here must be column names.
        are_names = isinstance(role, str | list | tuple) and all(isinstance(value, str) for value in role)
        if not (self.names and are_names):
            return role
        return self._answers([self._withhold(title) for title in as_name_list(role)]) if role else None

    def spans(self, role: Any) -> Any:
        if not (self.names and isinstance(role, Mapping)):
            return role
        named = {name: self._withhold(value) for name, value in role.items() if isinstance(value, str)}
        return {name: self._spans(named[name]) if name in named else value for name, value in role.items()} or None

    def placebo(self, role: Any) -> Any:
        return self._selection([self._find(self._withhold(role))], named=True) if isinstance(role, str) else role

    def inputs(self, named: str | Sequence[str] | None = None) -> Any:
        """Select the named columns, or else the token columns, `text` and `image`, or all columns without a role.

        Return a `Selection`, or the inputs unchanged if they are not a table.
        """
        if not (self.names or named):
            return self._data if self._table is None else Selection(self._table, [], Source.of(self._table))
        if named:
            chosen = [self._find(name) for name in as_name_list(named)]
            if len(set(chosen)) < len(chosen):
                raise InputError("Name each input column once (--input).")
            return self._selection(chosen, named=True)
        unassigned = [
            name
            for name in self._available_columns()
            if name not in self.optional and name not in self._on_request_columns()
        ]
        chosen = self._tokens(unassigned) or [name for name in unassigned if self._is_default_input(name)] or unassigned
        if not chosen:
            raise InputError(
                "Every column has a role, so none is left as an input. Name the inputs with input= (--input)."
            )
        return self._selection(chosen, named=False)

    def _selection(self, chosen: list[Any], named: bool) -> Selection:
        source = self._source(chosen, named)
        names = [str(name).strip() for name in chosen]
        are_default = all(map(self._is_default_input, chosen))
        has_others = not named and len(self._available_columns()) > len({*chosen, *self.optional})
        try:
            items = self._items(chosen, may_be_two=named or are_default)
        except InputError as error:
            if not has_others:
                raise
            items = None  # A model that takes the whole table may accept an empty text.
            source = replace(source, text_error=error)
        if items is not None:
            return Selection(items, names, replace(source, is_one_numeric_column=self._is_one_numeric_column(chosen)))
        for problem in source.columns.problems.values() if named else ():
            raise problem
        table = source.table.without([*source.optional, *source.on_request])
        return Selection(table, [table.title(name) for name in table.names], source, self._notes(source))

    def _available_columns(self) -> list[Any]:
        return [name for name in self.names if name not in self.withheld]

    def _column_equals(self, name: str, values: Any) -> bool:
        """Whether a column contains exactly these values, as when they were passed as `frame.sex`."""
        return list(map(str, self._cells(name))) == list(map(str, values))

    def _withhold(self, name: str) -> str:
        self.withheld.append(self._find(name))
        return name

    def _concept_column_names(self, role: Any) -> list[str]:
        """Return the column names in `role`. A list with one entry per row holds values, not names."""
        if isinstance(role, str):
            return [role] if self.names else []
        is_short = self.names and isinstance(role, list | tuple) and 0 < len(role) < len(self.table)
        return list(role) if is_short and all(isinstance(item, str) for item in role) and role[0] in self.names else []

    # The methods below are for in-memory tables, with exact names and typed values. `FileRoles` overrides them.

    def _find(self, name: str) -> Any:
        return name if self._is_in_index(name) else self.names[self.table.position(name)]

    def _is_in_index(self, name: str) -> bool:
        table = self.table
        return isinstance(table, PandasTable) and name not in self.names and name in table.labels.names

    def _cells(self, name: str) -> list[Any]:
        if self._is_in_index(name):
            return list(self.table.labels.get_level_values(name).tolist())
        return list(self.table.cells(name))

    def _coded(self, name: str) -> Sequence[Any]:
        return self._cells(name) if self._is_in_index(name) else self.table.coded(name)

    _categories = _ids = _numbers = _coded
    _spans = _cells

    def _answers(self, titles: list[str]) -> list[Any]:
        """Read each row's answers from one column per answer, or from a single column of lists."""
        columns = list(map(self._cells, titles))
        for title, column in zip(titles, columns, strict=True):
            if "input_ids" not in self.names and any(isinstance(cell, Integral) for cell in column):
                raise InputError(
                    f"The answers in {title!r} are numbers, which could be texts or token ids. Convert them to "
                    "strings, such as ' 7', or pass token ids as a list, as in answers=[(7, 12), ...]."
                )
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def _is_default_input(self, name: Any) -> bool:
        return name in DEFAULT_INPUTS

    def _on_request_columns(self) -> tuple[Any, ...]:
        return ()

    def _is_one_numeric_column(self, chosen: list[Any]) -> bool:
        return False

    def _notes(self, source: Source) -> list[str]:
        return []

    def _tokens(self, unassigned: list[Any]) -> list[Any]:
        """Return the token columns. Raise an error instead of silently dropping a column such as `position_ids`."""
        tokens = [name for name in TOKEN_COLUMNS if name in unassigned] if "input_ids" in unassigned else []
        candidates = [
            name for name in unassigned if EXTRA_INPUT.fullmatch(str(name)) and name not in (*tokens, *NON_INPUTS)
        ]
        extra = [name for name in candidates if tokens and isinstance(self._cells(name)[0], list | np.ndarray)]
        if extra:
            raise InputError(
                f"The model may also take {listing(extra)}. Name all of its inputs: input={tokens + extra} if it "
                f"does, or input={tokens} if it does not."
            )
        return tokens

    def _source(self, chosen: list[Any], named: bool) -> Source:
        columns = TypedColumns(self.table.only(chosen) if named else self.table.without(self.withheld))
        optional = () if named else tuple(name for name in self.optional if name in self.names)
        return Source(lambda: columns, optional, tuple(self.withheld))

    def _items(self, chosen: list[Any], may_be_two: bool) -> list[Any] | None:
        """Return each row's tokens, text, image, conversation, or two texts or images. Return None for tabular data."""
        if "input_ids" in chosen and (len(chosen) > 1 or not may_be_two):
            rows = zip(*map(self._cells, chosen), strict=True)
            return [dict(zip(chosen, map(np.array, row), strict=True)) for row in rows]
        if len(chosen) > 1 + may_be_two:
            return None
        columns = list(map(self._cells, chosen))
        for name, column in zip(chosen, columns, strict=True):
            for row, cell in enumerate(column):
                if isinstance(cell, str) and not cell.strip():
                    raise InputError(f"Input {row} is an empty text. Fill it in, or remove the example.")
                if not isinstance(cell, str | list | tuple | np.ndarray | Path) and not hasattr(cell, "size"):
                    if self._is_default_input(name) and any(isinstance(other, str) for other in column):
                        raise InputError(f"{name!r} is missing in row {row}. Fill it in, or remove the row.")
                    return None
                if isinstance(cell, np.generic) and not isinstance(cell, str):
                    return None
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


class Origin(NamedTuple):
    """The table that examples came from, in which an audit may look up further columns.

    Attributes:
        rows, originals: For pairs that claimcard made, each member's row in the table, and the inputs of all its rows.
    """

    roles: Roles
    has_named_inputs: bool = False
    rows: Any = None
    originals: Any = None


class Resolved(NamedTuple):
    """The arguments of `Examples`, with every column name replaced by the column's values."""

    arguments: dict[str, Any]
    concept_columns: list[str]
    merged: dict[str, dict[str, list[str]]]
    notes: Sequence[str] = ()
    original_values: OriginalValues = OriginalValues()
    origin: Origin | None = None


def resolve(roles: Roles, input: Any = None, **raw: Any) -> Resolved:
    """Resolve the arguments of `Examples`. `raw` holds those that may name columns, plus `name` and `numeric`."""
    arguments = dict(raw)
    arguments["concept"], arguments["name"] = roles.concept(raw["concept"], raw["name"], raw["numeric"])
    resolvers = {"label": roles.label, "pair": roles.ids, "group": roles.ids, "by": roles.by}
    resolvers |= {"answers": roles.answers, "spans": roles.spans, "placebo": roles.placebo}
    for role, resolver in resolvers.items():
        arguments[role] = resolver(raw[role])
    arguments["inputs"] = roles.inputs(input)
    return Resolved(
        arguments, roles.concept_columns, roles.merged, origin=Origin(roles, bool(input)) if roles.names else None
    )


def join_values(columns: Sequence[Coded]) -> Coded:
    """Join each row's values from several columns into one value, such as `Female & Black`."""
    combination = np.zeros(len(columns[0]), dtype=np.intp)
    for column in columns:
        combination = codes(combination * len(column.entries) + column.codes)
    first = first_rows(combination)
    combinations = zip(*(column.take(first) for column in columns), strict=True)
    names = [INTERSECTION_SEPARATOR.join(map(str, values)) for values in combinations]
    return Coded(as_cells(names), narrowed(combination))


def as_name_list(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
