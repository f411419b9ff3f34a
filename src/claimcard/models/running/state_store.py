"""Rows of states that are kept for later: in memory, or in a temporary file that vanishes with the process."""

import tempfile
import weakref

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError


class StateStore:
    """`[rows, d]` in memory, on the model's device."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def append(self, states: Tensor) -> None:
        self._parts.append(states)

    def at(self, index: Indices) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return self._parts[0][torch.from_numpy(index).to(self._parts[0].device)]


class DiskStateStore(StateStore):
    """The file is mapped only while it is read, so its pages do not stay with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="claimcard-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, states: Tensor) -> None:
        values = states.cpu().numpy()
        self._row = np.dtype((values.dtype, values.shape[1:]))
        try:
            values.tofile(self._file)
        except OSError as error:
            raise InputError(
                f"Cannot keep states in {tempfile.gettempdir()!r} ({error}). Free some space there, "
                "name another folder in TMPDIR, or raise the memory budget (--memory)."
            ) from error

    def at(self, index: Indices) -> Tensor:
        return torch.from_numpy(np.asarray(np.memmap(self._file, self._row, "r")[index]))
