"""Lazy imports of PyTorch and of the network backend, for the layers that also run without PyTorch.

If PyTorch is not installed, they raise an `InputError` that contains the install command.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from claimcard.core.errors import torch_required


def has_torch() -> bool:
    """Whether PyTorch can be imported. This does not import it."""
    try:
        return find_spec("torch") is not None
    except ImportError:  # An import hook may block the module.
        return False


def torch(module: str = "torch") -> Any:
    """Import PyTorch, or another module that needs it, such as `safetensors.torch`."""
    with torch_required():
        return import_module(module)


def network_backend() -> Any:
    """Import the backend that runs PyTorch networks. Its `__all__` lists everything that a lower layer may call."""
    return torch("claimcard.network.backend")
