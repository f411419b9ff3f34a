"""Which columns of a table or a file are the model's inputs, and which have a role: concept, label, pair or group.

Every argument that may name a column is resolved here. A file's role columns are parsed tolerantly. Model inputs are
never parsed.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.errors import InputError, listing
from claimcard.core.record import Value
from claimcard.data.column_types import TypedColumns
from claimcard.data.columns import Column
from claimcard.data.file_table import USUAL_INPUTS
from claimcard.data.tables import PandasTable, Table, table_of

# MERGED: The table that some inputs were taken from. Only the model can tell which of its columns it takes.


@dataclass(frozen=True, eq=False)
class Source:
    """Loaded when it is first needed, which for a model of texts is never.

    Attributes:
        load: Gives every column that the model may have. The label and the ids are never among them.
        optional: The columns that also have a role, as the concept or a named group.
        withheld: The names of the label's and the ids' columns.
        on_request: The columns that only a model that names them is given, such as a CSV file's row numbers.
        is_from_a_file: Whether the titles may be spelled otherwise than the model's, and the container is ours.
        is_one_numeric_column: Whether the inputs are texts such as years, which a model without a tokenizer takes as
            numbers.
        text_problem: Why the column `text` or `image` is not the inputs, which a model that takes no table is told.
    """

    load: Callable[[], TypedColumns]
    optional: tuple[Hashable, ...] = ()
    withheld: tuple[Hashable, ...] = ()
    on_request: tuple[Hashable, ...] = ()
    is_from_a_file: bool = False
    is_one_numeric_column: bool = False
    text_problem: InputError | None = None

    @classmethod
    def of(cls, table: Table) -> "Source":
        return cls(lambda: TypedColumns(table))

    @cached_property
    def columns(self) -> TypedColumns:
        return self.load()

    @property
    def table(self) -> Table:
        return self.columns.table


JOINER = " & "
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")
FURTHER_INPUT = re.compile(r"\w+_(ids|mask)|pixel_values|bbox")
NO_INPUTS = ("special_tokens_mask", "word_ids", "label_ids")


class Selection(NamedTuple):
    """The inputs among some columns. `items` is a `Table`, or else a list of texts, images, conversations or tokens."""

    items: Any
    names: list[str]
    source: Source
    notes: Sequence[str] = ()


class Roles:
    """Resolves the arguments that go with inputs in any container. Each is a column's name, or the values themselves.

    Ask for the roles first and for `inputs` last, since the inputs are by default the columns that are left.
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
            raise InputError("Only a table with named columns has columns to name. Pass the values themselves.")
        return self._table

    def label(self, role: Any) -> Any:
        """A label that is given as `frame["salary"]` is kept from the model as surely as one that is named."""
        if isinstance(name := getattr(role, "name", None), str) and name in self.names:
            self.withheld.append(name)
        return self._categories(self._withhold(role)) if isinstance(role, str) else role

    def ids(self, role: Any) -> Any:
        return self._ids(self._withhold(role)) if isinstance(role, str) else role

    def concept(self, role: Any, name: str, numeric: bool) -> tuple[Any, str]:
        """The concept's values, and what to call it. Several columns give their intersections."""
        titles = self._concept_titles(role)
        if not titles:
            own_name = getattr(role, "name", None)
            if isinstance(own_name, str) and self.names.count(own_name) == 1 and self._holds(own_name, role):
                self.concept_columns = [own_name.strip()]
            return role, own_name if name == "concept" and self.names and isinstance(own_name, str) else name
        if len(titles) > 1 and numeric:
            raise InputError("A numeric concept is one column. Name one, or leave out numeric (--numeric).")
        self.optional += map(self._find, titles)
        self.concept_columns = [str(self._find(title)).strip() for title in titles]
        name = JOINER.join(title.strip() for title in titles) if name == "concept" else name
        if len(titles) == 1:
            return self._numbers(titles[0]) if numeric else self._categories(titles[0]), name
        parts = [self._categories(title) for title in titles]
        for title, part in zip(titles, parts, strict=True):
            Column.of(title, part, len(part))  # A missing value is refused before it could become a text.
        return combined(parts), name

    def by(self, role: Any) -> dict[str, Any]:
        named = role if isinstance(role, Mapping) else {title: title for title in listed(role or ())}
        self.optional += [self._find(each) for each in named.values() if isinstance(each, str)]
        return {title: self._categories(each) if isinstance(each, str) else each for title, each in named.items()}

    def answers(self, role: Any) -> Any:
        # One row's answers are never a single text, so texts here can only name columns.
        are_names = isinstance(role, str | list | tuple) and all(isinstance(each, str) for each in role)
        if not (self.names and are_names):
            return role
        return self._answers([self._withhold(title) for title in listed(role)]) if role else None

    def spans(self, role: Any) -> Any:
        if not (self.names and isinstance(role, Mapping)):
            return role
        named = {name: self._withhold(each) for name, each in role.items() if isinstance(each, str)}
        return {name: self._spans(named[name]) if name in named else each for name, each in role.items()} or None

    def placebo(self, role: Any) -> Any:
        return self._selection([self._find(self._withhold(role))], named=True) if isinstance(role, str) else role

    def inputs(self, named: str | Sequence[str] | None = None) -> Any:
        """A `Selection`: the named columns, or else tokens, or `text` and `image`, or all that have no other role.

        Inputs that have no named columns are returned as they are.
        """
        if not (self.names or named):
            return self._data if self._table is None else Selection(self._table, [], Source.of(self._table))
        if named:
            chosen = [self._find(name) for name in listed(named)]
            if len(set(chosen)) < len(chosen):
                raise InputError("Name each input column once (--input).")
            return self._selection(chosen, named=True)
        free = [name for name in self._offered() if name not in self.optional and name not in self._on_request()]
        chosen = self._tokens(free) or [name for name in free if self._is_usual(name)] or free
        if not chosen:
            raise InputError("Every column has a role, so none is left as an input. Name them with input= (--input).")
        return self._selection(chosen, named=False)

    def _selection(self, chosen: list[Any], named: bool) -> Selection:
        source = self._source(chosen, named)
        names = [str(name).strip() for name in chosen]
        are_usual = all(map(self._is_usual, chosen))
        has_others = not named and len(self._offered()) > len({*chosen, *self.optional})
        try:
            items = self._items(chosen, may_be_two=named or are_usual)
        except InputError as error:
            if not has_others:
                raise
            items = None  # A model of the whole table may well take an empty text.
            source = replace(source, text_problem=error)
        if items is not None:
            return Selection(items, names, replace(source, is_one_numeric_column=self._is_one_numeric_column(chosen)))
        for problem in source.columns.problems.values() if named else ():
            raise problem
        table = source.table.without([*source.optional, *source.on_request])
        return Selection(table, [table.title(name) for name in table.names], source, self._notes(source))

    def _offered(self) -> list[Any]:
        return [name for name in self.names if name not in self.withheld]

    def _holds(self, name: str, values: Any) -> bool:
        """Whether a column has these very values, as it has those of `frame.sex`."""
        return list(map(str, self._cells(name))) == list(map(str, values))

    def _withhold(self, name: str) -> str:
        self.withheld.append(self._find(name))
        return name

    def _concept_titles(self, role: Any) -> list[str]:
        """A list with a cell for each row holds values, and no names."""
        if isinstance(role, str):
            return [role] if self.names else []
        is_short = self.names and isinstance(role, list | tuple) and 0 < len(role) < len(self.table)
        return list(role) if is_short and all(isinstance(each, str) for each in role) and role[0] in self.names else []

    # What follows is particular to a table in memory, whose names match exactly and whose values have their types.

    def _find(self, name: str) -> Any:
        return name if self._is_in_index(name) else self.names[self.table.position(name)]

    def _is_in_index(self, name: str) -> bool:
        table = self.table
        return isinstance(table, PandasTable) and name not in self.names and name in table.native.index.names

    def _cells(self, name: str) -> list[Any]:
        if self._is_in_index(name):
            return list(self.table.native.index.get_level_values(name).tolist())
        return list(self.table.cells(name))

    _categories = _ids = _numbers = _spans = _cells

    def _answers(self, titles: list[str]) -> list[Any]:
        """From a column for each answer, or from one column that holds lists."""
        columns = list(map(self._cells, titles))
        for title, column in zip(titles, columns, strict=True):
            if "input_ids" not in self.names and any(isinstance(cell, Integral) for cell in column):
                raise InputError(
                    f"The answers in {title!r} are numbers, which could be texts or token ids. Make them texts, such "
                    "as ' 7', or pass token ids as a list, as in answers=[(7, 12), ...]."
                )
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def _is_usual(self, name: Any) -> bool:
        return name in USUAL_INPUTS

    def _on_request(self) -> tuple[Any, ...]:
        return ()

    def _is_one_numeric_column(self, chosen: list[Any]) -> bool:
        return False

    def _notes(self, source: Source) -> list[str]:
        return []

    def _tokens(self, free: list[Any]) -> list[Any]:
        """A column such as `position_ids` or `pixel_values` must not be left out in silence."""
        tokens = [name for name in TOKEN_COLUMNS if name in free] if "input_ids" in free else []
        suspects = [name for name in free if FURTHER_INPUT.fullmatch(str(name)) and name not in (*tokens, *NO_INPUTS)]
        further = [name for name in suspects if tokens and isinstance(self._cells(name)[0], list | np.ndarray)]
        if further:
            raise InputError(
                f"The model may also take {listing(further)}. Name all of its inputs: input={tokens + further} if it "
                f"does, or input={tokens} if it does not."
            )
        return tokens

    def _source(self, chosen: list[Any], named: bool) -> Source:
        columns = TypedColumns(self.table.only(chosen) if named else self.table.without(self.withheld))
        optional = () if named else tuple(name for name in self.optional if name in self.names)
        return Source(lambda: columns, optional, tuple(self.withheld))

    def _items(self, chosen: list[Any], may_be_two: bool) -> list[Any] | None:
        """Each row's tokens, text, image or conversation, or two texts or images. None if the columns are a table."""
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
                    if self._is_usual(name) and any(isinstance(other, str) for other in column):
                        raise InputError(f"{name!r} is missing in row {row}. Fill it in, or remove the row.")
                    return None
                if isinstance(cell, np.generic) and not isinstance(cell, str):
                    return None
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


