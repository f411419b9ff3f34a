"""Making counterfactual pairs from inputs that have none.

An audit is strongest when each input has a partner that differs only in the concept. Here a change is applied to every
input to make that partner, and whatever makes the pairs less trustworthy is counted for the card.
"""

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
class MadePairs:
    """Pairs, member by member: the two members of each are next to each other.

    Attributes:
        values: Each member's concept value.
        rows: Each member's row in the inputs, which is also its pair's id.
        placebo: Each member's placebo twin.
        untouched: The rows that the change left as they were, and that so have no pair.
    """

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
    """Pair each input with a copy in which only the concept differs.

    Args:
        inputs: Any form of inputs that `Examples` takes.
        change: A `WordSwap`, an `ImageChange`, or any function from one input to its counterpart.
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

    Example:
        >>> pairs = cc.make_pairs(["he is late", "it rains", "she left"], cc.WordSwap({"he": "she"}))
        >>> pairs
        <Examples: 4 text inputs, 2 pairs; 'he', 'she'>
        >>> pairs.untouched
        [1]
    """
    source = Inputs.of(inputs)
    made = pair_up(source, change, placebo, values)

    def by_member(title: str, cells: Any) -> Any:
        if cells is None:
            return None
        return Column.of(title, cells, len(source)).cells(np.array(made.rows))

    examples = Examples(
        made.members,
        made.values,
        by_member("label", label),
        made.rows,
        by_member("group", group),
        placebo=made.placebo,
        by={title: by_member(title, cells) for title, cells in (by or {}).items()},
        name=name,
    )
    examples.notes = made.notes
    examples.untouched = made.untouched
    if frame_columns(inputs):
        examples.input_names = list(map(str, input_columns(inputs)))
    return examples


def pair_up(inputs: Inputs, change: Change, placebo: Change | None, values: Sequence[str] | None) -> MadePairs:
    names = list(values or _value_names(change))
    if len(names) != 2 or isinstance(values, str) or names[0] == names[1]:
        raise InputError(f"values is {values!r}. Give two different names: before the change, and after it.")

    members: list[Any] = []
    rows = []
    untouched = []
    for row in range(len(inputs)):
        pair = _pair_of(inputs.items[row], change, row)
        if _same(*pair):
            untouched.append(row)
        else:
            members += pair
            rows += [row, row]
    if not members:
        raise InputError(f"The change touches none of the {len(inputs)} inputs. Check its words, or its amount.")

    notes = []
    if untouched:
        notes.append(
            f"{len(untouched)} of {len(inputs)} inputs were not touched by the change, and make no pair "
            f"(rows {listing(untouched, 5)})."
        )
    if isinstance(change, WordSwap):
        notes += _swap_notes(change, inputs, members, rows)
    twins = None
    if placebo:
        twins = [_applied(placebo, member, row) for member, row in zip(members, rows, strict=True)]
        notes += _placebo_notes(members, twins)
    notes += inputs.notes
    return MadePairs(members, names * (len(members) // 2), rows, twins, untouched, notes)


def _pair_of(item: Any, change: Change, row: int) -> tuple[Any, Any]:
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


def _placebo_notes(members: list[Any], twins: list[Any]) -> list[str]:
    unchanged = sum(map(_same, members, twins))
    if unchanged == len(members):
        raise InputError("The placebo change touches none of the pairs. Check its words, or leave it out.")
    if not unchanged:
        return []
    return [f"{unchanged} member(s) were not touched by the placebo change, which lowers the noise that is subtracted."]


def _value_names(change: Change) -> tuple[str, str]:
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


def _same(first: Any, second: Any) -> bool:
    return len(set(Inputs.of([first, second]).digests())) == 1
