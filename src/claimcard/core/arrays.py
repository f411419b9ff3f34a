"""Array types, and operations on either a NumPy array or a user's tensor. None of them imports PyTorch for an array."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from claimcard.core import optional

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
Ids: TypeAlias = tuple[int, ...]  # A text as tokens.


def is_torch(value: Any, class_name: str) -> bool:
    """`isinstance` for a class such as `torch.nn.Module`. No instance can exist before its module is imported."""
    module_name, _, name = class_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module_name), name, ()))


def is_tensor(value: Any) -> bool:
    return is_torch(value, "torch.Tensor")


def without_gradients() -> AbstractContextManager[Any]:
    """`torch.no_grad()`, if PyTorch has been imported."""
    return optional.torch().no_grad() if sys.modules.get("torch") else nullcontext()


def is_array(value: Any) -> bool:
    """Whether the value is a NumPy array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def to_numpy(value: Any) -> NDArray[Any]:
    """A tensor or array as an array on the host, in its own dtype. NumPy has no bfloat16, so that becomes float32."""
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if value.dtype == optional.torch().bfloat16 else value).numpy(force=True)


def to_floats(value: Any) -> Floats:
    """A tensor or array as a float64 array on the host."""
    return np.asarray(value.detach().cpu().double().numpy() if hasattr(value, "detach") else value, dtype=np.float64)


def numeric_array(value: Any) -> NDArray[Any] | None:
    """A new array of the value in the machine's byte order. None unless it is numbers, in rows of equal length."""
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        return None
    return array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind in "biufc" else None


def is_floating(value: Any) -> bool:
    return bool(value.is_floating_point() if is_tensor(value) else value.dtype.kind == "f")


def converted_like(values: NDArray[Any], model: Any) -> Any:
    """A copy of the values with the type, dtype and device of `model`, which is an array or a tensor."""
    return model.new_tensor(np.ascontiguousarray(values)) if is_tensor(model) else values.astype(model.dtype)


def concatenated(parts: Sequence[Any]) -> Any:
    """Join along the first axis. The result is a tensor if any part is one."""
    if not any(map(is_tensor, parts)):
        return np.concatenate(parts)
    torch = optional.torch()
    return torch.cat([torch.as_tensor(part) for part in parts])
