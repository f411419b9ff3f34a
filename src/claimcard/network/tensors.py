"""Tensor helpers: converting user input, rescaling outputs for a loss, and reading and writing activations."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.errors import InputError, first_line
from claimcard.model.outputs import PROBABILITY_CLIP, Outputs


def finite_tensor(value: Any, name: str) -> Tensor:
    """Convert `value` to a finite tensor of at least float32 precision, preserving gradients."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not numeric ({first_line(error)}). Pass a tensor or an array.") from error
    if not bool(tensor.isfinite().all()):
        raise InputError(f"{name} contains NaN or infinite values. Pass finite numbers.")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_tensors(value: Any) -> Any:
    """Copy a numeric NumPy array, or each such array in a dict, to a tensor. Other values are unchanged."""
    if isinstance(value, dict):
        converted = copy.copy(value)  # Keep the subclass, which may determine how rows are batched.
        converted.update((name, as_tensors(part)) for name, part in value.items())
        return converted
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return torch.from_numpy(np.array(value)) if is_numeric else value


def loss_scores(outputs: Outputs, raw: Tensor) -> Tensor:
    """Put raw outputs on the logit scale for a loss. Exclusive classes are centred, as only differences matter."""
    if outputs.bounded:
        raw = raw.clamp_min(PROBABILITY_CLIP).log() if outputs.exclusive else raw.logit(PROBABILITY_CLIP)
    return raw - raw.mean(-1, keepdim=True) if outputs.exclusive else raw


def first_tensor(value: Any) -> Tensor | None:
    """Return the activation in a module's result or arguments: the value itself, or its first nested tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            if (tensor := first_tensor(item)) is not None:
                return tensor
    return None


def with_first_tensor(value: Any, tensor: Tensor) -> Any:
    """Return a copy of `value` with its first tensor replaced by `tensor`."""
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
    """The batch and feature axes of an activation. All other axes are treated as positions.

    If `joined` is true, the activation has no batch axis: the examples' positions are concatenated along its first
    axis. Axis numbers then refer to the tensor after that axis is split into examples and positions.
    """

    batch_axis: int
    feature_axis: int | None
    features: slice
    is_map: bool
    joined: bool = False

    def read(self, activation: Tensor, examples: int = 1) -> Tensor:
        """Return the activation as `[examples, positions, features]`. Only a joined layout needs `examples`."""
        arranged = self._arrange(activation, examples)
        return arranged.reshape(len(arranged), -1, arranged.shape[-1])[..., self.features]

    def write(self, activation: Tensor, positions: slice, states: Tensor) -> Tensor:
        """Return a copy of the activation with `states` written at `positions`."""
        arranged = self._arrange(activation, len(states))
        flat = arranged.reshape(len(arranged), -1, arranged.shape[-1]).clone()
        flat[:, positions, self.features] = states
        # The model may call `view` on this tensor, so the original memory layout must be preserved.
        result = activation.clone()
        self._arrange(result, len(states)).copy_(flat.view(arranged.shape))
        return result

    def _arrange(self, activation: Tensor, examples: int) -> Tensor:
        if self.joined:
            activation = activation.unflatten(0, (examples, -1))
        if self.feature_axis is None:
            return activation.unsqueeze(-1)
        return activation.movedim((self.batch_axis, self.feature_axis), (0, -1))
