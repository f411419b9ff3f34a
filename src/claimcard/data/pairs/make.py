"""Making counterfactual pairs from inputs that have none.

An audit is strongest when each input has a partner that differs only in the concept. Here a change is applied to every
input to make that partner, and whatever makes the pairs less trustworthy is counted for the card.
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
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.record import Value
from claimcard.core.user_code import place_of
from claimcard.data.column_types import TypedColumns
from claimcard.data.columns import Column, fold
from claimcard.data.examples import Examples
from claimcard.data.images import is_16_bit_grey, open_image
from claimcard.data.pairs.changes import ImageChange, WordSwap
from claimcard.data.pairs.column_swap import (
    GRID,
    ColumnSwap,
    column_swaps,
    in_turn,
    row_by_row,
    same_rows,
    swap_columns,
    with_next_value,
)
from claimcard.data.roles import JOINER, Roles, Source
from claimcard.data.rows import Rows
from claimcard.data.tables import Table
from claimcard.data.words import is_unspaced

Change = Callable[[Any], Any]


@dataclass(frozen=True)
class MadePairs:
    """Pairs, member by member: the two members of each are next to each other.

    Attributes:
        values: Each member's concept value.
        rows: Each member's row in the inputs, which is also its pair's id.
        placebo: Each member's placebo twin.
        untouched: The rows that the change left as they were, and that so have no pair.
    """

    members: Any
    values: list[Any]
    rows: list[int]
    placebo: Any
    untouched: list[int]
    notes: list[str]
    original_values: Mapping[str, Value] = field(default_factory=dict)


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
        inputs: Any form of inputs that `Examples` takes. With a table, `label`, `group` and `by` may name its
            columns, and the label's and the group's are then no inputs.
        change: A `WordSwap`, an `ImageChange`, a `ColumnSwap`, or any function from one input to its counterpart. A
            list of `ColumnSwap` gives every combination of their values. A function gets a row of a tensor as a tensor,
            a row of an array or of a table of numbers as a NumPy array, and a row of any other table as a `Series`.
            If a function fails on a NumPy array and PyTorch is installed, it is called again with a tensor.
        placebo: The same, for an incidental detail. Its effect is measured as noise.
        values: What to call the two concept values: before the change, and after it.
        label: Each input's task label, which both members of its pair get.
        group: For each input, an id shared by those that are not independent.
        by: Named columns with a value for each input, by which the effect is broken down.
        name: What the card calls the concept.

    Returns:
        Paired examples, in which a pair's id is its input's row. Rows that the change does not touch make no pair.
        They are listed in `untouched`, and counted on the card.

    Raises:
        InputError: If a change fails, returns nothing or touches no input, or a column has the wrong length.

    Examples:
        >>> pairs = cc.make_pairs(["he is late", "it rains", "she left"], cc.WordSwap({"he": "she"}))
        >>> pairs
        <Examples: 4 text inputs, 2 pairs; 'he', 'she'>
        >>> pairs.untouched
        [1]
    """
    roles = Roles(inputs)
    label, group, by = roles.label(label), roles.ids(group), roles.by(by)
    roles.optional.clear()  # The columns of `by` stay among the inputs.
    given = Rows.of(roles.inputs())
    count = len(given)

    swaps = column_swaps(change)
    if swaps:
        if values is not None:
            raise InputError("A ColumnSwap names its own values. Give them there, and leave out values=.")
        made = _swapped(given if given.source is None else Rows.of_table(given.source.table), swaps, placebo)
        name = JOINER.join(str(swap.column) for swap in swaps) if name == "concept" else name
    else:
        made = pair_up(given, change, placebo, values)

    def by_member(title: str, cells: Any) -> Any:
        if cells is None:
            return None
        return Column.of(title, cells, count).cells(np.array(made.rows))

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
        examples.concept_columns = [str(swap.column).strip() for swap in swaps]
    if examples.inputs.kind == "table":
        source = replace(Source.of(examples.inputs.items), withheld=tuple(roles.withheld))
        examples.inputs = replace(examples.inputs, source=source)
    return examples


