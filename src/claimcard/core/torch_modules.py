"""The only point at which code that runs without PyTorch loads code that needs it.

Each name here is a module, imported on first use: `torch_modules.sessions.capture(...)`. If PyTorch is not installed,
that raises an `InputError` with the install command.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

from claimcard.core.errors import torch_required

if TYPE_CHECKING:
    import torch
    from safetensors import torch as safetensors
    from torch import Tensor

    from claimcard.auditing import site_audit
    from claimcard.candidates import request
    from claimcard.core import subspace
    from claimcard.core.edits import Edit
    from claimcard.core.subspace import Subspace
    from claimcard.models import network, network_setup, sessions

    # The classes are for annotations only.
    __all__ = ["Edit", "Subspace", "Tensor"]
    __all__ += ["network", "network_setup", "request", "safetensors", "sessions", "site_audit", "subspace", "torch"]

MODULES = {
    "torch": "torch",  # For inputs that the user gave as tensors.
    "safetensors": "safetensors.torch",
    "network_setup": "claimcard.models.network_setup",  # Loading and setting up a network.
    "network": "claimcard.models.network",  # A network's outputs, without edits.
    "sessions": "claimcard.models.sessions",  # Activations, edits and generation.
    "site_audit": "claimcard.auditing.site_audit",  # The steps of an audit inside a network.
    "request": "claimcard.candidates.request",  # The files of candidate subspaces.
    "subspace": "claimcard.core.subspace",  # The subspace that a result stores.
}


def is_installed() -> bool:
    """Whether PyTorch can be imported. This does not import it."""
    try:
        return find_spec("torch") is not None
    except ImportError:  # An import hook may refuse the name.
        return False


if not TYPE_CHECKING:  # A type checker would accept any name if it saw this function.

    def __getattr__(name: str) -> ModuleType:
        if name not in MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with torch_required():
            return import_module(MODULES[name])
