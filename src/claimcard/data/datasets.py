"""Lazily loaded items, such as those of a torch `Dataset`, and conversion between dicts of tensors and rows.

A dataset item may carry a label, which is separated from the input.

Most tensors in a dict have one row per example. The exception is the output of a processor such as Qwen2-VL's, which
concatenates the patches of all images into `[patches, d]`, with an `[images, 3]` grid of frames, height and width. If
the user regroups the patches as `[images, patches, d]`, batches keep that shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Indices, concatenated, is_array, is_tensor, is_torch, numeric_array, to_numpy
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, listing
from claimcard.data.words import is_unspaced

LABEL_KEYS = ("label", "labels")
TOKEN_TYPES = "mm_token_type_ids"


class DatasetInputs:
    """A view of a `Dataset` that removes the labels from its items."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        return _extract_input(self.dataset[row], row)

    def notes(self) -> list[str]:
        """Return a note on what is dropped from each item, unless it is only a single label."""
        item = self.dataset[0]
        rest = item[1:] if isinstance(item, tuple | list) else ()
        if not rest or (len(rest) == 1 and _is_scalar(rest[0])):
            return []
        return [f"Each item of the dataset has {len(item)} parts. The first is the input; the rest count as labels."]


@dataclass(frozen=True)
class Subset:
    """A lazy view of some rows of `items`."""

    items: Any
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return self.items[self.rows[row]]


@dataclass(frozen=True)
class Concatenation:
    """A lazy view of the rows of `first` followed by those of `second`."""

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


def wrap_stream(items: list[Any]) -> Any:
    """Wrap the items of an `IterableDataset`. A tuple of texts or scalars is one input, not an input with labels."""
    first = items[0] if items else None
    if isinstance(first, tuple | list) and first:
        has_labels = isinstance(first[0], Mapping) or len(_shape(first[0])) > 0
    else:
        has_labels = isinstance(first, Mapping)
    return DatasetInputs(items) if has_labels else items


def _extract_input(item: Any, row: int) -> Any:
    """Return an item's input: a dict without its label, or the first part of a tuple whose other parts are labels."""
    if isinstance(item, Mapping):
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}
    if not isinstance(item, tuple | list) or not item:
        return item
    for number, part in enumerate(item[1:], start=2):
        is_last = number == len(item)
        if not (_is_scalar(part) or _is_one_word(part) or (is_last and _is_label_vector(part, item[0]))):
            description = f"of shape {list(_shape(part))}" if _shape(part) else f"a {type(part).__name__}"
            raise InputError(
                f"Item {row} of the dataset has {len(item)} parts, and part {number} ({description}) may be an input, "
                "such as a mask, or a label. If the model takes it, name each input as the model's forward does: "
                "pass {'input_ids': ids, 'attention_mask': mask}, or let each item be such a dict. For two texts, or "
                "an image and a text, pass a list of pairs. If it is a label, leave it out of the dataset."
            )
    return item[0]


def _shape(part: Any) -> tuple[int, ...]:
    if is_array(part):
        return tuple(part.shape)
    return (len(part),) if isinstance(part, list) else ()


def _is_scalar(part: Any) -> bool:
    is_sequence = is_array(part) or isinstance(part, list)
    return part is None or isinstance(part, Number | np.bool_) or (is_sequence and np.prod(_shape(part)) == 1)


def _is_one_word(part: Any) -> bool:
    """Whether this looks like a class name, a file name or an id, and not a second text."""
    return isinstance(part, str) and len(part.split()) <= 1 and not is_unspaced(part)


def _is_label_vector(part: Any, first: Any) -> bool:
    """Whether this is a label vector, such as a one-hot vector, and not a mask with an entry for each position."""
    shape = _shape(part)
    if len(shape) != 1:
        return False
    is_image = len(_shape(first)) == 3 and _shape(first)[0] <= 4  # [channels, height, width]
    return is_image or shape[0] not in _shape(first)


class _MediaKeys(NamedTuple):
    """A processor's keys for images or videos, and the value that marks their tokens under `TOKEN_TYPES`."""

    patches: str
    grid: str
    token_type: int
    others: tuple[str, ...] = ()  # Keys with one row per image or video, like the grid.


MEDIA = (
    _MediaKeys("pixel_values", "image_grid_thw", 1),
    _MediaKeys("pixel_values_videos", "video_grid_thw", 2, ("second_per_grid_ts",)),
)


class JoinedRow(dict[str, Any]):
    """One example from a processor output with concatenated patches. Its batches are concatenated in the same way."""