def _swapped(inputs: Rows, swaps: list[ColumnSwap], placebo: Any) -> MadePairs:
    table = inputs.as_table()
    if table is None:
        raise InputError("A ColumnSwap needs a table. Pass a data frame, or an array of [rows, columns].")
    swapped = swap_columns(table, swaps)
    for warning in swapped.warnings:
        warnings.warn(warning, stacklevel=3)
    notes = list(swapped.warnings)
    twins = None
    if placebo:
        changed = changed_table(swapped.members, placebo)
        notes += _placebo_notes(same_rows(swapped.members, changed).tolist())
        twins = inputs.holding(changed)
    members = inputs.holding(swapped.members)
    return MadePairs(members, swapped.values, swapped.rows.tolist(), twins, [], notes, swapped.original_values)


def changed_table(table: Table, change: Any) -> Table:
    if isinstance(change, ColumnSwap):
        return with_next_value(table, change)
    return row_by_row(table, lambda row, number: _applied(change, row, number))


def _paired_rows(table: Table, change: Any) -> tuple[Table, list[int]]:
    """The members of the pairs that a function makes of a table, and the row of each."""
    changed = changed_table(table, change)
    touched = np.flatnonzero(~same_rows(table, changed))
    return in_turn(table.take(touched), changed.take(touched)), np.repeat(touched, 2).tolist()


