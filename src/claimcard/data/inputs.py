"""The model's inputs, in any accepted form, behind one way of taking rows."""

import hashlib
import os.path
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.data import tabular
from claimcard.data.datasets import DatasetInputs, streamed
from claimcard.data.depth import may_be_underfilled
from claimcard.data.dicts import batch_of, rows_of
from claimcard.data.frames import frame_columns, frame_inputs, frame_source
from claimcard.data.images import SUFFIXES, check_depth, check_image
from claimcard.data.limits import LONGEST_TEXT, MOST_ROWS, check_rows

Kind = Literal["tensor", "frame", "dict", "text", "image", "text pair", "image and text"]


@dataclass(frozen=True, eq=False)
class Inputs:
    """Rows of one kind. `items` is a tensor, a `DataFrame`, or else a sequence with one input for each row.

    Attributes:
        notes: What the card should say of how they were read.
        source: The table that they were taken from, whole, until a model has chosen its columns.
        was_array: Whether these numbers were given as NumPy's, so that a predictor should get them so.
    """

    kind: Kind
    items: Any
    notes: tuple[str, ...] = ()
    source: tabular.Source | None = None
    was_array: bool = False

    @classmethod
    def of(cls, value: Any) -> "Inputs":
        """Accept any of the forms that `Examples` lists."""
        if isinstance(value, Inputs):
            return value
        if frame_columns(value) is not None:
            return cls.of_columns(frame_inputs(value), frame_source(value))
        items = _as_rows(value)
        if isinstance(items, list):
            items = _with_image_paths(items)
            kind = _common_kind(items)
        else:
            # A tensor's rows are alike, and a `Dataset` is read on demand, so the first row speaks for all.
            kind = _kind_of(items[0], 0)
        notes = items.notes() if isinstance(items, DatasetInputs) else []
        given_first = value[0] if isinstance(value, list | tuple) else value
        was_array = kind == "tensor" and not isinstance(given_first, Tensor | Dataset)
        return cls(kind, items, (*notes, *_depth_notes(kind, items)), was_array=was_array)

    @classmethod
    def of_columns(cls, cells: Any, source: tabular.Source | None) -> "Inputs":
        """Some columns of a table: texts, images, tokens or numbers, or else a `DataFrame` that stays one."""
        if not tabular.is_frame(cells):
            return replace(cls.of(cells), source=source)
        check_rows(len(cells), "the inputs")
        if not len(cells):
            raise InputError("There are no inputs. Pass at least one example.")
        return cls("frame", cells.reset_index(drop=True), source=source)

    def holding(self, table: tabular.Frame) -> "Inputs":
        """Other rows with the same columns, in the form that these have."""
        if self.kind == "frame":
            return Inputs("frame", table.reset_index(drop=True))
        dtype = _tensor(self.items[0]).dtype
        return Inputs("tensor", torch.tensor(table.to_numpy()).to(dtype), was_array=self.was_array)

    @property
    def rows(self) -> Indices:
        return np.arange(len(self))

    @property
    def is_text(self) -> bool:
        """Whether a row is nothing but text."""
        return self.kind in ("text", "text pair")

    def __len__(self) -> int:
        return len(self.items)

    def take(self, rows: Indices) -> Any:
        """A copy of these rows: a tensor, a `DataFrame`, a dict of tensors, or a list of texts or images."""
        if self.kind == "frame":
            return self.items.take(rows).reset_index(drop=True)
        if isinstance(self.items, Tensor):
            return self.items[torch.as_tensor(rows)].detach()
        items = [self.items[row] for row in rows.tolist()]
        if self.kind == "tensor":
            return torch.stack([_tensor(item) for item in items]).detach()
        return batch_of(items) if self.kind == "dict" else items

    def table(self, rows: Indices) -> Floats | None:
        """These rows as `[rows, columns]`, if each input is a flat row of numbers."""
        if self.kind != "tensor" or (first := _tensor(self.items[0])).ndim != 1:
            return None
        alike = isinstance(self.items, Tensor) or all(len(self.items[row]) == len(first) for row in rows)
        return to_floats(self.take(rows)) if alike else None

    def subset(self, rows: Indices) -> "Inputs":
        """These rows, with a `Dataset` still read on demand."""
        if self.kind == "frame" or isinstance(self.items, Tensor):
            return Inputs(self.kind, self.take(rows), was_array=self.was_array)
        return Inputs(self.kind, torch.utils.data.Subset(self.items, rows.tolist()), was_array=self.was_array)

    def copied(self, rows: Indices) -> "Inputs":
        """These rows, with no tie to the others."""
        if self.kind == "frame" or isinstance(self.items, Tensor):
            return self.subset(rows)
        return self.of_the_same_kind([self.items[row] for row in rows.tolist()])

    def of_the_same_kind(self, items: Sequence[Any]) -> "Inputs":
        """Other rows, given one by one."""
        if self.kind == "tensor" and len({item.shape for item in items}) == 1:
            return Inputs("tensor", torch.stack([_tensor(item) for item in items]), was_array=self.was_array)
        return Inputs(self.kind, list(items), was_array=self.was_array)

    def followed_by(self, other: "Inputs") -> "Inputs":
        """These rows, then those of `other`."""
        if other.kind != self.kind:
            raise InputError(f"Cannot mix {self.kind} inputs with {other.kind} inputs. Pass one kind only.")
        parts = (self.items, other.items)
        if self.kind == "frame":
            import pandas as pd

            return Inputs(self.kind, pd.concat(parts, ignore_index=True))
        if all(isinstance(part, Tensor) for part in parts) and self.items.shape[1:] == other.items.shape[1:]:
            return Inputs(self.kind, torch.cat(parts), was_array=self.was_array)
        return Inputs(self.kind, torch.utils.data.ConcatDataset(parts), was_array=self.was_array)

    def digests(self) -> list[bytes]:
        """A hash of each row's content."""
        if self.kind == "frame":
            return tabular.row_digests(self.items)
        if isinstance(self.items, Tensor):
            return [hashlib.sha256(row).digest() for row in _bytes(self.items).reshape(len(self), -1)]
        return [hashlib.sha256(_content(self.items[row])).digest() for row in range(len(self))]

    def describe(self, row: int) -> str | None:
        """A row's cells, text or file name, if it has one."""
        if self.kind == "frame":
            return tabular.described(self.items, row)
        if self.kind in ("tensor", "dict"):
            return None
        item = self.items[row]
        parts = item if isinstance(item, tuple) else [item]
        names = []
        for part in parts:
            if isinstance(part, str):
                names.append(part)
            elif isinstance(part, PathLike):
                names.append(Path(part).name)
        return " | ".join(names) or None


