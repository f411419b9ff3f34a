"""Turning users' numbers into tensors, and a network's outputs into the scores of a loss."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.errors import InputError, first_line
from claimcard.model.outputs import SURE, Outputs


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


# MERGED: Reading a site's activation out of what a module takes or returns, and writing it back.


def first_tensor(value: Any) -> Tensor | None:
    """The activation in a module's result or arguments: the value itself, or the first tensor inside it."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            if (found := first_tensor(item)) is not None:
                return found
    return None


def with_first_tensor(value: Any, tensor: Tensor) -> Any:
    """A copy of `value` in which `tensor` stands where `first_tensor` looks."""
    if isinstance(value, Tensor):
        return tensor
    if isinstance(value, Mapping):
        key = next(key for key, item in value.items() if first_tensor(item) is not None)
        mapping: Any = copy.copy(value)
        mapping[key] = with_first_tensor(value[key], tensor)
        return mapping
    items = list(value)
    index = next(index for index, item in enumerate(items) if first_tensor(item) is not None)
    items[index] = with_first_tensor(items[index], tensor)
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


@dataclass(frozen=True)
class Layout:
    """Which axes of an activation hold examples and features. All the others are positions.

    With `joined`, the activation has no batch axis: the examples' positions follow one another along its first axis.
    The axes here then count as if that one were split into examples and positions.
    """

    batch_axis: int
    feature_axis: int | None
    features: slice
    is_map: bool
    joined: bool = False

    def read(self, activation: Tensor, examples: int = 1) -> Tensor:
        """The activation as `[examples, positions, features]`. Only joined examples need their number given."""
        arranged = self._arrange(activation, examples)
        return arranged.reshape(len(arranged), -1, arranged.shape[-1])[..., self.features]

    def write(self, activation: Tensor, positions: slice, states: Tensor) -> Tensor:
        """A copy of the activation, with `states` at these positions."""
        arranged = self._arrange(activation, len(states))
        flat = arranged.reshape(len(arranged), -1, arranged.shape[-1]).clone()
        flat[:, positions, self.features] = states
        # The model may go on to `view` this tensor, so it must keep the original's memory order.
        result = activation.clone()
        self._arrange(result, len(states)).copy_(flat.view(arranged.shape))
        return result

    def _arrange(self, activation: Tensor, examples: int) -> Tensor:
        if self.joined:
            activation = activation.unflatten(0, (examples, -1))
        if self.feature_axis is None:
            return activation.unsqueeze(-1)
        return activation.movedim((self.batch_axis, self.feature_axis), (0, -1))
