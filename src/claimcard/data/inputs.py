"""The model's inputs, in any accepted form, behind one way of taking rows."""

import hashlib
from collections.abc import Sequence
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
from claimcard.data import conversations, tabular
from claimcard.data.datasets import DatasetInputs
from claimcard.data.dicts import batch_of
from claimcard.data.frames import frame_columns, frame_inputs, frame_source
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
from claimcard.data.limits import check_rows
from claimcard.data.marks import Marks


@dataclass(frozen=True, eq=False)
class Inputs:
    """Rows of one kind. `items` is a tensor, a `DataFrame`, or else a sequence with one input for each row.

    Attributes:
        notes: What the card should say of how they were read.
        source: The table that they were taken from, whole, until a model has chosen its columns.
        was_array: Whether these numbers were given as NumPy's, so that a predictor should get them so.
        marks: Each row's own answers and spans, if they have any.
    """

    kind: Kind
    items: Any
    notes: tuple[str, ...] = ()
    source: tabular.Source | None = None
    was_array: bool = False
    marks: Sequence[Marks] | None = None

    @classmethod
    def of(cls, value: Any) -> "Inputs":
        """Accept any of the forms that `Examples` lists."""
        if isinstance(value, Inputs):
            return value
        if frame_columns(value) is not None:
            return cls.of_columns(frame_inputs(value), frame_source(value))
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
    def of_columns(cls, cells: Any, source: tabular.Source | None) -> "Inputs":
        """Some columns of a table: texts, images, tokens or numbers, or else a `DataFrame` that stays one."""
        if not tabular.is_frame(cells):
            return replace(cls.of(cells), source=source)
        check_rows(len(cells), "the inputs")
        if not len(cells):
            raise InputError("There are no inputs. Pass at least one example.")
        return cls("frame", cells.reset_index(drop=True), source=source)

    def holding(self, table: tabular.Frame) -> "Inputs":
        """Other rows with the same columns, in the form that these have."""
        if self.kind == "frame":
            return Inputs("frame", table.reset_index(drop=True))
        dtype = as_tensor(self.items[0]).dtype
        return Inputs("tensor", torch.tensor(table.to_numpy()).to(dtype), was_array=self.was_array)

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
            return [message["content"] for message in item]
        return [item] if isinstance(item, str) else list(item)

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Indices) -> Any:
        """A copy of these rows: a tensor, a `DataFrame`, a dict of tensors, or a list of texts or images."""
        if self.kind == "frame":
            return self.items.take(rows).reset_index(drop=True)
        if isinstance(self.items, Tensor):
            return self.items[torch.as_tensor(rows)].detach()
        items = [self.items[row] for row in rows.tolist()]
        if self.kind == "tensor":
            return torch.stack([as_tensor(item) for item in items]).detach()
        return batch_of(items) if self.kind == "dict" else items

    def table(self, rows: Indices) -> Floats | None:
        """These rows as `[rows, columns]`, if each input is a flat row of numbers."""
        if self.kind != "tensor" or (first := as_tensor(self.items[0])).ndim != 1:
            return None
        alike = isinstance(self.items, Tensor) or all(len(self.items[row]) == len(first) for row in rows)
        return to_floats(self.take(rows)) if alike else None

    def subset(self, rows: Indices) -> "Inputs":
        """These rows, with a `Dataset` still read on demand."""
        is_at_hand = self.kind == "frame" or isinstance(self.items, Tensor)
        items = self.take(rows) if is_at_hand else torch.utils.data.Subset(self.items, rows.tolist())
        return Inputs(self.kind, items, was_array=self.was_array, marks=self._marks_of(rows))

    def copied(self, rows: Indices) -> "Inputs":
        """These rows, with no tie to the others."""
        if self.kind == "frame" or isinstance(self.items, Tensor):
            return self.subset(rows)
        copies = self.of_the_same_kind([self.items[row] for row in rows.tolist()])
        return replace(copies, marks=self._marks_of(rows))

    def _marks_of(self, rows: Indices) -> list[Marks] | None:
        return None if self.marks is None else [self.marks[row] for row in rows.tolist()]

    def of_the_same_kind(self, items: Sequence[Any]) -> "Inputs":
        """Other rows, given one by one."""
        if self.kind == "tensor" and len({item.shape for item in items}) == 1:
            return Inputs("tensor", torch.stack([as_tensor(item) for item in items]), was_array=self.was_array)
        return Inputs(self.kind, list(items), was_array=self.was_array)

    def followed_by(self, other: "Inputs") -> "Inputs":
        """These rows, then those of `other`."""
        if other.kind != self.kind:
            raise InputError(f"Cannot mix {self.kind} inputs with {other.kind} inputs. Pass one kind only.")
        if self.has_answers != other.has_answers:
            raise InputError("Some of these inputs have answers of their own, and some have none. Give them to all.")
        parts = (self.items, other.items)
        if self.kind == "frame":
            import pandas as pd

            return Inputs(self.kind, pd.concat(parts, ignore_index=True))
        marks = None
        if self.marks or other.marks:
            marks = [*(self.marks or [Marks()] * len(self)), *(other.marks or [Marks()] * len(other))]
        are_alike = all(isinstance(part, Tensor) for part in parts) and self.items.shape[1:] == other.items.shape[1:]
        items: Any = torch.cat(parts) if are_alike else torch.utils.data.ConcatDataset(parts)
        return Inputs(self.kind, items, was_array=self.was_array, marks=marks)

    def digests(self) -> list[bytes]:
        """A hash of each row's content."""
        if self.kind == "frame":
            return tabular.row_digests(self.items)
        if isinstance(self.items, Tensor):
            return [hashlib.sha256(row).digest() for row in as_bytes(self.items).reshape(len(self), -1)]
        return [hashlib.sha256(content(self.items[row])).digest() for row in range(len(self))]

    def describe(self, row: int) -> str | None:
        """A row's cells, text or file name, if it has one."""
        if self.kind == "frame":
            return tabular.described(self.items, row)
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