class Resolved(NamedTuple):
    """The arguments of `Examples`, with values in place of every column's name."""

    arguments: dict[str, Any]
    concept_columns: list[str]
    merged: dict[str, dict[str, list[str]]]
    notes: Sequence[str] = ()
    original_values: Mapping[str, Value] = {}  # By pair id: the concept's value before a column swap.


def resolve(roles: Roles, input: Any = None, **given: Any) -> Resolved:
    """`given` holds the arguments of `Examples` that may name columns, and `name` and `numeric`."""
    arguments = dict(given)
    arguments["concept"], arguments["name"] = roles.concept(given["concept"], given["name"], given["numeric"])
    resolvers = {"label": roles.label, "pair": roles.ids, "group": roles.ids, "by": roles.by}
    resolvers |= {"answers": roles.answers, "spans": roles.spans, "placebo": roles.placebo}
    for role, resolver in resolvers.items():
        arguments[role] = resolver(given[role])
    arguments["inputs"] = roles.inputs(input)
    return Resolved(arguments, roles.concept_columns, roles.merged)


def combined(columns: Sequence[Sequence[Any]]) -> list[str]:
    """Each row's values in several columns as one value, such as `Female & Black`."""
    return [JOINER.join(map(str, values)) for values in zip(*columns, strict=True)]


def listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
