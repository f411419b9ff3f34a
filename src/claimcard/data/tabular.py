"""A table as a model's input: a pandas `DataFrame` that keeps its names, order and types.

pandas is imported where it is used, so that audits of texts and images do not wait for it.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, listing

Frame: TypeAlias = Any  # A pandas DataFrame.
MOST_CATEGORIES = 50
LONGEST_CELL = 200
PREPROCESS = "Pass Subject(module, preprocess=function), which is given a DataFrame and returns the network's input"


@dataclass(frozen=True, eq=False)
class Source:
    """The table that some inputs were taken from. Only the model can tell which of its columns it takes.

    Attributes:
        load: Gives every column that the model may have. The label and the ids are never among them.
        optional: Those that also have a role, as the concept or a named group.
        withheld: The names of the label's and the ids' columns.
    """

    load: Callable[[], Frame]
    optional: tuple[Hashable, ...] = ()
    withheld: tuple[Hashable, ...] = ()

    @classmethod
    def of(cls, frame: Frame, optional: Sequence[Hashable] = (), withheld: Sequence[Hashable] = ()) -> "Source":
        return cls(frame.copy().copy, tuple(optional), tuple(withheld))  # The user may go on to change their own.

    @cached_property
    def frame(self) -> Frame:
        return self.load().reset_index(drop=True)


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def check_names(frame: Frame) -> None:
    repeated = frame.columns[frame.columns.duplicated()]
    if len(repeated):
        raise InputError(f"The data have several columns called {repeated[0]!r}. Rename all but one.")


def holds_numbers(column: Any) -> bool:
    """Whether a column's type is one of numbers or truth values. Categories are not, even if they are numbered."""
    return column.dtype.kind in "biuf"


def only_numbers(frame: Frame) -> Floats:
    """`[rows, columns]`, for a network that has no `preprocess`."""
    frame = frame.infer_objects()
    others = [name for name in frame.columns if np.asarray(frame[name].dropna()).dtype.kind not in "biuf"]
    if others:
        raise InputError(
            f"A network takes numbers, and {listing(others, 3)} hold(s) something else. {PREPROCESS}, or name the "
            "columns of numbers with input= (--input)."
        )
    values = np.array([frame[name].to_numpy(dtype=float, na_value=np.nan) for name in frame.columns]).T
    for row, column in np.argwhere(~np.isfinite(values)):
        raise InputError(
            f"{frame.columns[column]!r} is missing in row {row} (counted from 0), and a network takes numbers. "
            f"{PREPROCESS}, or fill it in."
        )
    # Whole numbers stay whole, since they may be ids for an embedding.
    are_whole = all(np.asarray(frame[name]).dtype.kind in "biu" for name in frame.columns)
    return values.astype(np.int64) if are_whole else values


def row_digests(frame: Frame) -> list[bytes]:
    import pandas as pd

    # A cell may hold a list or an array, which pandas cannot hash.
    plain = {index: _hashable(frame.iloc[:, index]) for index in range(frame.shape[1])}
    hashes = pd.util.hash_pandas_object(pd.DataFrame(plain), index=False).to_numpy()
    return [hashlib.sha256(each.tobytes()).digest() for each in hashes]


def _hashable(column: Any) -> Any:
    if column.dtype != object:
        return column
    return column.map(lambda cell: repr(cell.tolist() if hasattr(cell, "tolist") else cell))


def described(frame: Frame, row: int) -> str:
    """One row, as `age=39, sex=Female`."""
    cells = []
    for name in frame.columns:
        column = frame[name].iloc[[row]]
        cell = column.iloc[0]
        text = f"{cell:.6g}" if isinstance(cell, float | np.floating) else str(cell)
        if len(text) > LONGEST_CELL:
            text = f"{text[:LONGEST_CELL]}…"
        cells.append(f"{name}={'(missing)' if column.isna().iloc[0] else text}")
    return ", ".join(cells)


def quantity(column: Any) -> Floats | None:
    """A column of numbers, dates or durations as floats, with NaN where it is missing. None for any other."""
    if column.dtype.kind in "mM":
        since_first = column - column.min()
        return since_first.dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
    if column.dtype.kind not in "iuf":
        return None
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def indicators(column: Any) -> dict[str, Any]:
    """For each of a column's commonest values, the condition in words and the rows that meet it."""
    found = {}
    if column.isna().any():
        found[f"{column.name} is missing"] = column.isna().to_numpy()
    if quantity(column) is None:
        texts = column.map(str).astype(object).where(column.notna())
        counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        for value in counts[counts > 2].index[:MOST_CATEGORIES]:  # A pair alone repeats any value twice.
            found[f"{column.name} is {value!r:.80}"] = (texts == value).to_numpy()
    return found


def features(frame: Frame) -> Floats | None:
    """`[rows, features]`, for a search: each quantity with its median in the gaps, and each category one-hot."""
    columns = []
    for name in frame.columns:
        values = quantity(frame[name])
        if values is not None and not np.isnan(values).all():
            columns.append(np.where(np.isnan(values), np.nanmedian(values), values))
        columns += indicators(frame[name]).values()
    return np.array(columns, dtype=float).T if columns else None


def with_numbers(like: Frame, values: Any) -> Frame:
    """`[rows, columns]` of numbers under a frame's names, and in its types wherever those lose nothing."""
    import pandas as pd

    frame = pd.DataFrame(np.asarray(values), columns=like.columns)
    for name in like.columns:
        if holds_numbers(like[name]) and np.isfinite(frame[name]).all():
            typed = frame[name].to_numpy().astype(np.asarray(like[name].iloc[:1]).dtype)
            if (typed == frame[name]).all():
                frame[name] = typed
    return frame
