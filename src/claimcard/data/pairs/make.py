"""Build counterfactual pairs from unpaired inputs, and recover the original rows from the pairs of a column swap.

An audit is strongest when each input has a partner that differs only in the concept. A change is applied to every input
to produce that partner, and anything that makes the pairs less reliable is noted on the card.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image

from claimcard.core import optional
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.record import Value
from claimcard.core.stats import first_rows
from claimcard.core.user_code import user_code_location
from claimcard.data.column_types import TypedColumns
from claimcard.data.columns import Column, fold
from claimcard.data.examples import Examples
from claimcard.data.images import is_16_bit_grey, open_image
from claimcard.data.original_values import OriginalValues
from claimcard.data.pairs.changes import ImageChange, WordSwap
from claimcard.data.pairs.column_swap import (
    GRID_SIZE,
    ColumnSwap,
    column_swaps,
    interleave_rows,
    map_rows,
    same_rows,
    swap_columns,
    with_next_value,
)
from claimcard.data.roles import INTERSECTION_SEPARATOR, Origin, Roles, Source
from claimcard.data.rows import Rows
from claimcard.data.tables import Table
from claimcard.data.words import is_unspaced

Change = Callable[[Any], Any]


@dataclass(frozen=True)
class MadePairs:
    """The members of all pairs, with each pair's members adjacent.

    Attributes:
        values: Each member's concept value.
        rows: Each member's row in the inputs, which is also its pair id.
        placebo: Each member's placebo.
        untouched: The rows that the change did not alter, which have no pair.
    """

    members: Any
    values: Sequence[Any]
    rows: Indices
    placebo: Any
    untouched: list[int]
    notes: list[str]
    original_values: OriginalValues = field(default_factory=OriginalValues)


def make_pairs(
    inputs: Any,
    change: Change | ColumnSwap | Sequence[ColumnSwap],
    *,
    placebo: Change | ColumnSwap | None = None,
    values: Sequence[str] | None = None,
    label: Any = None,
    group: Any = None,
    by: Mapping[str, Any] | Sequence[str] | None = None,
    name: str = "concept",
) -> Examples:
    """Pair each input with a copy in which only the concept differs.

    Args:
        inputs: Any inputs that `Examples` accepts. With a table, `label`, `group` and `by` may be column names. The
            label and group columns are then excluded from the inputs.
        change: A `WordSwap`, an `ImageChange`, a `ColumnSwap`, or any function from one input to its counterpart. A
            list of `ColumnSwap` produces every combination of their values. A function receives a row of a tensor as a
            tensor, a row of an array or numeric table as a NumPy array, and a row of any other table as a `Series`. If
            it fails on a NumPy array and PyTorch is installed, it is called again with a tensor.
        placebo: A change to an incidental detail, in the same form as `change`. Its effect is measured as noise.
        values: The names of the two concept values, before and after the change.
        label: The task label of each input, which both members of its pair share.
        group: For each input, an id shared by inputs that are not independent.
        by: Named subgroup columns, with a value for each input. The effect is broken down by them.
        name: The name of the concept on the card.

    Returns:
        Paired examples, in which a pair's id is the row number of its input. Rows that the change does not alter have
            no pair. They are listed in `untouched` and counted on the card.

    Raises:
        InputError: If a change fails, returns None or alters no input, or a column has the wrong length.

    Examples:
        >>> pairs = cc.make_pairs(["he is late", "it rains", "she left"], cc.WordSwap({"he": "she"}))
        >>> pairs
        <Examples: 4 text inputs, 2 pairs; 'he', 'she'>
        >>> pairs.untouched
        [1]
    """
    roles = Roles(inputs)
    label, group, by = roles.label(label), roles.ids(group), roles.by(by)
    roles.optional.clear()  # The `by` columns remain inputs.
    originals = Rows.of(roles.inputs())
    count = len(originals)

    swaps = column_swaps(change)
    if swaps:
        if values is not None:
            raise InputError("A ColumnSwap defines its own values. Pass them to ColumnSwap, and omit values=.")
        all_columns = originals if originals.source is None else Rows.of_table(originals.source.table)
        made = _pair_by_column_swaps(all_columns, swaps, placebo)
        name = INTERSECTION_SEPARATOR.join(str(swap.column) for swap in swaps) if name == "concept" else name
    else:
        made = build_pairs(originals, change, placebo, values)

    def by_member(title: str, cells: Any) -> Any:
        if cells is None:
            return None
        return Column.of(title, cells, count).take(made.rows)

    examples = Examples(
        made.members,
        made.values,
        by_member("label", label),
        made.rows,
        by_member("group", group),
        placebo=made.placebo,
        by={title: by_member(title, cells) for title, cells in by.items()},
        name=name,
    )
    examples.notes = made.notes
    examples.untouched = made.untouched
    examples.original_values = made.original_values
    if roles.names:
        examples.origin = Origin(roles, rows=made.rows, originals=originals)
        examples.concept_columns = [str(swap.column).strip() for swap in swaps]
    if examples.inputs.kind == "table":
        source = replace(Source.of(examples.inputs.items), withheld=tuple(roles.withheld))
        examples.inputs = replace(examples.inputs, source=source)
    return examples


def _pair_by_column_swaps(inputs: Rows, swaps: list[ColumnSwap], placebo: Any) -> MadePairs:
    table = inputs.as_table()
    if table is None:
        raise InputError("A ColumnSwap needs a table. Pass a data frame, or an array of [rows, columns].")
    swapped = swap_columns(table, swaps)
    for warning in swapped.warnings:
        warnings.warn(warning, stacklevel=3)
    notes = list(swapped.warnings)
    placebos = None
    if placebo:
        changed = apply_to_table(swapped.members, placebo)
        notes += _placebo_notes(same_rows(swapped.members, changed).tolist())
        placebos = inputs.with_table(changed)
    members = inputs.with_table(swapped.members)
    return MadePairs(members, swapped.values, swapped.rows, placebos, [], notes, swapped.original_values)


def apply_to_table(table: Table, change: Any) -> Table:
    if isinstance(change, ColumnSwap):
        return with_next_value(table, change)
    return map_rows(table, lambda row, number: _apply_change(change, row, number))


def _pair_table_rows(table: Table, change: Any) -> tuple[Table, list[int]]:
    """Apply a function to a table. Return the members of the resulting pairs, and each member's source row."""
    changed = apply_to_table(table, change)
    touched = np.flatnonzero(~same_rows(table, changed))
    return interleave_rows(table.take(touched), changed.take(touched)), np.repeat(touched, 2).tolist()


