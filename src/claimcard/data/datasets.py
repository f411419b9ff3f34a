"""Items that are read on demand, as those of a torch `Dataset` are. An item may carry a label beside the input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from claimcard.core.arrays import is_array, is_torch
from claimcard.core.errors import InputError
from claimcard.data.words import is_unspaced

LABEL_KEYS = ("label", "labels")


class DatasetInputs:
    """A `Dataset` without the labels that its items carry."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return input_of(self.dataset[row], row)

    def notes(self) -> list[str]:
        """Says what is left out of each item, unless that is the usual single label."""
        item = self.dataset[0]
        rest = item[1:] if isinstance(item, tuple | list) else ()
        if not rest or (len(rest) == 1 and _is_one_number(rest[0])):
            return []
        return [f"Each item of the dataset has {len(item)} parts. The model got the first; the rest count as labels."]


@dataclass(frozen=True)
class Subset:
    """Some rows of other items, which are still read on demand."""

    items: Any
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.items[self.rows[row]]


@dataclass(frozen=True)
class Concatenation:
    """The rows of `first` and then those of `second`, still read on demand."""

    first: Any
    second: Any

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row]
        return self.first[row] if row < len(self.first) else self.second[row - len(self.first)]


def is_dataset(value: Any) -> bool:
    return is_torch(value, "torch.utils.data.Dataset")


def is_stream(value: Any) -> bool:
    return is_torch(value, "torch.utils.data.IterableDataset")


def streamed(items: list[Any]) -> Any:
    """The items of an `IterableDataset`. A tuple of texts, or of single numbers, is one input."""
    first = items[0] if items else None
    if isinstance(first, tuple | list) and first:
        has_labels = isinstance(first[0], Mapping) or len(_shape(first[0])) > 0
    else:
        has_labels = isinstance(first, Mapping)
    return DatasetInputs(items) if has_labels else items


def input_of(item: Any, row: int) -> Any:
    """A dict without its label, or the first part of a tuple whose other parts can only be labels."""
    if isinstance(item, Mapping):
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}
    if not isinstance(item, tuple | list) or not item:
        return item
    for place, part in enumerate(item[1:], start=2):
        is_last = place == len(item)
        if not (_is_one_number(part) or _is_one_word(part) or (is_last and _is_target(part, item[0]))):
            described = f"of shape {list(_shape(part))}" if _shape(part) else f"a {type(part).__name__}"
            raise InputError(
                f"Item {row} of the dataset has {len(item)} parts, and part {place} ({described}) may be an input, "
                "such as a mask, or a label. If the model takes it, name each input as the model's forward does: "
                "pass {'input_ids': ids, 'attention_mask': mask}, or let each item be such a dict. For two texts, or "
                "an image and a text, pass a list of pairs. If it is a label, leave it out of the dataset."
            )
    return item[0]


def _shape(part: Any) -> tuple[int, ...]:
    if is_array(part):
        return tuple(part.shape)
    return (len(part),) if isinstance(part, list) else ()


def _is_one_number(part: Any) -> bool:
    return part is None or isinstance(part, Number | np.bool_) or (_is_sequence(part) and np.prod(_shape(part)) == 1)


def _is_sequence(part: Any) -> bool:
    return is_array(part) or isinstance(part, list)


def _is_one_word(part: Any) -> bool:
    """A class's name, a file's name or an id, and not a second text."""
    return isinstance(part, str) and len(part.split()) <= 1 and not is_unspaced(part)


def _is_target(part: Any, first: Any) -> bool:
    """A row of labels, such as a one-hot vector. A mask is told from it by having an entry for each position."""
    shape = _shape(part)
    if len(shape) != 1:
        return False
    is_image = len(_shape(first)) == 3 and _shape(first)[0] <= 4  # [channels, height, width]
    return is_image or shape[0] not in _shape(first)
