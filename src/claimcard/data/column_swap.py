"""Setting a table's column to each of its values in turn. This file loads without torch."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from claimcard.core.errors import InputError, listing, suggestion
from claimcard.data import tabular
from claimcard.data.columns import fold
from claimcard.data.limits import MOST_VALUES
from claimcard.data.tabular import Frame

GRID = 9
FEWEST_EXPECTED = 10
NEXT_TO_NEVER = 0.01  # Of the rows that would have a combination, if its two columns were independent.


class ColumnSwap:
    """Set a column of a table to each value in turn, for `make_pairs`.

    Args:
        column: Its name, or for an array its place.
        values: By default all that it holds. A quantity with many gets nine, spread over its range.
        along: Columns that must move with it, each with one entry for each of `values`. A cell that holds one of those
            entries takes the entry of the new value, and any other cell stays.

    Raises:
        InputError: If there are fewer than two values, one repeats, or `along` does not have an entry for each.

    Examples:
        >>> import pandas as pd
        >>> people = pd.DataFrame({"sex": ["F", "M", "M"], "role": ["wife", "husband", "son"]})
        >>> swap = cc.ColumnSwap("sex", ["F", "M"], along={"role": ["wife", "husband"]})
        >>> pairs = cc.make_pairs(people, swap)
        >>> len(pairs), pairs.concept.values
        (6, ['F', 'M'])
    """

    def __init__(
        self,
        column: Hashable,
        values: Sequence[Any] | None = None,
        *,
        along: Mapping[Hashable, Sequence[Any]] | None = None,
    ) -> None:
        if isinstance(values, str):
            raise InputError(f"values is the one text {values!r}. Give a list, such as ['Female', 'Male'].")
        self.column = column
        self.values = None if values is None else [_plain(value) for value in values]
        self.along = {name: list(entries) for name, entries in (along or {}).items()}
        if self.values is not None and not 2 <= len(set(self.values)) == len(self.values) <= MOST_VALUES:
            raise InputError(
                f"The values of {column!r} are {listing(self.values)}. Give 2 to {MOST_VALUES}, each once."
            )
        for name, entries in self.along.items():
            if self.values is None or len(entries) != len(self.values) or name == column:
                raise InputError(
                    f"Cannot tell which entry of {name!r} goes with which value of {column!r}. Name the values, and "
                    "give another column one entry for each, in their order."
                )

    def __repr__(self) -> str:
        along = f", along={self.along!r}" if self.along else ""
        return f"ColumnSwap({self.column!r}, {self.values!r}{along})"


def values_in(frame: Frame, swap: ColumnSwap) -> list[Any]:
    """The values to set, checked against the table."""
    column = _column(frame, swap.column)
    for name, entries in swap.along.items():
        _check_occur(_column(frame, name), entries)
    if swap.values is not None:
        _check_occur(column, swap.values)
        return swap.values
    present = sorted(map(_plain, column.dropna().unique()))
    if column.dtype.kind in "iuf" and len(present) > GRID + 3:
        return _grid(column.dropna().to_numpy(), present)
    if not 2 <= len(present) <= MOST_VALUES:
        raise InputError(
            f"{swap.column!r} has {len(present)} value(s), and a swap takes 2 to {MOST_VALUES}. Name those to set."
        )
    return present


def with_value(frame: Frame, swap: ColumnSwap, values: list[Any], chosen: Any) -> Frame:
    """A copy in which each row has the value at its place in `chosen`, and dependent columns have moved with it."""
    changed = frame.copy()
    changed[swap.column] = _like(frame[swap.column], np.array(values, dtype=object)[chosen])
    for name, entries in swap.along.items():
        moves = frame[name].isin(entries).to_numpy()
        cells = np.where(moves, np.array(entries, dtype=object)[chosen], frame[name].to_numpy(dtype=object))
        changed[name] = _like(frame[name], cells)
    return changed


def unseen_combinations(frame: Frame, swap: ColumnSwap, values: list[Any], made: Frame) -> list[str]:
    """Where the swap makes rows that the data has next to none of, such as a female husband."""
    own = frame[swap.column]
    if own.dtype.kind in "iuf":  # A quantity counts as the nearest of the values.
        distances = abs(own.to_numpy(dtype=float, na_value=np.inf)[:, None] - np.array(values, dtype=float))
        has_value = (distances == distances.min(1, keepdims=True)) & np.isfinite(distances)
    else:
        has_value = np.array([own.isin([value]).to_numpy() for value in values]).T
    found = []
    for name in frame.columns.drop(swap.column):
        made_conditions = tabular.indicators(made[name])
        for condition, meets in tabular.indicators(frame[name]).items():
            seen = has_value[meets].sum(0)
            expected = meets.sum() * has_value.mean(0)
            for index in np.flatnonzero((expected >= FEWEST_EXPECTED) & (seen <= NEXT_TO_NEVER * expected)):
                count = (made_conditions.get(condition, False) & made[swap.column].isin([values[index]])).sum()
                if count > 2 * seen[index]:
                    combination = f"{swap.column} is {values[index]!r} and {condition}"
                    found.append((count, f"{combination} ({count:,} made, {seen[index]} in the data)"))
    if not found:
        return []
    commonest = "; ".join(text for _, text in sorted(found, reverse=True)[:3])
    return [
        f"The swap makes {len(found)} combination(s) that the data all but never has: {commonest}. The model's answers "
        "there may mean little. Move dependent columns too, with along= (--along)."
    ]


def _column(frame: Frame, name: Hashable) -> Any:
    if name not in frame.columns:
        raise InputError(f"The inputs have no column {name!r}. {suggestion(str(name), map(str, frame.columns))}")
    return frame[name]


def _check_occur(column: Any, values: list[Any]) -> None:
    """Refuse what is plainly another spelling or type than the column's own."""
    if tabular.holds_numbers(column):
        for value in values:
            if not isinstance(value, int | float) or not np.isfinite(value):
                raise InputError(f"{column.name!r} holds numbers, and {value!r} is none. Give numbers.")
        return
    spelled = {fold(str(known)): known for known in column.dropna().unique()}
    for value in values:
        if spelled.get(fold(str(value)), value) != value:
            raise InputError(
                f"{column.name!r} never has the value {value!r}, and has {spelled[fold(str(value))]!r}. Write that."
            )