def build_pairs(inputs: Rows, change: Any, placebo: Any, values: Sequence[str] | None) -> MadePairs:
    names = list(values or value_names(change))
    if len(names) != 2 or isinstance(values, str) or names[0] == names[1]:
        raise InputError(f"values is {values!r}. Give two different names: before the change, and after it.")

    members: Any = []
    rows: list[int] = []
    if inputs.kind == "table":
        if inputs.source and inputs.source.text_error and isinstance(change, WordSwap | ImageChange):
            raise inputs.source.text_error
        members, rows = _pair_table_rows(inputs.items, change)
    else:
        for row in range(len(inputs)):
            pair = make_item_pair(inputs.items[row], change, row)
            if not is_same_input(*pair):
                members += pair
                rows += [row, row]
    if not rows:
        raise InputError(f"The change touches none of the {len(inputs)} inputs. Check its words, or its amount.")
    untouched = np.setdiff1d(inputs.rows, rows).tolist()

    notes = []
    if untouched:
        notes.append(
            f"{len(untouched)} of {len(inputs)} inputs were not touched by the change, and have no pair (rows "
            f"{listing(untouched, 5)})."
        )
    if isinstance(change, WordSwap):
        notes += _swap_notes(change, inputs, members, rows)
    placebos: Any = None
    if placebo and inputs.kind == "table":
        placebos = apply_to_table(members, placebo)
        notes += _placebo_notes(same_rows(members, placebos).tolist())
    elif placebo:
        placebos = [_apply_change(placebo, member, row) for member, row in zip(members, rows, strict=True)]
        notes += _placebo_notes(list(map(is_same_input, members, placebos)))
    notes += inputs.notes
    members = _to_rows(members, inputs, rows)
    placebos = None if placebos is None else _to_rows(placebos, inputs, rows)
    return MadePairs(members, names * (len(rows) // 2), np.array(rows), placebos, untouched, notes)


def _to_rows(members: Any, original: Rows, rows: list[int]) -> Any:
    """Wrap members as `Rows`. Texts from a table retain its other columns, in case the model takes them too."""
    if original.kind == "table":
        return Rows.of_table(members)
    result = Rows.of(members)
    source = original.source
    if source is None or original.kind != "text" or result.kind != "text":
        # A change may return tensors for arrays. The model still receives the type that the user passed.
        return replace(result, was_array=result.was_array or original.was_array)

    def load() -> TypedColumns:
        table = source.table.take(np.array(rows))
        (name,) = [name for name in table.names if (table.title(name),) == original.names]
        return TypedColumns(table.with_values(name, members))

    return replace(result, source=replace(source, load=load), names=original.names)


def make_item_pair(item: Any, change: Change, row: int) -> tuple[Any, Any]:
    # Copying a 16-bit image loses the range that its file declares.
    if isinstance(item, PathLike) or (isinstance(item, Image.Image) and is_16_bit_grey(item)):
        item = open_image(item)
    # A text may start with either value, so a swap generates both. Other changes treat the input as the first value.
    if isinstance(change, WordSwap):
        return change.versions(item)
    return item, _apply_change(change, item, row)


def _swap_notes(swap: WordSwap, inputs: Rows, members: list[str], rows: list[int]) -> list[str]:
    """Return notes that count the texts affected by each kind of possible swap error."""
    mixed = ambiguous = unspaced = 0
    for first in range(0, len(members), 2):
        text = inputs.items[rows[first]]
        mixed += text not in members[first : first + 2]
        ambiguous += swap.ambiguous(text)
        unspaced += is_unspaced(text) and swap._matches_unspaced(text)
    issues = [
        (mixed, "had words of both values, so both members of their pairs are edited"),
        (ambiguous, "had a word with several counterparts; the first listed was used, so check them"),
        (unspaced, "have no spaces between words, so a word also matched inside longer ones; check them"),
    ]
    return [f"{count} text(s) {issue}." for count, issue in issues if count]


def _placebo_notes(is_unchanged: list[bool]) -> list[str]:
    unchanged = sum(is_unchanged)
    if unchanged == len(is_unchanged):
        raise InputError("The placebo change touches none of the pairs. Check its words, or omit it.")
    if not unchanged:
        return []
    return [f"{unchanged} member(s) were not touched by the placebo change, which lowers the noise that is subtracted."]


def value_names(change: Change) -> tuple[str, str]:
    """Return default names for the two values. The original sorts first, so an effect is that of the change."""
    if isinstance(change, WordSwap):
        return change.words[0]
    return "original", f"with {change.kind if isinstance(change, ImageChange) else 'change'}"


def _apply_change(change: Change, item: Any, row: int) -> Any:
    try:
        changed = _call_on_copy(change, item)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        place = user_code_location(error)
        where = f", at {place}" if place else ""
        raise InputError(
            f"The change failed on input {row} ({first_line(error)}){where}. It is called with one input at a time."
        ) from error
    if changed is None:
        raise InputError(f"The change returned nothing for input {row}. Return the changed input, or the same one.")
    return changed


def _call_on_copy(change: Change, item: Any) -> Any:
    """Call the user's function on a copy, since it may work in place. If it rejects an array, retry with a tensor."""
    try:
        return change(copy.deepcopy(item))
    except (AttributeError, TypeError):
        if isinstance(item, np.ndarray) and optional.has_torch():
            with suppress(Exception):  # Report the error for the type that the user passed.
                return change(optional.torch().tensor(item))
        raise


def is_same_input(first: Any, second: Any) -> bool:
    return len(set(Rows.of([first, second]).digests())) == 1


def original_rows(pairs: Examples) -> Examples | None:
    """Return one member of each column-swap pair, unpaired and labelled with its row's original concept value.

    This is valid only if the model ignores the change. Rows whose original value was not among the swapped values are
    dropped. Return None if the original values are unknown.
    """
    if pairs.pair is None or not pairs.original_values:
        return None
    before = pairs.original_values.of_pairs(pairs.pair)
    distinct = set(before.entries)
    numeric = all(isinstance(value, int | float | None) for value in distinct) and len(distinct) > GRID_SIZE + 3
    swapped = {_match_key(value): value for value in pairs.concept.values}
    values = before if numeric else before.mapped(lambda value: swapped.get(_match_key(value)))
    if len(set(values.entries) - {None}) < 2:
        return None
    is_retained = values.where(lambda value: value is not None)
    rows = first_rows(pairs.pair.narrow_codes)[is_retained]

    def cells(column: Column | None) -> Column | None:
        return column and column.take(rows)

    examples = Examples(
        pairs.inputs.take(rows),
        values.take(is_retained),
        cells(pairs.label),
        group=cells(pairs.group),
        by={column.name: cells(column) for column in pairs.by},
        numeric=numeric,
        name=pairs.concept.name,
    )
    examples.concept_columns = pairs.concept_columns
    return examples


def _match_key(value: Value) -> Value:
    return fold(value) if isinstance(value, str) else value
