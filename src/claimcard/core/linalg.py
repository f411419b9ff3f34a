"""Linear algebra on activations, in float64, on the audited network's accelerator if it has one.

At the width of a large model, these factorisations take longer on a CPU than the model's passes take on a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from claimcard.core import optional, stats
from claimcard.core.arrays import Floats, Indices, is_tensor, to_floats

Matrix: TypeAlias = Any  # A NumPy array, or a tensor on the device.

MIN_ELEMENTS = 2**16  # A smaller matrix is quicker on the CPU.
_device: ContextVar[Any] = ContextVar("device", default=None)


@contextmanager
def on_device(device: Any) -> Iterator[None]:
    """Inside this block, place large matrices on this PyTorch device. With None, use NumPy."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def placed(matrix: Matrix) -> Matrix:
    """Return an array or a tensor in float64, where it should be computed on."""
    device = _device.get()
    if device is None or np.prod(matrix.shape) < MIN_ELEMENTS:
        return to_floats(matrix)
    return _as_tensor(matrix, device)


def beside(model: Matrix, matrix: Matrix) -> Matrix:
    """Return `matrix` in float64, in the same place as `model`."""
    return _as_tensor(matrix, model.device) if is_tensor(model) else to_floats(matrix)


def _as_tensor(matrix: Matrix, device: Any) -> Matrix:
    tensor = matrix.detach() if is_tensor(matrix) else optional.torch().from_numpy(np.require(matrix, None, ["C", "W"]))
    return tensor.to(device).double()


def library_of(matrix: Matrix) -> Any:
    return optional.torch() if is_tensor(matrix) else np


def within(strata: Indices, matrix: Matrix) -> Matrix:
    """Subtract from each row of a placed matrix the mean of its stratum."""
    if not is_tensor(matrix):
        return stats.within(strata, matrix)
    members = beside(matrix, np.eye(strata.max() + 1)[strata])  # [rows, strata]
    return matrix - members @ ((members / members.sum(0).clamp_min(1)).T @ matrix)


def svd(matrix: Matrix) -> tuple[Floats, Floats, Floats]:
    """Return the thin singular value decomposition `u, s, vt`."""
    matrix = placed(matrix)
    u, s, vt = library_of(matrix).linalg.svd(matrix, full_matrices=False)
    return to_floats(u), to_floats(s), to_floats(vt)
