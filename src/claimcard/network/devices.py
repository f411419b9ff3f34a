"""Device selection, free memory, and copies to a device."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from claimcard.core import linalg
from claimcard.core.errors import InputError, first_line
from claimcard.network.state_guard import has_fixed_placement

AUTO_DEVICE = "auto"  # Spreads a model over the available devices.


def resolve_device(device: str | torch.device | None) -> str:
    """Return `auto` or the name of a working device. The default is CUDA if available, and otherwise the CPU."""
    if device == AUTO_DEVICE:
        return AUTO_DEVICE
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error
    return name


def move_to_device(module: nn.Module, device: str | torch.device | None) -> None:
    """Move a built model. A model with a fixed placement is moved only if a device is given explicitly."""
    if device == AUTO_DEVICE or not (device or (torch.cuda.is_available() and not has_fixed_placement(module))):
        return
    try:
        module.to(resolve_device(device))
    except RuntimeError as error:
        raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error


def statistics_beside(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which probes and fits run on the model's accelerator. Apple's has no float64."""
    return linalg.on_device(None if device.type in ("cpu", "mps") else device)


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Move values to a device. An ordinary copy from the CPU would first wait for all the work queued on a GPU."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if not tensor.is_cpu:
        return tensor.to(device)
    return (tensor.contiguous().pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def free_bytes(device: str | torch.device) -> int:
    """Return the memory available on a device. For `auto`, sum over the GPUs, or use main memory without any."""
    if device == AUTO_DEVICE:
        return sum(free_bytes(f"cuda:{index}") for index in range(torch.cuda.device_count())) or free_bytes("cpu")
    target = torch.device(device)
    if target.type == "cuda":
        reserved_unused = torch.cuda.memory_reserved(target) - torch.cuda.memory_allocated(target)
        return torch.cuda.mem_get_info(target)[0] + reserved_unused
    if target.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return int(psutil.virtual_memory().available)
