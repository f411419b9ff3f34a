"""`Rows`: model inputs of any kind, unchanged and in the user's own container, behind one interface."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import (
    Floats,
    Indices,
    concatenated,
    converted_like,
    is_array,
    is_floating,
    is_tensor,
    to_floats,
    to_numpy,
)
from claimcard.core.errors import InputError
from claimcard.data import features
from claimcard.data.annotations import Marks
from claimcard.data.coded import Cells
from claimcard.data.datasets import Concatenation, DatasetInputs, Subset, collate_rows, is_dataset
from claimcard.data.items import (
    Kind,
    as_bytes,
    as_numbers,
    as_rows,
    common_kind,
    content_bytes,
    depth_notes,
    kind_of,
    message_text,
    transcript,
    validate_conversation,
    with_image_paths,
)
from claimcard.data.roles import Roles, Selection, Source
from claimcard.data.tables import ArrayTable, Digests, Table, as_digests, keys_of


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs of one kind. `items` is an array, a tensor, a `Table`, or a sequence with one input per row.

    Attributes:
        notes: Notes for the card on how the inputs were read.
        source: The full table that the inputs came from, retained until the model's columns are selected.
        was_array: Whether numeric inputs were passed without PyTorch, so that batches are NumPy arrays, not tensors.
        marks: Each row's answers and spans, if any.
        names: The names of the columns that the inputs came from, if any.
    """

    kind: Kind
    items: Any
    notes: tuple[str, ...] = ()
    source: Source | None = None
    was_array: bool = False
    marks: Sequence[Marks] | None = None
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, value: Any) -> "Rows":
        """Build rows from any form of inputs that `Examples` accepts."""
        if isinstance(value, Rows):
            return value
        if not isinstance(value, Selection):
            value = Roles(value).inputs()
        if isinstance(value, Selection):
            rows = cls.of_table(value.items) if isinstance(value.items, Table) else cls.of(value.items)
            return replace(rows, notes=(*value.notes, *rows.notes), source=value.source, names=tuple(value.names))
        items = as_rows(value)
        if isinstance(items, list):
            items = with_image_paths(items)
            kind = common_kind(items)
            if kind == "conversation":
                items = [validate_conversation(item, f"input {row}") for row, item in enumerate(items)]
        else:
            # A tensor's rows are uniform and a `Dataset` is loaded lazily, so check only the first row.
            kind = kind_of(items[0], 0)
        notes = items.notes() if isinstance(items, DatasetInputs) else []
        was_array = kind in ("tensor", "dict") and not (is_dataset(value) or _holds_tensors(items[0]))
        return cls(kind, items, (*notes, *depth_notes(kind, items)), was_array=was_array)

    @classmethod
    def of_table(cls, table: Table) -> "Rows":
        """Build rows in which every column of the table is an input."""
        return cls("table", table, names=tuple(map(table.title, table.names)) if table.has_names else ())

    def as_table(self) -> Table | None:
        """Return the rows as a table, or None unless they are a table or numeric vectors of equal length."""
        if self.kind == "table":
            return self.items
        if not self._is_flat(self.rows):
            return None
        numbers = to_numpy(self.batch(self.rows))
        return ArrayTable(numbers, self.names if len(self.names) == numbers.shape[1] else ())

    def _is_flat(self, rows: Indices) -> bool:
        if self.kind != "tensor" or (first := self.items[0]).ndim != 1:
            return False
        return is_array(self.items) or all(len(self.items[row]) == len(first) for row in rows)

    def with_table(self, table: Table) -> "Rows":
        """Convert a table with the columns of `as_table` back to rows of this kind and container."""
        if self.kind == "table":
            return self._with_items(table)
        template = self._stack([self.items[0]])
        items = converted_like(table.native, template) if is_floating(template) else self._to_input_type(table.native)
        return self._with_items(items)

    def with_values(self, column: Hashable, values: Sequence[Any] | Cells) -> "Rows":
        """Return a copy with one column's values replaced."""
        table = self.as_table()
        assert table is not None
        return self.with_table(table.with_values(column, values))

    @property
    def rows(self) -> Indices:
        return np.arange(len(self))

    @property
    def is_text(self) -> bool:
        """Whether the rows contain only text."""
        return self.kind in ("text", "text pair", "conversation")

    @property
    def has_answers(self) -> bool:
        return bool(self.marks and self.marks[0].answers)

    @property
    def span_names(self) -> list[str]:
        return list(self.marks[0].spans) if self.marks else []

    def parts(self, row: int) -> list[str]:
        """Return a row's texts: a single text, both texts of a text pair, or one for each message."""
        item = self.items[row]
        if self.kind == "conversation":
            return [message_text(message["content"]) for message in item]
        return [item] if isinstance(item, str) else list(item)

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, rows: Indices) -> Any:
        """Return a copy of these rows as an array, a tensor, a dict of either, a table's own container, or a list."""
        if self.kind == "table":
            return self.items.take(rows).native
        if is_tensor(self.items):
            return self.items[optional.torch().as_tensor(rows)].detach()
        if is_array(self.items):
            return self.items[rows]
        items = [self.items[row] for row in rows.tolist()]
        if self.kind == "tensor":
            return self._stack(items)
        return collate_rows(items, as_arrays=self.was_array) if self.kind == "dict" else items

    def _to_input_type(self, value: Any) -> Any:
        """Convert numbers to an array or a tensor, to match the type of the original inputs."""
        numbers = as_numbers(value)
        return to_numpy(numbers) if self.was_array else optional.torch().as_tensor(numbers).detach()

    def _stack(self, items: Sequence[Any]) -> Any:
        parts = list(map(self._to_input_type, items))
        return np.stack(parts) if self.was_array else optional.torch().stack(parts)

    def table(self, rows: Indices) -> Floats | None:
        """Return these rows as a `[rows, columns]` array, or None unless they are numeric vectors of equal length."""
        return to_floats(self.batch(rows)) if self._is_flat(rows) else None

    def take(self, rows: Indices) -> "Rows":
        """Select rows. A `Dataset` is still loaded lazily."""
        if self.kind == "table":
            items = self.items.take(rows)
        elif is_array(self.items):
            items = self.batch(rows)
        else:
            items = Subset(self.items, rows.tolist())
        return self._with_items(items, self._take_marks(rows))

    def _with_items(self, items: Any, marks: Sequence[Marks] | None = None) -> "Rows":
        return Rows(self.kind, items, was_array=self.was_array, marks=marks, names=self.names)

    def copied(self, rows: Indices) -> "Rows":
        """Select rows and load them, so that the result holds no reference to the remaining rows."""
        if self.kind == "table":
            return self._with_items(self.items.take(rows).loaded(), self._take_marks(rows))
        if is_array(self.items):
            return self.take(rows)
        copies = self.from_items([self.items[row] for row in rows.tolist()])
        return replace(copies, marks=self._take_marks(rows))

    def _take_marks(self, rows: Indices) -> list[Marks] | None:
        return None if self.marks is None else [self.marks[row] for row in rows.tolist()]

    def from_items(self, items: Sequence[Any]) -> "Rows":
        """Build rows of the same kind from a sequence of individual inputs."""
        if self.kind == "tensor" and len({item.shape for item in items}) == 1:
            return self._with_items(self._stack(items))
        return self._with_items(list(items))

    def followed_by(self, other: "Rows") -> "Rows":
        """Concatenate these rows with `other`."""
        if other.kind != self.kind:
            raise InputError(f"Cannot mix {self.kind} inputs with {other.kind} inputs. Pass one kind only.")
        if self.has_answers != other.has_answers:
            raise InputError("Only some of these inputs have their own answers. Give answers for all of them.")
        parts = (self.items, other.items)
        if self.kind == "table":
            return self._with_items(self.items.concat(other.items))
        marks = None
        if self.marks or other.marks:
            marks = [*(self.marks or [Marks()] * len(self)), *(other.marks or [Marks()] * len(other))]
        same_shape = all(map(is_array, parts)) and self.items.shape[1:] == other.items.shape[1:]
        items = concatenated([self.items, self._to_input_type(other.items)]) if same_shape else Concatenation(*parts)
        return self._with_items(items, marks)

    def digests(self) -> list[bytes]:
        """Return a hash of each row's content."""
        if self.kind == "table":
            return self.items.digests().tolist()
        if is_array(self.items):
            return [hashlib.sha256(row).digest() for row in as_bytes(self.items).reshape(len(self), -1)]
        return [hashlib.sha256(content_bytes(self.items[row])).digest() for row in range(len(self))]

    def digest_array(self) -> Digests:
        """Return `digests` as one array."""
        return self.items.digests() if self.kind == "table" else as_digests(self.digests())

    def keys(self, rows: Indices | None = None) -> Indices:
        """Return the start of these rows' digests as integers, which are equal for rows with the same content."""
        if self.kind == "table":
            return self.items.keys if rows is None else self.items.keys[rows]
        return keys_of((self if rows is None else self.take(rows)).digest_array())

    def describe(self, row: int) -> str | None:
        """Return a row's cells, text or file name for display, or None if it has none."""
        if self.kind == "table":
            return features.describe_row(self.items, row)
        if self.kind in ("tensor", "dict"):
            return None
        item = self.items[row]
        if self.kind == "conversation":
            return transcript(item)
        parts = item if isinstance(item, tuple) else [item]
        names = []
        for part in parts:
            if isinstance(part, str):
                names.append(part)
            elif isinstance(part, PathLike):
                names.append(Path(part).name)
        return " | ".join(names) or None


def _holds_tensors(item: Any) -> bool:
    return any(map(_holds_tensors, item.values())) if isinstance(item, Mapping) else is_tensor(item)