def _as_rows(value: Any) -> Any:
    """A tensor, a list or a `DatasetInputs`, with at least one row."""
    if isinstance(value, str | PathLike | Image.Image) or not hasattr(value, "__len__"):
        if not isinstance(value, IterableDataset):
            raise InputError(f"inputs is a single {type(value).__name__}. Pass a list with one for each example.")
        # A stream may be endless, so it is read only until it is over the limit.
        value = streamed(list(islice(value, MOST_ROWS + 1)))
    check_rows(len(value), "the inputs")

    if isinstance(value, Mapping):
        value = rows_of(value)
    elif isinstance(value, IterableDataset):
        value = streamed(list(value))
    elif isinstance(value, Dataset):
        value = DatasetInputs(value)
    elif isinstance(value, Sequence):
        value = list(value)
    elif not isinstance(value, Tensor | DatasetInputs):
        array = np.asarray(value)
        holds_numbers = array.dtype.kind in "biuf"
        value = _tensor(array) if holds_numbers else array.tolist()
    if not len(value):
        raise InputError("There are no inputs. Pass at least one example.")

    is_list_of_numbers = isinstance(value, list) and isinstance(value[0], list | tuple | float | int)
    if is_list_of_numbers and not _has_text(value[0]):
        return _tensor(value)
    return value


def _with_image_paths(items: list[Any]) -> Sequence[Any]:
    """The rows, with names of image files as paths. In a row of an image and a text, the image comes first."""
    if not all(_has_text(item) and len(item) == 2 for item in items):
        return _named_images(items)
    firsts, seconds = zip(*items, strict=True)
    rows = []
    for first, second in zip(_named_images(firsts), _named_images(seconds), strict=True):
        if isinstance(second, Image.Image | PathLike):
            rows.append((second, first))
        else:
            rows.append((first, second))
    return rows


def _common_kind(items: Sequence[Any]) -> Kind:
    kinds = [_kind_of(item, row) for row, item in enumerate(items)]
    for row, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise InputError(f"Input {row} is not of the same kind as input 0 ({kinds[0]}). Pass one kind only.")
    return kinds[0]


def _depth_notes(kind: Kind, items: Any) -> list[str]:
    """What the card should say of 16-bit images that do not fill their range."""
    if kind not in ("image", "image and text"):
        return []
    # A `Dataset` makes its images on demand, so the first says whether the rest are worth making now.
    if not isinstance(items, list) and isinstance(items[0], Image.Image) and not may_be_underfilled(items[0]):
        return []
    rows = (items[row] for row in range(len(items)))
    if kind == "image":
        return check_depth(rows)
    return check_depth(image for image, _ in rows)


def _has_text(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, str) for part in item)


def _named_images(items: Sequence[Any]) -> Sequence[Any]:
    """Texts that all name image files are those files."""
    named = all(isinstance(item, str) and item.lower().endswith(SUFFIXES) for item in items)
    return list(map(Path, items)) if named and os.path.isfile(items[0]) else items  # noqa: PTH113 (a text may be too long for Path)


def _kind_of(item: Any, row: int) -> Kind:
    if isinstance(item, str):
        if not item.strip():
            raise InputError(f"Input {row} is an empty text. Fill it in, or remove the example.")
        if len(item) > LONGEST_TEXT:
            raise InputError(
                f"Input {row} has {len(item):,} characters, and the limit is {LONGEST_TEXT:,}. Shorten it."
            )
        return "text"
    if isinstance(item, Image.Image | PathLike):
        check_image(item)
        return "image"
    if isinstance(item, tuple) and len(item) == 2:
        match [_kind_of(part, row) for part in item]:
            case ["text", "text"]:
                return "text pair"
            case ["image", "text"]:
                return "image and text"
    if isinstance(item, Tensor | np.ndarray):
        return "tensor"
    if isinstance(item, Mapping):
        return "dict"
    raise InputError(
        f"Input {row} is {item!r:.40}. Pass texts, images, image paths, tensors, dicts of tensors, (text, text) or "
        "(image, text)."
    )


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot make a tensor of this {type(value).__name__}. Inputs must be numbers, in rows of equal length."
        ) from error


def _bytes(tensor: Tensor) -> np.ndarray[Any, Any]:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _content(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if isinstance(item, PathLike):
        try:
            return Path(item).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the image {str(item)!r}: {error.strerror}. Check the path.") from error
    if isinstance(item, Image.Image):
        return item.tobytes()
    if isinstance(item, tuple):
        return b"".join(hashlib.sha256(_content(part)).digest() for part in item)
    if isinstance(item, Mapping):
        return b"".join(_content(item[key]) for key in sorted(item))
    return _bytes(_tensor(item)).tobytes()
