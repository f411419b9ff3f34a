"""The model's inputs, exactly as the user gave them and in their own container, behind one way of taking rows."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.data import conversations, features
from claimcard.data.datasets import DatasetInputs
from claimcard.data.dicts import batch_of
from claimcard.data.items import (
    Kind,
    as_bytes,
    as_rows,
    as_tensor,
    common_kind,
    content,
    depth_notes,
    kind_of,
    with_image_paths,
)
from claimcard.data.marks import Marks
from claimcard.data.roles import Roles, Selection
from claimcard.data.sources import Source
from claimcard.data.tables import ArrayTable, Cells, Table


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows of one kind. `items` is a tensor, a `Table`, or else a sequence with one input for each row.

    Attributes:
        notes: What the card should say of how they were read.
        source: The table that they were taken from, whole, until a model has chosen its columns.
        was_array: Whether these numbers were given as NumPy's, so that a predictor should get them so.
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
                items = [conversations.checked(item, f"input {row}") for row, item in enumerate(items)]
        else:
            # A tensor's rows are alike, and a `Dataset` is read on demand, so the first row speaks for all.
            kind = kind_of(items[0], 0)
        notes = items.notes() if isinstance(items, DatasetInputs) else []
        given_first = value[0] if isinstance(value, list | tuple) else value
        was_array = kind == "tensor" and not isinstance(given_first, Tensor | Dataset)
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
        numbers = self.batch(self.rows).cpu()
        numbers = numbers.float() if numbers.dtype == torch.bfloat16 else numbers
        return ArrayTable(numbers.numpy(), self.names if len(self.names) == numbers.shape[1] else ())

    def _is_flat(self, rows: Indices) -> bool:
        if self.kind != "tensor" or (first := as_tensor(self.items[0])).ndim != 1:
            return False
        return isinstance(self.items, Tensor) or all(len(self.items[row]) == len(first) for row in rows)

    def holding(self, table: Table) -> "Rows":
        """Other rows with the columns of `as_table`, in the form that these have."""
        if self.kind == "table":
            return self._like(table)
        numbers = torch.tensor(table.native)
        own = as_tensor(self.items[0])
        return self._like(numbers.to(own.dtype) if own.is_floating_point() else numbers)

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
            return [conversations.text_of(message["content"]) for message in item]
        return [item] if isinstance(item, str) else list(item)

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, rows: Indices) -> Any:
        """A copy of these rows: a tensor, a table's own container, a dict of tensors, or a list of texts or images."""
        if self.kind == "table":
            return self.items.take(rows).native
        if isinstance(self.items, Tensor):
            return self.items[torch.as_tensor(rows)].detach()
        items = [self.items[row] for row in rows.tolist()]
        if self.kind == "tensor":
            return torch.stack([as_tensor(item) for item in items]).detach()
        return batch_of(items) if self.kind == "dict" else items

    def table(self, rows: Indices) -> Floats | None:
        """These rows as `[rows, columns]`, if each input is a flat row of numbers."""
        return to_floats(self.batch(rows)) if self._is_flat(rows) else None

    def take(self, rows: Indices) -> "Rows":
        """These rows, with a `Dataset` still read on demand."""
        if self.kind == "table":
            items = self.items.take(rows)
        elif isinstance(self.items, Tensor):
            items = self.batch(rows)
        else:
            items = torch.utils.data.Subset(self.items, rows.tolist())
        return self._like(items, self._marks_of(rows))

    def _like(self, items: Any, marks: Sequence[Marks] | None = None) -> "Rows":
        return Rows(self.kind, items, was_array=self.was_array, marks=marks, names=self.names)

    def copied(self, rows: Indices) -> "Rows":
        """These rows, with no tie to the others."""
        if self.kind == "table" or isinstance(self.items, Tensor):
            return self.take(rows)
        copies = self.of_the_same_kind([self.items[row] for row in rows.tolist()])
        return replace(copies, marks=self._marks_of(rows))

    def _marks_of(self, rows: Indices) -> list[Marks] | None:
        return None if self.marks is None else [self.marks[row] for row in rows.tolist()]

    def of_the_same_kind(self, items: Sequence[Any]) -> "Rows":
        """Other rows, given one by one."""
        if self.kind == "tensor" and len({item.shape for item in items}) == 1:
            return self._like(torch.stack([as_tensor(item) for item in items]))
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
        are_alike = all(isinstance(part, Tensor) for part in parts) and self.items.shape[1:] == other.items.shape[1:]
        items: Any = torch.cat(parts) if are_alike else torch.utils.data.ConcatDataset(parts)
        return self._like(items, marks)

    def digests(self) -> list[bytes]:
        """A hash of each row's content."""
        if self.kind == "table":
            return list(self.items.digests())
        if isinstance(self.items, Tensor):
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
            return conversations.transcript(item)
        parts = item if isinstance(item, tuple) else [item]
        names = []
        for part in parts:
            if isinstance(part, str):
                names.append(part)
            elif isinstance(part, PathLike):
                names.append(Path(part).name)
        return " | ".join(names) or None
