"""Which device a model goes to, and how much room is there."""

import psutil
import torch
from torch import nn

from claimcard.core.errors import InputError, first_line
from claimcard.network.state_guard import is_placed

SPREAD = "auto"


def chosen_device(device: str | torch.device | None) -> str:
    """`auto`, or a device that works. By default CUDA, if there is one."""
    if device == SPREAD:
        return SPREAD
    name = str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.empty(1, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error
    return name


def move(module: nn.Module, device: str | torch.device | None) -> None:
    """For a model that is already built. Unless a device is named, one that has been placed stays where it is."""
    if device == SPREAD or not (device or (torch.cuda.is_available() and not is_placed(module))):
        return
    try:
        module.to(chosen_device(device))
    except RuntimeError as error:
        raise InputError(f"Cannot use the device {device!r} ({first_line(error)}). Try 'cpu'.") from error


def free_bytes(device: str | torch.device) -> int:
    """What could be allocated there now. For `auto`, that is on all the GPUs, or without any in main memory."""
    if device == SPREAD:
        return sum(free_bytes(f"cuda:{index}") for index in range(torch.cuda.device_count())) or free_bytes("cpu")
    place = torch.device(device)
    if place.type == "cuda":
        held_and_unused = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        return torch.cuda.mem_get_info(place)[0] + held_and_unused
    if place.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return int(psutil.virtual_memory().available)
