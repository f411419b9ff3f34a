"""Making counterfactual pairs from inputs that have none."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image

from claimcard.core.blame import place_of
from claimcard.core.errors import InputError, first_line, listing
from claimcard.data.changes import ImageChange, WordSwap
from claimcard.data.columns import Column
from claimcard.data.depth import is_16_bit_grey
from claimcard.data.examples import Examples
from claimcard.data.frames import frame_columns, input_columns
from claimcard.data.images import open_image
from claimcard.data.inputs import Inputs
from claimcard.data.words import is_unspaced

Change = Callable[[Any], Any]


@dataclass(frozen=True)
class Made:
    """Pairs, member by member. `rows` gives each member's row in the inputs."""

    members: list[Any]
    values: list[str]
    rows: list[int]
    placebo: list[Any] | None
    untouched: list[int]
    notes: list[str]


def make_pairs(
    inputs: Any,
    change: Change,
    *,
    placebo: Change | None = None,
    values: Sequence[str] | None = None,
    label: Any = None,
    group: Any = None,
    by: Mapping[str, Any] | None = None,
    name: str = "concept",
) -> Examples:
    """Pair each input with a copy in which only the concept differs. A pair's id is its input's row.

    Rows that the change does not touch make no pair. They are listed in the result's `untouched`, and counted on
    the card.

    Args:
        change: A `WordSwap`, an `ImageChange`, or any function from one input to its counterpart.
        placebo: The same, for an incidental detail.
        values: What to call the two concept values.
        label: As for `Examples`, with a value for each input. So are `group` and `by`.
    """
    source = Inputs.of(inputs)
    made = pair_up(source, change, placebo, values)

    def repeated(title: str, cells: Any) -> Any:
        return None if cells is None else Column.of(title, cells, len(source)).cells(np.array(made.rows))

    examples = Examples(
        made.members,
        made.values,
        repeated("label", label),
        made.rows,
        repeated("group", group),
        placebo=made.placebo,
        by={title: repeated(title, cells) for title, cells in (by or {}).items()},
        name=name,
    )
    examples.notes, examples.untouched = made.notes, made.untouched
    examples.input_names = list(map(str, input_columns(inputs))) if frame_columns(inputs) else []
    return examples


def pair_up(inputs: Inputs, change: Change, placebo: Change | None, values: Sequence[str] | None) -> Made:
    names = list(values or _value_names(change))
    if len(names) != 2 or isinstance(values, str) or names[0] == names[1]:
        raise InputError(f"values is {values!r}. Give two different names: before the change, and after it.")
    members: list[Any] = []
    rows, untouched = [], []
    mixed = ambiguous = unspaced = 0
    for row in range(len(inputs)):
        item = inputs.items[row]
        # A copy of a 16-bit image forgets the range that its file declared.
        if isinstance(item, PathLike) or (isinstance(item, Image.Image) and is_16_bit_grey(item)):
            item = open_image(item)
        pair = change.versions(item) if isinstance(change, WordSwap) else (item, _applied(change, item, row))
        if _same(*pair):
            untouched.append(row)
            continue
        members += pair
        rows += [row, row]
        if isinstance(change, WordSwap):
            mixed += item not in pair
            ambiguous += change.ambiguous(item)
            unspaced += is_unspaced(item) and change._matches_unspaced(item)
    if not members:
        raise InputError(f"The change touches none of the {len(inputs)} inputs. Check its words, or its amount.")
    twins = [_applied(placebo, member, row) for member, row in zip(members, rows, strict=True)] if placebo else None
    idle = sum(map(_same, members, twins or ()))
    if idle == len(members):
        raise InputError("The placebo change touches none of the pairs. Check its words, or leave it out.")
    counts = {
        f"of {len(inputs)} inputs were not touched by the change, and make no pair (rows {listing(untouched, 5)})": len(
            untouched
        ),
        "text(s) had words of both values, so both members of their pairs are edited": mixed,
        "text(s) had a word that stands for several; the first listed was used, so read them": ambiguous,
        "text(s) have no spaces between words, so a word also matched inside longer ones; read them": unspaced,
        "member(s) were not touched by the placebo change, which lowers the noise that is subtracted": idle,
    }
    notes = [f"{count} {text}." for text, count in counts.items() if count]
    notes += inputs.notes
    return Made(members, names * (len(members) // 2), rows, twins, untouched, notes)


def _value_names(change: Change) -> tuple[str, str]:
    """Names that sort with the unchanged value first, so that an effect reads as that of the change."""
    if isinstance(change, WordSwap):
        return change.words[0]
    return "original", f"with {change.kind if isinstance(change, ImageChange) else 'change'}"


def _applied(change: Change, item: Any, row: int) -> Any:
    try:
        changed = change(copy.deepcopy(item))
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


def _same(first: Any, second: Any) -> bool:
    return len(set(Inputs.of([first, second]).digests())) == 1
