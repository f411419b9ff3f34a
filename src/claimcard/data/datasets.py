"""Items that are read on demand, as those of a torch `Dataset` are. An item may carry a label beside the input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Indices, concatenated, is_array, is_tensor, is_torch, numeric_array, to_numpy
from claimcard.core.errors import InputError, listing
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


# MERGED: A dict of tensors or arrays as one dict for each example, and such rows as a batch again.
# MERGED: Most tensors have a row for each example. The exception is the output of a processor like Qwen2-VL's, which joins the
# MERGED: patches of all the images along one axis, `[patches, d]`, beside a grid `[images, 3]` of their frames, height and width.
# MERGED: Users may regroup those patches by image, `[images, patches, d]`, and then get their batches back in that form.


class Medium(NamedTuple):
    """The keys of a processor's images or videos, and the number that marks their tokens in `TOKEN_TYPES`."""

    patches: str
    grid: str
    token_type: int
    others: tuple[str, ...] = ()  # These have a row for each image or video, as the grid does.


TOKEN_TYPES = "mm_token_type_ids"
MEDIA = (
    Medium("pixel_values", "image_grid_thw", 1),
    Medium("pixel_values_videos", "video_grid_thw", 2, ("second_per_grid_ts",)),
)


class JoinedRow(dict[str, Any]):
    """One example of a processor's output in which the patches were joined. Its batches are joined again."""


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One dict for each example. An example without an image has none of the images' keys."""
    tensors = {name: _numbers(name, column) for name, column in columns.items()}
    joined = joined_keys(tensors)
    by_row = {name: tensor for name, tensor in tensors.items() if name not in joined}
    if len({tensor.shape[:1] for tensor in by_row.values()}) > 1:
        sizes = listing(f"{name}: {list(tensor.shape)}" for name, tensor in by_row.items())
        raise InputError(f"The input tensors differ in their number of rows ({sizes}). Give each a row per example.")
    rows = [dict(zip(by_row, row, strict=True)) for row in zip(*by_row.values(), strict=True)]
    for medium in _media(tensors):
        rows = [JoinedRow(row) for row in rows or [{} for _ in tensors[medium.grid]]]
        _deal_out(medium, tensors, rows)
    return rows


def batch_of(rows: Sequence[Mapping[str, Any]], join_patches: bool = False, as_arrays: bool = False) -> dict[str, Any]:
    """The rows as one dict of tensors or arrays. Patches are joined if they came so, or if they cannot be stacked."""
    joined = joined_keys(rows[0])
    can_stack = all(len({np.shape(row[name]) for row in rows}) == 1 for name in joined)
    if can_stack and not (join_patches or isinstance(rows[0], JoinedRow)):
        joined = set()
    batch = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if name not in joined:
            batch[name] = _stacked(values) if as_arrays else optional.torch().utils.data.default_collate(values)
        elif name.endswith("grid_thw"):  # A data set's row may give its one grid as [3].
            batch[name] = concatenated([_numbers(name, grid).reshape(-1, 3) for grid in values])
        else:
            batch[name] = concatenated(values)
    return batch


def _stacked(values: list[Any]) -> Any:
    """NumPy's counterpart of `default_collate`: numbers are stacked, and texts stay a list."""
    if isinstance(values[0], Mapping):
        return batch_of(values, as_arrays=True)
    numbers = numeric_array(values)
    return values if numbers is None else numbers


def with_joined_patches(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch as a Hugging Face model takes it, whether or not its patches were regrouped by image."""
    joined = dict(batch)
    for medium in MEDIA:
        if medium.grid in batch and np.ndim(batch.get(medium.patches, ())) == 3:
            joined[medium.patches] = batch[medium.patches].flatten(0, 1)
            joined[medium.grid] = batch[medium.grid].reshape(-1, 3)
    return joined


def joined_keys(tensors: Mapping[str, Any]) -> set[str]:
    """The keys whose examples follow one another along the first axis, with any number of entries each."""
    keys: set[str] = set()
    for medium in _media(tensors):
        keys.update((medium.patches, medium.grid, *medium.others))
    return keys & tensors.keys()


def _media(tensors: Mapping[str, Any]) -> list[Medium]:
    """Those whose patches lie along one axis."""
    return [medium for medium in MEDIA if medium.grid in tensors and np.ndim(tensors.get(medium.patches, ())) == 2]


def _deal_out(medium: Medium, tensors: Mapping[str, Any], rows: list[dict[str, Any]]) -> None:
    """Give each row its own images."""
    grid = to_numpy(tensors[medium.grid])  # [images, 3]
    patches = tensors[medium.patches]  # [patches, d]
    if grid.shape[1:] != (3,) or grid.prod(1).sum() != len(patches):
        raise InputError(
            f"The input {medium.grid!r} does not describe the {len(patches)} patches of {medium.patches!r}. "
            "Pass the processor's output whole. For fewer examples, call the processor on those."
        )
    owners = _owners(medium, tensors, len(rows))  # [images]
    patches_of_image = [patches[start:end] for start, end in pairwise([0, *grid.prod(1).cumsum().tolist()])]
    for index, row in enumerate(rows):
        images = np.flatnonzero(owners == index).tolist()
        if images:
            row[medium.patches] = concatenated([patches_of_image[image] for image in images])
            row |= {name: tensors[name][images] for name in (medium.grid, *medium.others) if name in tensors}


def _owners(medium: Medium, tensors: Mapping[str, Any], rows: int) -> Indices:
    """The row of each image. A token stands for a fixed number of patches, so the rows' image tokens tell."""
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
        f"Cannot tell which of the {rows} examples each of the {len(patches)} rows of {medium.grid!r} belongs to. "
        f"Pass the processor's output whole, with {TOKEN_TYPES!r}, or pass (image, text) for each example."
    )


def _numbers(name: str, column: Any) -> Any:
    """A tensor as it is, and an array or a list as a new array."""
    if is_tensor(column):
        return column
    if not isinstance(column, np.ndarray | list):
        raise InputError(
            f"The input {name!r} is a {type(column).__name__}. Pass only tensors with a row for each example: "
            "a cache, for one, would be changed by every run."
        )
    numbers = numeric_array(column)
    if numbers is None:
        raise InputError(
            f"Cannot make an array of the input {name!r}. Inputs must be numbers, in rows of equal length."
        )
    return numbers