def new_values(frame: Frame, swap: ColumnSwap, values: list[Any]) -> list[str]:
    """A warning for each category that the swap sets and the data does not have."""
    warnings = []
    for name, entries in {swap.column: values, **swap.along}.items():
        known = set(frame[name].dropna())
        if not tabular.holds_numbers(frame[name]) and (new := [entry for entry in entries if entry not in known]):
            warnings.append(
                f"{name!r} is never {listing(new)} in the data. Check the spelling: many models take an unknown "
                "category in silence."
            )
    return warnings


def _grid(cells: Any, present: list[Any]) -> list[Any]:
    """Values that occur, evenly spaced, so that the thin ends of the range are tried too."""
    low, high = np.quantile(cells, [0.005, 0.995])
    if low == high:
        low, high = present[0], present[-1]
    nearest = [abs(np.array(present) - point).argmin() for point in np.linspace(low, high, GRID)]
    return [present[index] for index in sorted(set(nearest))]


def _like(column: Any, cells: Any) -> Any:
    """The cells in a column's type, unless that would change one, as 2.5 in a column of whole numbers."""
    import pandas as pd

    new = pd.Series(cells, index=column.index, dtype=object)
    if column.dtype == "category":
        added = [value for value in new.dropna().unique() if value not in column.cat.categories]
        return new.astype(column.cat.add_categories(added).dtype)
    if column.dtype.kind in "biu" and any(value % 1 or value < 0 or value > 127 for value in new.dropna().unique()):
        inferred = new.infer_objects()
        holds = inferred.dtype.kind in "iu" and column.dtype.kind != "b" and inferred.astype(column.dtype).eq(new).all()
        return inferred.astype(column.dtype) if holds else inferred
    return new.astype(column.dtype)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
