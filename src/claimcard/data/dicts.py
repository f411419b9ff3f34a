"""A dict of tensors as one dict for each example, and such rows as a batch again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from claimcard.core.errors import InputError, listing


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Tensor]]:
    """One dict for each example."""
    tensors = {name: _tensor(name, column) for name, column in columns.items()}
    if len({tensor.shape[:1] for tensor in tensors.values()}) != 1:
        sizes = listing(f"{name}: {list(tensor.shape)}" for name, tensor in tensors.items())
        raise InputError(f"The input tensors differ in their number of rows ({sizes}). Give each a row per example.")
    return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]


def batch_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The rows as one dict of tensors."""
    return default_collate(list(rows))


def _tensor(name: str, column: Any) -> Tensor:
    if isinstance(column, Tensor):
        return column
    if not isinstance(column, np.ndarray | list):
        raise InputError(
            f"The input {name!r} is a {type(column).__name__}. Pass only tensors with a row for each example: "
            "a cache, for one, would be changed by every run."
        )
    try:
        return torch.from_numpy(np.array(column))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot make a tensor of the input {name!r}. Inputs must be numbers, in rows of equal length."
        ) from error
