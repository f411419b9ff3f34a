"""Array types, and operations that accept a NumPy array or a tensor. Only a tensor makes them import PyTorch."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from claimcard.core import optional

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
Ids: TypeAlias = tuple[int, ...]  # The token ids of one text.
Narrow: TypeAlias = NDArray[Any]  # Integers in a small type. They can be compared and index, but arithmetic overflows.

SLICE_ROWS = 2**16


def narrowed(values: NDArray[Any]) -> Narrow:
    """Return integers of at least -1 in the smallest signed type that holds them, and one more than the largest."""
    return values.astype(np.min_scalar_type(-2 - int(values.max(initial=0))), copy=False)


def slices(count: int, size: int | None = None) -> Iterator[slice]:
    """Cut `count` rows into consecutive slices, so that work on them needs little temporary memory."""
    size = size or SLICE_ROWS
    return (slice(start, start + size) for start in range(0, count, size))


def release_arrow_memory() -> None:
    """Return Arrow's freed memory to the system. Arrow would keep it for reuse, but NumPy cannot use it."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()


def is_torch(value: Any, class_name: str) -> bool:
    """`isinstance` for a class such as `torch.nn.Module`, without importing it: no instance exists before that."""
    module_name, _, name = class_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module_name), name, ()))


def is_tensor(value: Any) -> bool:
    return is_torch(value, "torch.Tensor")


def without_gradients() -> AbstractContextManager[Any]:
    """Return `torch.no_grad()` if PyTorch has been imported, and otherwise a null context."""
    return optional.torch().no_grad() if sys.modules.get("torch") else nullcontext()


def is_array(value: Any) -> bool:
    """Whether the value is a NumPy array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def to_numpy(value: Any) -> NDArray[Any]:
    """Convert a tensor or array to a NumPy array of the same dtype. bfloat16, which NumPy lacks, becomes float32."""
    if not is_tensor(value):
        return np.asarray(value)
    return (value.float() if value.dtype == optional.torch().bfloat16 else value).numpy(force=True)


def to_floats(value: Any) -> Floats:
    """Convert a tensor or array to a float64 NumPy array."""
    return np.asarray(value.detach().cpu().double().numpy() if hasattr(value, "detach") else value, dtype=np.float64)


def numeric_array(value: Any) -> NDArray[Any] | None:
    """Copy the value to an array in native byte order. Return None if it is ragged or not numeric."""
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        return None
    return array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind in "biufc" else None


def is_floating(value: Any) -> bool:
    return bool(value.is_floating_point() if is_tensor(value) else value.dtype.kind == "f")


def converted_like(values: NDArray[Any], target: Any) -> Any:
    """Copy the values to the type, dtype and device of `target`, which is an array or a tensor."""
    return target.new_tensor(np.ascontiguousarray(values)) if is_tensor(target) else values.astype(target.dtype)


def concatenated(parts: Sequence[Any]) -> Any:
    """Concatenate along the first axis. The result is a tensor if any part is one."""
    if not any(map(is_tensor, parts)):
        return np.concatenate(parts)
    torch = optional.torch()
    return torch.cat([torch.as_tensor(part) for part in parts])
