"""Making counterfactual pairs from inputs that have none.

An audit is strongest when each input has a partner that differs only in the concept. Here a change is applied to every
input to make that partner, and whatever makes the pairs less trustworthy is counted for the card.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image

from claimcard.core.blame import place_of
from claimcard.core.errors import InputError, first_line, listing
from claimcard.data import tabular
from claimcard.data.changes import ImageChange, WordSwap
from claimcard.data.column_swap import ColumnSwap
from claimcard.data.columns import Column
from claimcard.data.depth import is_16_bit_grey
from claimcard.data.examples import Examples
from claimcard.data.frames import JOINER, copies_of, frame_cells, frame_columns, frame_inputs, input_columns
from claimcard.data.images import open_image
from claimcard.data.inputs import Inputs
from claimcard.data.table_pairs import column_swaps, row_by_row, swap_columns, with_next_value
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
        inputs: Any form of inputs that `Examples` takes. With a `DataFrame`, `label`, `group` and `by` may name its
            columns, and the label's and the group's are then no inputs.
        change: A `WordSwap`, an `ImageChange`, a `ColumnSwap`, or any function from one input to its counterpart. A
            list of `ColumnSwap` gives every combination of their values. A function gets a row of a table as a tensor
            if the table holds only numbers, and otherwise as a `Series`.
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
    roles = {"label": label, "group": group}
    withheld = []
    if frame_columns(inputs) is not None:
        withheld = [role for role in roles.values() if isinstance(role, str)] + copies_of(inputs, label)
        roles = {title: frame_cells(inputs, role) if isinstance(role, str) else role for title, role in roles.items()}
        if not isinstance(by, Mapping):
            by = {title: title for title in ([by] if isinstance(by, str) else by or ())}
        by = {title: frame_cells(inputs, role) if isinstance(role, str) else role for title, role in by.items()}
        if withheld:
            inputs = inputs.drop(columns=withheld) if tabular.is_frame(inputs) else inputs.remove_columns(withheld)
    if not isinstance(by, Mapping | None):
        raise InputError("Only a DataFrame or a Hugging Face Dataset has columns to name. Pass by={name: values}.")

    swaps = column_swaps(change)
    if swaps:
        if values is not None:
            raise InputError("A ColumnSwap names its own values. Give them there, and leave out values=.")
        table = _as_table(inputs)
        made = _swapped(table, swaps, placebo, keep_columns=frame_columns(inputs) is not None)
        count = len(table)
        name = JOINER.join(str(swap.column) for swap in swaps) if name == "concept" else name
    else:
        source = Inputs.of(inputs)
        made = pair_up(source, change, placebo, values)
        count = len(source)

    def by_member(title: str, cells: Any) -> Any:
        if cells is None:
            return None
        return Column.of(title, cells, count).cells(np.array(made.rows))

    examples = Examples(
        made.members,
        made.values,
        by_member("label", roles["label"]),
        made.rows,
        by_member("group", roles["group"]),
        placebo=made.placebo,
        by={title: by_member(title, cells) for title, cells in (by or {}).items()},
        name=name,
    )
    examples.notes = made.notes
    examples.untouched = made.untouched
    if frame_columns(inputs):
        examples.input_names = list(map(str, frame_columns(inputs) or () if swaps else input_columns(inputs)))
        examples.concept_columns = [str(swap.column) for swap in swaps]
    return examples


def _as_table(inputs: Any) -> tabular.Frame:
    import pandas as pd

    if frame_columns(inputs) is not None:
        return inputs if tabular.is_frame(inputs) else inputs.to_pandas()
    given = Inputs.of(inputs)
    if given.table(given.rows) is None:
        raise InputError("A ColumnSwap needs a table. Pass a DataFrame, or an array of [rows, columns].")
    return pd.DataFrame(given.take(given.rows).cpu().numpy())


def table_inputs(table: tabular.Frame) -> Inputs:
    """Rows whose every column is an input. Numbers alone are a tensor, unless the model asks for the table."""
    cells = frame_inputs(table, list(table.columns))
    return Inputs.of_columns(
        cells if isinstance(cells, np.ndarray) and cells.ndim == 2 else table, tabular.Source.of(table)
    )


def _swapped(table: tabular.Frame, swaps: list[ColumnSwap], placebo: Any, keep_columns: bool) -> MadePairs:
    swapped = swap_columns(table, swaps)
    for warning in swapped.warnings:
        warnings.warn(warning, stacklevel=3)
    notes = list(swapped.warnings)
    twins = None
    if placebo:
        twins = changed_table(swapped.members, placebo)
        notes += _placebo_notes(same_rows(swapped.members, twins).tolist())

    def as_given(rows: tabular.Frame) -> Inputs:
        return table_inputs(rows) if keep_columns else Inputs.of(rows.to_numpy())

    placebo_inputs = None if twins is None else as_given(twins)
    return MadePairs(as_given(swapped.members), swapped.values, swapped.rows.tolist(), placebo_inputs, [], notes)


def changed_table(table: tabular.Frame, change: Any) -> tabular.Frame:
    if isinstance(change, ColumnSwap):
        return with_next_value(table, change)
    return row_by_row(table, lambda row, number: _applied(change, row, number))


def same_rows(first: tabular.Frame, second: tabular.Frame) -> Any:
    first = first.astype(object).reset_index(drop=True)
    second = second.astype(object).reset_index(drop=True)
    return ((first == second) | (first.isna() & second.isna())).all(axis=1).to_numpy()


def _paired_rows(table: tabular.Frame, change: Any) -> tuple[tabular.Frame, list[int]]:
    """The members of the pairs that a function makes of a table, and the row of each."""
    import pandas as pd

    changed = changed_table(table, change)
    touched = np.flatnonzero(~same_rows(table, changed))
    in_turn = np.stack([touched, touched + len(table)], axis=1).ravel()
    members = pd.concat([table, changed], ignore_index=True).take(in_turn).reset_index(drop=True)
    return members, np.repeat(touched, 2).tolist()


def pair_up(inputs: Inputs, change: Any, placebo: Any, values: Sequence[str] | None) -> MadePairs:
    names = list(values or value_names(change))
    if len(names) != 2 or isinstance(values, str) or names[0] == names[1]:
        raise InputError(f"values is {values!r}. Give two different names: before the change, and after it.")

    members: Any = []
    rows: list[int] = []
    if inputs.kind == "frame":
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
    twins = None
    if placebo and inputs.kind == "frame":
        twins = changed_table(members, placebo)
        notes += _placebo_notes(same_rows(members, twins).tolist())
    elif placebo:
        twins = [_applied(placebo, member, row) for member, row in zip(members, rows, strict=True)]
        notes += _placebo_notes(list(map(is_same, members, twins)))
    notes += inputs.notes
    members = _with_columns(members, inputs)
    twins = None if twins is None else _with_columns(twins, inputs)
    return MadePairs(members, names * (len(rows) // 2), rows, twins, untouched, notes)


def _with_columns(rows: Any, like: Inputs) -> Any:
    """Rows that came from a table keep its columns, for a model that asks for them."""
    if like.kind == "frame":
        return table_inputs(rows)
    if like.kind != "tensor" or like.source is None:
        return rows
    made = Inputs.of(rows)
    numbers = made.table(made.rows)
    if numbers is None or numbers.shape[1] != like.source.frame.shape[1]:
        return rows
    return Inputs.of_columns(rows, tabular.Source.of(tabular.with_numbers(like.source.frame, numbers)))


def pair_of_item(item: Any, change: Change, row: int) -> tuple[Any, Any]:
    # A copy of a 16-bit image forgets the range that its file declared.
    if isinstance(item, PathLike) or (isinstance(item, Image.Image) and is_16_bit_grey(item)):
        item = open_image(item)
    # A text may have either value to begin with, so a swap writes both. Any other change starts from the first.
    if isinstance(change, WordSwap):
        return change.versions(item)
    return item, _applied(change, item, row)


def _swap_notes(swap: WordSwap, inputs: Inputs, members: list[str], rows: list[int]) -> list[str]:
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
        changed = change(copy.deepcopy(item))  # The user's function may work in place.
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


def is_same(first: Any, second: Any) -> bool:
    return len(set(Inputs.of([first, second]).digests())) == 1
