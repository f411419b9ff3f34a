"""Columns of a pandas `DataFrame` or a Hugging Face `Dataset`. Neither library is imported."""

import re
from collections.abc import Collection, Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core.errors import InputError, listing, suggestion
from claimcard.data.limits import check_rows
from claimcard.data.tabular import Source, check_names, is_frame

JOINER = " & "
USUAL_INPUTS = ("text", "image")
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")
FURTHER_INPUT = re.compile(r"\w+_(ids|mask)|pixel_values|bbox")
NO_INPUTS = ("special_tokens_mask", "word_ids", "label_ids")


def frame_columns(value: Any) -> list[Hashable] | None:
    """The names of the columns, or None if this is no frame."""
    if is_frame(value):
        return list(value.columns)
    if isinstance(names := getattr(value, "column_names", None), dict):
        raise InputError(f"This data set has the splits {listing(names)}. Pass one of them.")
    return list(names) if names is not None and hasattr(value, "__len__") else None


def frame_cells(frame: Any, name: Hashable) -> list[Any]:
    known = frame_columns(frame) or []
    if name not in known:
        raise InputError(f"The data have no column {name!r}. {suggestion(str(name), map(str, known))}")
    if known.count(name) > 1:
        raise InputError(f"The data have {known.count(name)} columns called {name!r}. Rename all but one.")
    check_rows(len(frame), "the data")
    return frame[name].tolist() if hasattr(frame, "iloc") else frame.with_format(None)[name][:]


def input_columns(frame: Any, names: Any = None, besides: Collection[str] = ()) -> list[Any]:
    """The named columns. By default: tokens, or `text` and `image`, or every column with no other role."""
    if names is not None:
        return [names] if isinstance(names, str) else list(names)
    free = [name for name in frame_columns(frame) or () if name not in besides]
    if "input_ids" in free:
        _check_no_further_inputs(frame, free)
        return [name for name in TOKEN_COLUMNS if name in free]
    return [name for name in free if name in USUAL_INPUTS] or free


def _check_no_further_inputs(frame: Any, free: list[Hashable]) -> None:
    """A column such as `position_ids` or `pixel_values` must not be left out in silence."""
    suspects = [name for name in free if FURTHER_INPUT.fullmatch(str(name)) and name not in TOKEN_COLUMNS + NO_INPUTS]
    further = []
    for name in suspects:
        if any(isinstance(cell, list | np.ndarray) for cell in frame_cells(frame, name)):
            further.append(name)
    if further:
        tokens = [name for name in TOKEN_COLUMNS if name in free]
        raise InputError(
            f"The model may also take {listing(further)}. Name all of its inputs: input={tokens + further} if it "
            f"does, or input={tokens} if it does not."
        )


def frame_inputs(frame: Any, names: Any = None, besides: Collection[str] = ()) -> Any:
    """The `input_columns` as tokens, numbers, texts or images. Any other columns of a `DataFrame` stay one."""
    chosen = input_columns(frame, names, besides)
    columns = [frame_cells(frame, name) for name in chosen]
    # Tokens go in by keyword, unless the ids alone were asked for.
    if "input_ids" in chosen and (names is None or len(chosen) > 1):
        return [dict(zip(chosen, map(np.array, row), strict=True)) for row in zip(*columns, strict=True)]

    not_numeric = [name for name, cells in zip(chosen, columns, strict=True) if not _all_numbers(cells)]
    if chosen and not not_numeric:
        table = np.array(columns).T  # [rows, columns]
        if is_frame(frame) and not np.isfinite(table).all():
            return frame[chosen].copy()
        for row, column in np.argwhere(~np.isfinite(table)):
            raise InputError(f"{chosen[column]!r} is missing in row {row}. Fill it in, or remove the row.")
        return table
    has_gaps = is_frame(frame) and frame[chosen].isna().any(axis=None)
    is_a_table = is_frame(frame) and (has_gaps or any(frame[name].dtype.kind in "mM" for name in chosen))
    if is_a_table and not set(chosen) & set(USUAL_INPUTS):
        return frame[chosen].copy()
    if len(chosen) == 1:
        return columns[0]
    # Two other columns are one input only if the user says so, or they are `text` and `image`.
    if len(chosen) == len(not_numeric) == 2 and (names is not None or set(chosen) == set(USUAL_INPUTS)):
        return list(zip(*columns, strict=True))
    if not chosen:
        raise InputError("Every column of the data has a role, so none is left as an input. Name them with input=.")
    if is_frame(frame):
        return frame[chosen].copy()
    raise InputError(
        f"Cannot take the columns {listing(chosen)} as inputs: {listing(not_numeric, 3)} hold more than numbers. Name "
        "the inputs with input=: texts, images, a pair of texts, an image and a text, or any columns of numbers."
    )


def frame_source(
    frame: Any, names: Any = None, optional: Collection[str] = (), withheld: Collection[str] = ()
) -> Source | None:
    """The columns of a `DataFrame` that a model may take: the named ones, or else all but those that are withheld."""
    if not is_frame(frame):
        return None
    if names is not None:
        return Source.of(frame[input_columns(frame, names)], withheld=list(withheld))
    offered = frame.drop(columns=list(withheld))
    check_names(offered)
    return Source.of(offered, [name for name in offered.columns if name in optional], list(withheld))


def copies_of(frame: Any, label: Any) -> list[str]:
    """The column that a label was taken from, if it was given as `frame["salary"]` and not by its name."""
    name = getattr(label, "name", None)
    is_a_column = is_frame(frame) and isinstance(name, str) and name in frame.columns
    return [name] if is_a_column and name is not None else []


def combined(columns: Sequence[Sequence[Any]]) -> list[str]:
    """Each row's values in several columns as one value, such as `Female & Black`."""
    return [JOINER.join(map(str, values)) for values in zip(*columns, strict=True)]


def _all_numbers(cells: list[Any]) -> bool:
    return all(isinstance(cell, Real) for cell in cells)
