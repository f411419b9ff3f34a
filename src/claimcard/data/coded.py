"""`Coded`: a column of cells stored as an array of codes, so that work on a repeated cell is done once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, TypeAlias

import numpy as np

from claimcard.core.arrays import Flags, Indices, Narrow, narrowed, slices

Cells: TypeAlias = np.ndarray[Any, np.dtype[np.object_]]


def as_cells(values: Sequence[Any] | Cells) -> Cells:
    """Return a one-dimensional object array, even if the values are lists."""
    return np.fromiter(values, dtype=object, count=len(values))


@dataclass(frozen=True, eq=False)
class Coded(Sequence[Any]):
    """A read-only sequence in which row `i` is `entries[codes[i]]`.

    `entries` is a NumPy, pandas or Arrow array. An entry may be repeated or unused.
    """

    entries: Any
    codes: Narrow

    @classmethod
    def of(cls, cells: Any) -> "Coded":
        """Encode cells without changing any. Only identical cells share an entry, so `1`, `1.0` and `True` do not."""
        if isinstance(cells, Coded):
            return cells
        dtype = getattr(cells, "dtype", None)
        is_pandas = hasattr(cells, "factorize")
        is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf" and cells.ndim == 1
        if is_numeric and not isinstance(cells, np.ma.MaskedArray):
            return cls.listed(np.array(cells))
        if is_pandas and str(dtype).startswith(("category", "str", "large_string")):
            codes, entries = cells.factorize(use_na_sentinel=False)
            return cls(as_cells(entries.tolist()), narrowed(codes))
        items = cells.tolist() if hasattr(cells, "tolist") else cells
        if set(map(type, items)) not in ({str}, {int}, {bool}):
            return cls.listed(as_cells(items))
        code_of: dict[Any, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_of.__getitem__, items), dtype=np.intp, count=len(items))
        return cls(as_cells(list(code_of)), narrowed(codes))

    @classmethod
    def listed(cls, entries: Any) -> "Coded":
        """Give every row an entry of its own."""
        return cls(entries, narrowed(np.arange(len(entries))))

    @classmethod
    def joined(cls, parts: Sequence["Coded"]) -> "Coded":
        """Concatenate sequences of Python objects."""
        entries = cls.of(list(chain.from_iterable(part.entries.tolist() for part in parts)))
        starts = np.cumsum([0, *(len(part.entries) for part in parts)])
        codes = [entries.codes[start:][part.codes] for start, part in zip(starts, parts, strict=False)]
        return cls(entries.entries, np.concatenate([entries.codes[:0], *codes]))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return self.entries.take(self.codes[row]).tolist()
        return self.entries.take([self.codes[row]]).tolist()[0]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coded | list) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def batches(self) -> Iterator[list[Any]]:
        """Yield the cells as consecutive lists, so that they are never all in memory as Python objects."""
        return (self[part] for part in slices(len(self)))

    def take(self, rows: Indices | Flags) -> "Coded":
        return Coded(self.entries, self.codes[rows])

    def without_unused(self) -> "Coded":
        """Drop the entries that no row has. The others keep their order."""
        is_used = np.zeros(len(self.entries), dtype=bool)
        is_used[self.codes] = True
        if is_used.all():
            return self
        return Coded(self.entries.take(np.flatnonzero(is_used)), narrowed(is_used.cumsum() - 1)[self.codes])

    def mapped(self, function: Callable[[Any], Any]) -> "Coded":
        """Apply a function to every entry."""
        return Coded(as_cells(list(map(function, self.entries.tolist()))), self.codes)

    def where(self, condition: Callable[[Any], Any]) -> Flags:
        """Mark the rows whose cell meets a condition."""
        results = map(condition, Coded.listed(self.entries))
        return np.fromiter(results, dtype=bool, count=len(self.entries))[self.codes]
