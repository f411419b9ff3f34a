"""Reading a site's activation out of what a module takes or returns, and writing it back."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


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
