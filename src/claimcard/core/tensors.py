"""Turning users' numbers into tensors, and a network's outputs into the scores of a loss."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.errors import InputError, first_line
from claimcard.core.outputs import SURE, Outputs


def finite_tensor(value: Any, name: str) -> Tensor:
    """`value` as a finite tensor of float32 or better. Gradients to it are kept."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not numeric ({first_line(error)}). Pass a tensor or an array.") from error
    if not bool(tensor.isfinite().all()):
        raise InputError(f"{name} holds NaN or infinite values. Pass finite numbers.")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_tensors(value: Any) -> Any:
    """NumPy inputs as a network takes them: a copy of an array, or of each array in a dict, as a tensor."""
    if isinstance(value, dict):
        converted = copy.copy(value)  # A subclass may say how its rows are batched.
        converted.update((name, as_tensors(part)) for name, part in value.items())
        return converted
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return torch.from_numpy(np.array(value)) if is_numeric else value


def loss_scores(outputs: Outputs, raw: Tensor) -> Tensor:
    """Raw outputs on the scale of logits, for a loss. Rival classes are centred, since only their gaps count."""
    if outputs.bounded:
        raw = raw.clamp_min(SURE).log() if outputs.exclusive else raw.logit(SURE)
    return raw - raw.mean(-1, keepdim=True) if outputs.exclusive else raw
