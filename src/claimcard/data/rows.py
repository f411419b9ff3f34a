"""The model's inputs, exactly as the user gave them and in their own container, behind one way of taking rows."""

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
from claimcard.data.datasets import Concatenation, DatasetInputs, Subset, batch_of, is_dataset
from claimcard.data.items import (
    Kind,
    as_bytes,
    as_numbers,
    as_rows,
    checked_conversation,
    common_kind,
    content,
    depth_notes,
    kind_of,
    text_of,
    transcript,
    with_image_paths,
)
from claimcard.data.roles import Roles, Selection, Source
from claimcard.data.tables import ArrayTable, Cells, Table


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of one kind. `items` is an array, a tensor, a `Table`, or else a sequence with one input for each row.

    Attributes:
        notes: What the card should say of how they were read.
        source: The table that they were taken from, whole, until a model has chosen its columns.
        was_array: Whether these numbers came without PyTorch, so that a batch of them is a NumPy array, not a tensor.
        marks: Each row's own answers and spans, if they have any.
        names: The columns that they were taken from, if those had names.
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
        """Accept any of the forms that `Examples` lists."""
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
                items = [checked_conversation(item, f"input {row}") for row, item in enumerate(items)]
        else:
            # A tensor's rows are alike, and a `Dataset` is read on demand, so the first row speaks for all.
            kind = kind_of(items[0], 0)
        notes = items.notes() if isinstance(items, DatasetInputs) else []
        was_array = kind in ("tensor", "dict") and not (is_dataset(value) or _holds_tensors(items[0]))
        return cls(kind, items, (*notes, *depth_notes(kind, items)), was_array=was_array)

    @classmethod
    def of_table(cls, table: Table) -> "Rows":
        """Rows whose every column is an input."""
        return cls("table", table, names=tuple(map(table.title, table.names)) if table.has_names else ())

    def as_table(self) -> Table | None:
        """The rows as a table, if they are one or if each is a flat row of numbers."""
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

    def holding(self, table: Table) -> "Rows":
        """Other rows with the columns of `as_table`, in the form that these have."""
        if self.kind == "table":
            return self._like(table)
        own = self._stacked([self.items[0]])
        return self._like(converted_like(table.native, own) if is_floating(own) else self._in_own_type(table.native))

    def with_values(self, column: Hashable, values: Sequence[Any] | Cells) -> "Rows":
        """A copy with other values in one column, and all else as it is."""
        table = self.as_table()
        assert table is not None
        return self.holding(table.with_values(column, values))

    @property
    def rows(self) -> Indices:
        return np.arange(len(self))

    @property
    def is_text(self) -> bool:
        """Whether a row is nothing but text."""
        return self.kind in ("text", "text pair", "conversation")

    @property
    def has_answers(self) -> bool:
        return bool(self.marks and self.marks[0].answers)

    @property
    def span_names(self) -> list[str]:
        return list(self.marks[0].spans) if self.marks else []

    def parts(self, row: int) -> list[str]:
        """A row's texts: its one text, its two, or each message's."""
        item = self.items[row]
        if self.kind == "conversation":
            return [text_of(message["content"]) for message in item]
        return [item] if isinstance(item, str) else list(item)

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, rows: Indices) -> Any:
        """A copy of these rows: an array or tensor, a dict of those, a table's own container, or a list."""
        if self.kind == "table":
            return self.items.take(rows).native
        if is_tensor(self.items):
            return self.items[optional.torch().as_tensor(rows)].detach()
        if is_array(self.items):
            return self.items[rows]
        items = [self.items[row] for row in rows.tolist()]
        if self.kind == "tensor":
            return self._stacked(items)
        return batch_of(items, as_arrays=self.was_array) if self.kind == "dict" else items

    def _in_own_type(self, value: Any) -> Any:
        """Numbers as an array or as a tensor, whichever these rows were given as."""
        numbers = as_numbers(value)
        return to_numpy(numbers) if self.was_array else optional.torch().as_tensor(numbers).detach()

    def _stacked(self, items: Sequence[Any]) -> Any:
        parts = list(map(self._in_own_type, items))
        return np.stack(parts) if self.was_array else optional.torch().stack(parts)

    def table(self, rows: Indices) -> Floats | None:
        """These rows as `[rows, columns]`, if each input is a flat row of numbers."""
        return to_floats(self.batch(rows)) if self._is_flat(rows) else None

    def take(self, rows: Indices) -> "Rows":
        """These rows, with a `Dataset` still read on demand."""
        if self.kind == "table":
            items = self.items.take(rows)
        elif is_array(self.items):
            items = self.batch(rows)
        else:
            items = Subset(self.items, rows.tolist())
        return self._like(items, self._marks_of(rows))

    def _like(self, items: Any, marks: Sequence[Marks] | None = None) -> "Rows":
        return Rows(self.kind, items, was_array=self.was_array, marks=marks, names=self.names)

    def copied(self, rows: Indices) -> "Rows":
        """These rows, with no tie to the others."""
        if self.kind == "table" or is_array(self.items):
            return self.take(rows)
        copies = self.of_the_same_kind([self.items[row] for row in rows.tolist()])
        return replace(copies, marks=self._marks_of(rows))

    def _marks_of(self, rows: Indices) -> list[Marks] | None:
        return None if self.marks is None else [self.marks[row] for row in rows.tolist()]

    def of_the_same_kind(self, items: Sequence[Any]) -> "Rows":
        """Other rows, given one by one."""
        if self.kind == "tensor" and len({item.shape for item in items}) == 1:
            return self._like(self._stacked(items))
        return self._like(list(items))

    def followed_by(self, other: "Rows") -> "Rows":
        """These rows, then those of `other`."""
        if other.kind != self.kind:
            raise InputError(f"Cannot mix {self.kind} inputs with {other.kind} inputs. Pass one kind only.")
        if self.has_answers != other.has_answers:
            raise InputError("Some of these inputs have answers of their own, and some have none. Give them to all.")
        parts = (self.items, other.items)
        if self.kind == "table":
            return self._like(self.items.concat(other.items))
        marks = None
        if self.marks or other.marks:
            marks = [*(self.marks or [Marks()] * len(self)), *(other.marks or [Marks()] * len(other))]
        are_alike = all(map(is_array, parts)) and self.items.shape[1:] == other.items.shape[1:]
        items = concatenated([self.items, self._in_own_type(other.items)]) if are_alike else Concatenation(*parts)
        return self._like(items, marks)

    def digests(self) -> list[bytes]:
        """A hash of each row's content."""
        if self.kind == "table":
            return list(self.items.digests())
        if is_array(self.items):
            return [hashlib.sha256(row).digest() for row in as_bytes(self.items).reshape(len(self), -1)]
        return [hashlib.sha256(content(self.items[row])).digest() for row in range(len(self))]

    def describe(self, row: int) -> str | None:
        """A row's cells, text or file name, if it has one."""
        if self.kind == "table":
            return features.described(self.items, row)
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
