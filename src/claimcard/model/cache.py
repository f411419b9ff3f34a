"""An on-disk cache of completed work, so that an interrupted run can resume."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from claimcard.core import privacy, progress
from claimcard.core.arrays import is_array, is_floating, to_numpy
from claimcard.core.errors import InputError
from claimcard.core.tensor_files import load_tensors, save_tensors

FORMAT = 1
MIN_WRITE_INTERVAL = 0.5
MAX_WRITE_INTERVAL = 30.0


def key_of(parts: Iterable[Any]) -> str:
    """Hash the content of arrays and tensors, and the `repr` of anything else."""
    digest = hashlib.sha256()
    for part in parts:
        if is_array(part):
            array = to_numpy(part)
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        else:
            digest.update(ascii(part).encode() + b"\0")
    return digest.hexdigest()[:32]


class Journal:
    """An append-only store of arrays by key, each with JSON-serialisable metadata (its `remark`).

    Files are only added, and atomically, so a killed process loses at most the last few seconds of work. Unreadable
    files are skipped, and their work is recomputed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, tuple[NDArray[Any], Any]] = {}
        self._new: dict[str, tuple[NDArray[Any], Any]] = {}
        self._began = self._written = time.monotonic()
        self._writable = True
        for path in sorted(folder.glob("*.safetensors")):
            with suppress(InputError), load_tensors(path, "journal", FORMAT, "numpy") as (tensors, metadata):
                self._loaded |= {key: (tensor, metadata["remarks"][key]) for key, tensor in tensors.items()}
        if self._loaded:
            progress.say(f"Resuming from the cache in {folder.parent}.")

    def get(self, key: str) -> tuple[NDArray[Any], Any] | None:
        return self._loaded.get(key)

    def put(self, key: str, array: NDArray[Any], remark: Any) -> None:
        """Add an entry. The interval between writes grows with the run time, so that a long run creates few files."""
        if privacy.public_values() is not None:
            if not is_floating(array):
                return  # Token ids are not cached, since a reply can repeat its prompt.
            remark = privacy.map_strings(remark, lambda text: privacy.without_quotations(f"({text})")[1:-1])
        self._new[key] = (array, remark)
        now = time.monotonic()
        interval = np.clip((now - self._began) / 100, MIN_WRITE_INTERVAL, MAX_WRITE_INTERVAL)
        if now - self._written >= interval:
            self.write()

    def write(self) -> None:
        """Write the new entries. After a failure, such as a full disk, the run continues without caching."""
        new = self._new
        self._new = {}
        self._written = time.monotonic()
        if not (new and self._writable):
            return
        tensors = {key: tensor for key, (tensor, _) in new.items()}
        remarks = {key: remark for key, (_, remark) in new.items()}
        try:
            save_tensors(self.folder / f"{uuid4().hex}.safetensors", "journal", FORMAT, tensors, remarks=remarks)
        except InputError as error:
            self._writable = False
            progress.say(f"Continuing without caching further work. {error}")