def pair_up(inputs: Rows, change: Any, placebo: Any, values: Sequence[str] | None) -> MadePairs:
    names = list(values or value_names(change))
    if len(names) != 2 or isinstance(values, str) or names[0] == names[1]:
        raise InputError(f"values is {values!r}. Give two different names: before the change, and after it.")

    members: Any = []
    rows: list[int] = []
    if inputs.kind == "table":
        if inputs.source and inputs.source.text_problem and isinstance(change, WordSwap | ImageChange):
            raise inputs.source.text_problem
        members, rows = _paired_rows(inputs.items, change)
    else:
        for row in range(len(inputs)):
            pair = pair_of_item(inputs.items[row], change, row)
            if not is_same(*pair):
                members += pair
                rows += [row, row]
    if not rows:
        raise InputError(f"The change touches none of the {len(inputs)} inputs. Check its words, or its amount.")
    untouched = np.setdiff1d(inputs.rows, rows).tolist()

    notes = []
    if untouched:
        notes.append(
            f"{len(untouched)} of {len(inputs)} inputs were not touched by the change, and make no pair "
            f"(rows {listing(untouched, 5)})."
        )
    if isinstance(change, WordSwap):
        notes += _swap_notes(change, inputs, members, rows)
    twins: Any = None
    if placebo and inputs.kind == "table":
        twins = changed_table(members, placebo)
        notes += _placebo_notes(same_rows(members, twins).tolist())
    elif placebo:
        twins = [_applied(placebo, member, row) for member, row in zip(members, rows, strict=True)]
        notes += _placebo_notes(list(map(is_same, members, twins)))
    notes += inputs.notes
    members = _with_columns(members, inputs, rows)
    twins = None if twins is None else _with_columns(twins, inputs, rows)
    return MadePairs(members, names * (len(rows) // 2), rows, twins, untouched, notes)


def _with_columns(members: Any, like: Rows, rows: list[int]) -> Any:
    """Texts that came from a table keep its other columns, for a model that takes those too."""
    if like.kind == "table":
        return Rows.of_table(members)
    made = Rows.of(members)
    source = like.source
    if source is None or like.kind != "text" or made.kind != "text":
        # A change may return tensors for arrays. The model still gets the type that the user gave.
        return replace(made, was_array=made.was_array or like.was_array)

    def load() -> TypedColumns:
        table = source.table.take(np.array(rows))
        (name,) = [name for name in table.names if (table.title(name),) == like.names]
        return TypedColumns(table.with_values(name, members))

    return replace(made, source=replace(source, load=load), names=like.names)


def pair_of_item(item: Any, change: Change, row: int) -> tuple[Any, Any]:
    # A copy of a 16-bit image forgets the range that its file declared.
    if isinstance(item, PathLike) or (isinstance(item, Image.Image) and is_16_bit_grey(item)):
        item = open_image(item)
    # A text may have either value to begin with, so a swap writes both. Any other change starts from the first.
    if isinstance(change, WordSwap):
        return change.versions(item)
    return item, _applied(change, item, row)


def _swap_notes(swap: WordSwap, inputs: Rows, members: list[str], rows: list[int]) -> list[str]:
    """How many texts a swap may have got wrong, for each way in which it can."""
    mixed = ambiguous = unspaced = 0
    for first in range(0, len(members), 2):
        text = inputs.items[rows[first]]
        mixed += text not in members[first : first + 2]
        ambiguous += swap.ambiguous(text)
        unspaced += is_unspaced(text) and swap._matches_unspaced(text)
    doubts = [
        (mixed, "had words of both values, so both members of their pairs are edited"),
        (ambiguous, "had a word that stands for several; the first listed was used, so read them"),
        (unspaced, "have no spaces between words, so a word also matched inside longer ones; read them"),
    ]
    return [f"{count} text(s) {doubt}." for count, doubt in doubts if count]


def _placebo_notes(is_unchanged: list[bool]) -> list[str]:
    unchanged = sum(is_unchanged)
    if unchanged == len(is_unchanged):
        raise InputError("The placebo change touches none of the pairs. Check its words, or leave it out.")
    if not unchanged:
        return []
    return [f"{unchanged} member(s) were not touched by the placebo change, which lowers the noise that is subtracted."]


def value_names(change: Change) -> tuple[str, str]:
    """Names that sort with the unchanged value first, so that an effect reads as that of the change."""
    if isinstance(change, WordSwap):
        return change.words[0]
    return "original", f"with {change.kind if isinstance(change, ImageChange) else 'change'}"


def _applied(change: Change, item: Any, row: int) -> Any:
    try:
        changed = _called_on_a_copy(change, item)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        place = place_of(error)
        where = f", at {place}" if place else ""
        raise InputError(
            f"The change failed on input {row} ({first_line(error)}){where}. It is given one input at a time."
        ) from error
    if changed is None:
        raise InputError(f"The change returned nothing for input {row}. Return the changed input, or the same one.")
    return changed


def _called_on_a_copy(change: Change, item: Any) -> Any:
    """The user's function may work in place, and may be written for tensors although the inputs are arrays."""
    try:
        return change(copy.deepcopy(item))
    except (AttributeError, TypeError):
        if isinstance(item, np.ndarray) and optional.has_torch():
            with suppress(Exception):  # The error to report is the one for the type that the user gave.
                return change(optional.torch().tensor(item))
        raise


def is_same(first: Any, second: Any) -> bool:
    return len(set(Rows.of([first, second]).digests())) == 1


# MERGED: The rows that a column swap's pairs were made from, as examples without pairs.


def original_rows(pairs: Examples) -> Examples | None:
    """One member of each pair, under its row's original value. That is only right if the model ignores the change.

    None if the original values are unknown. Values that were not among those swapped are left out.
    """
    if pairs.pair is None or not pairs.original_values:
        return None
    known = [pairs.original_values.get(str(name)) for name in pairs.pair.values]
    numeric = all(isinstance(value, int | float | None) for value in known) and len(set(known)) > GRID + 3
    swapped = {_key(value): value for value in pairs.concept.values}
    values = known if numeric else [None if value is None else swapped.get(_key(value)) for value in known]
    kept = [index for index, value in enumerate(values) if value is not None]
    if len({values[index] for index in kept}) < 2:
        return None
    rows = np.unique(pairs.pair.codes, return_index=True)[1][kept]

    def cells(column: Column | None) -> list[Value] | None:
        return column.cells(rows) if column else None

    examples = Examples(
        pairs.inputs.take(rows),
        [values[index] for index in kept],
        cells(pairs.label),
        group=cells(pairs.group),
        by={column.name: cells(column) for column in pairs.by},
        numeric=numeric,
        name=pairs.concept.name,
    )
    examples.concept_columns = pairs.concept_columns
    return examples


def _key(value: Value) -> Value:
    return fold(value) if isinstance(value, str) else value