def split_rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Split a dict of tensors into one dict per example. An example without an image has no image keys."""
    tensors = {name: _to_array(name, column) for name, column in columns.items()}
    joined = joined_keys(tensors)
    by_row = {name: tensor for name, tensor in tensors.items() if name not in joined}
    if len({tensor.shape[:1] for tensor in by_row.values()}) > 1:
        sizes = listing(f"{name}: {list(tensor.shape)}" for name, tensor in by_row.items())
        raise InputError(f"The input tensors differ in their number of rows ({sizes}). Give each a row per example.")
    check_rows(max(map(len, by_row.values()), default=0), "the inputs")
    rows = [dict(zip(by_row, row, strict=True)) for row in zip(*by_row.values(), strict=True)]
    for medium in _joined_media(tensors):
        rows = [JoinedRow(row) for row in rows or [{} for _ in tensors[medium.grid]]]
        _assign_media(medium, tensors, rows)
    return rows


def collate_rows(
    rows: Sequence[Mapping[str, Any]], join_patches: bool = False, as_arrays: bool = False
) -> dict[str, Any]:
    """Collate rows into one dict. Patches are concatenated if they were originally, or if they cannot be stacked."""
    joined = joined_keys(rows[0])
    can_stack = all(len({np.shape(row[name]) for row in rows}) == 1 for name in joined)
    if can_stack and not (join_patches or isinstance(rows[0], JoinedRow)):
        joined = set()
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if name not in joined:
            batch[name] = _collate_arrays(values) if as_arrays else optional.torch().utils.data.default_collate(values)
        elif name.endswith("grid_thw"):  # A dataset row may store its single grid with shape [3].
            batch[name] = concatenated([_to_array(name, grid).reshape(-1, 3) for grid in values])
        else:
            batch[name] = concatenated(values)
    return batch


def _collate_arrays(values: list[Any]) -> Any:
    """Collate like `default_collate`, but with NumPy: numbers are stacked, and strings remain a list."""
    if isinstance(values[0], Mapping):
        return collate_rows(values, as_arrays=True)
    numbers = numeric_array(values)
    return values if numbers is None else numbers


def with_joined_patches(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten patches that were regrouped by image, as a Hugging Face model expects."""
    joined = dict(batch)
    for medium in MEDIA:
        if medium.grid in batch and np.ndim(batch.get(medium.patches, ())) == 3:
            joined[medium.patches] = batch[medium.patches].flatten(0, 1)
            joined[medium.grid] = batch[medium.grid].reshape(-1, 3)
    return joined


def joined_keys(tensors: Mapping[str, Any]) -> set[str]:
    """Return the keys whose examples are concatenated along the first axis, each with any number of entries."""
    keys: set[str] = set()
    for medium in _joined_media(tensors):
        keys.update((medium.patches, medium.grid, *medium.others))
    return keys & tensors.keys()


def _joined_media(tensors: Mapping[str, Any]) -> list[_MediaKeys]:
    """Return the media whose patches are concatenated along one axis."""
    return [medium for medium in MEDIA if medium.grid in tensors and np.ndim(tensors.get(medium.patches, ())) == 2]


def _assign_media(medium: _MediaKeys, tensors: Mapping[str, Any], rows: list[dict[str, Any]]) -> None:
    """Add to each row the patches and grids of its own images."""
    grid = to_numpy(tensors[medium.grid])  # [images, 3]
    patches = tensors[medium.patches]  # [patches, d]
    if grid.shape[1:] != (3,) or grid.prod(1).sum() != len(patches):
        raise InputError(
            f"The input {medium.grid!r} does not describe the {len(patches)} patches of {medium.patches!r}. Pass the "
            "processor's complete output. To use a subset, call the processor on that subset."
        )
    image_rows = _row_of_each_image(medium, tensors, len(rows))  # [images]
    patches_of_image = [patches[start:end] for start, end in pairwise([0, *grid.prod(1).cumsum().tolist()])]
    for index, row in enumerate(rows):
        images = np.flatnonzero(image_rows == index).tolist()
        if images:
            row[medium.patches] = concatenated([patches_of_image[image] for image in images])
            row |= {name: tensors[name][images] for name in (medium.grid, *medium.others) if name in tensors}


def _row_of_each_image(medium: _MediaKeys, tensors: Mapping[str, Any], rows: int) -> Indices:
    """Return the row of each image, inferred from the rows' image tokens. Each token covers equally many patches."""
    patches = to_numpy(tensors[medium.grid]).prod(1)  # [images]
    if TOKEN_TYPES in tensors:
        tokens = (to_numpy(tensors[TOKEN_TYPES]) == medium.token_type).sum(1)  # [rows]
        row_ends = tokens.cumsum() * (patches.sum() // max(tokens.sum(), 1))
        image_ends = patches.cumsum()
        if row_ends[-1] == image_ends[-1] and np.isin(row_ends, [0, *image_ends]).all():
            return np.searchsorted(row_ends, image_ends)
    elif len(patches) == rows:
        return np.arange(rows)
    raise InputError(
        f"Cannot determine which of the {rows} examples each of the {len(patches)} rows of {medium.grid!r} belongs to. "
        f"Pass the processor's complete output, including {TOKEN_TYPES!r}, or pass (image, text) for each example."
    )


def _to_array(name: str, column: Any) -> Any:
    """Return a tensor unchanged, and convert an array or a list to a new array."""
    if is_tensor(column):
        return column
    if not isinstance(column, np.ndarray | list):
        raise InputError(
            f"The input {name!r} is a {type(column).__name__}. Pass only tensors with a row for each example: a cache, "
            "for example, would be modified by every run."
        )
    numbers = numeric_array(column)
    if numbers is None:
        raise InputError(
            f"Cannot make an array of the input {name!r}. Inputs must be numbers, in rows of equal length."
        )
    return numbers
