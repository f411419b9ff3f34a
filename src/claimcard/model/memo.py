"""Results by input, so that the suspects of a screen, and the audits of a suite, run each distinct input once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from claimcard.core.arrays import Indices, is_array
from claimcard.data.rows import Rows
from claimcard.data.tables import ArrowTable, NarwhalsTable, PandasTable, Table
from claimcard.model.cache import key_of

MAX_ROWS = 2**18  # A larger call is not remembered, and neither is the earlier work once it has this many rows.
MAX_BYTES = 2**28

Part = TypeVar("Part")


class Found(NamedTuple, Generic[Part]):
    """The results for some requested rows: `rows` of `part`, which belong at `items` of the request."""

    part: Part
    rows: Indices
    items: Indices


def keys_of(inputs: Rows, settings: Sequence[Any], numbers_repeats: bool = False) -> list[Hashable]:
    """Return a key for each row, which is equal only if the model is called alike on the same input.

    With `numbers_repeats`, the repeats of an input get keys of their own. A noisy model needs a call for each.
    """
    is_uniform = inputs.kind == "table" or is_array(inputs.items)
    context = key_of([*settings, inputs.kind, inputs.was_array, _table_form(inputs) if is_uniform else None])
    forms: Sequence[Hashable] = [None] * len(inputs)
    if inputs.kind == "table":
        forms = _row_forms(inputs.items)
    elif not (is_uniform or inputs.is_text):
        forms = [_form(inputs.items[row]) for row in inputs.rows]
    marks = [(each.answers, each.draw) for each in inputs.marks] if inputs.marks else [None] * len(inputs)
    keys: list[Hashable] = [(context, *parts) for parts in zip(inputs.digests(), forms, marks, strict=True)]
    if numbers_repeats:
        seen: Counter[Hashable] = Counter()
        for row, key in enumerate(keys):
            keys[row] = key, seen[key]
            seen[key] += 1
    return keys


def _table_form(inputs: Rows) -> Any:
    """Describe what a model can see of a table or an array besides the cells, which are all that a digest covers."""
    if inputs.kind != "table":
        return _form(inputs.items[0])
    first = inputs.items.take(np.arange(1))
    frame = first.to_pandas()
    dtypes = [(str(dtype), list(getattr(dtype, "categories", ()))) for dtype in frame.dtypes]
    return type(first.native), inputs.items.names, dtypes, list(frame.index.names), str(frame.index.dtype)


def _row_forms(table: Table) -> Sequence[Hashable]:
    """Return what a digest omits from each row: an integer index label, and whether a gap is a null or a NaN."""
    if isinstance(table, PandasTable) and not table.index.restarts:
        return table.labels.tolist()
    nulls = []
    if isinstance(table, ArrowTable | NarwhalsTable):
        with_gaps = (name for name, column in table.columns() if column.dtype.kind == "f" and column.hasnans)
        nulls = [[cell is None for cell in table.cells(name)] for name in with_gaps]
    return list(zip(*nulls, strict=True)) or [None] * len(table)


def _form(item: Any) -> Hashable:
    if isinstance(item, Image.Image):
        return item.size, item.mode, bytes(item.getpalette() or ()), repr(item.info)
    if isinstance(item, str | PathLike):  # A function may read a file's name too.
        return fspath(item)
    if isinstance(item, Mapping):
        return tuple((name, _form(value)) for name, value in item.items())
    if isinstance(item, tuple):
        return tuple(map(_form, item))
    return str(getattr(item, "dtype", "")), tuple(getattr(item, "shape", ()))


class Memo:
    """Batches of results, called *parts*, and the part and row that holds each key."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[Any, int]] = {}
        self._bytes = 0

    @staticmethod
    def fits(rows: int, nbytes: int = 0) -> bool:
        return rows <= MAX_ROWS and nbytes <= MAX_BYTES

    def add(self, keys: Sequence[Hashable], part: Any, nbytes: int = 0) -> None:
        self._places |= {key: (part, row) for row, key in enumerate(keys)}
        self._bytes += nbytes

    def missing(self, keys: Sequence[Hashable], is_enough: Callable[[Any], bool] = lambda part: True) -> Indices:
        """Return the index of each distinct key that has no part, or whose part is not enough. Call this first."""
        if not self.fits(len(self._places), self._bytes):
            self._places, self._bytes = {}, 0
        first: dict[Hashable, int] = {}
        for item, key in enumerate(keys):
            if not (key in self._places and is_enough(self._places[key][0])):
                first.setdefault(key, item)
        return np.array(list(first.values()), dtype=np.intp)

    def find(self, keys: Sequence[Hashable]) -> list[Found[Any]]:
        """Return where the results for these keys are, once the missing ones have been added."""
        parts = {}
        places = defaultdict(list)
        for item, key in enumerate(keys):
            part, row = self._places[key]
            parts[id(part)] = part
            places[id(part)].append((row, item))
        return [Found(parts[name], *np.array(pairs).T) for name, pairs in places.items()]
