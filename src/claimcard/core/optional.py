"""PyTorch, and our code that needs it, for the layers that also run without PyTorch.

Each is imported on first use. If PyTorch is not installed, that raises an `InputError` with the install command.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from claimcard.core.errors import torch_required


def has_torch() -> bool:
    """Whether PyTorch can be imported. This does not import it."""
    try:
        return find_spec("torch") is not None
    except ImportError:  # An import hook may refuse the name.
        return False


def torch(module: str = "torch") -> Any:
    """PyTorch itself, or another module that needs it, such as `safetensors.torch`."""
    with torch_required():
        return import_module(module)


def network_backend() -> Any:
    """The plug-in that runs PyTorch networks. Its `__all__` lists everything that a lower layer may call."""
    return torch("claimcard.network.backend")
