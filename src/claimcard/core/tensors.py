"""Turning users' numbers into tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.errors import InputError, first_line


def finite_tensor(value: Any, name: str) -> Tensor:
    """`value` as a finite tensor of float32 or better. Gradients to it are kept."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not numeric ({first_line(error)}). Pass a tensor or an array.") from error
    if not bool(tensor.isfinite().all()):
        raise InputError(f"{name} holds NaN or infinite values. Pass finite numbers.")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
