"""Reading states that were saved earlier, by any program."""

import re
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch

from claimcard.core.errors import InputError, first_line
from claimcard.core.files import read_array


def read_activations(path: Path) -> dict[str, Any]:
    """An array for each layer. A safetensors file keeps no order, so its names are sorted, with 2 before 10."""
    if path.suffix.lower() == ".npy":
        return {path.stem: read_array(path)}
    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as file:
                return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        tensors = safetensors.torch.load_file(path)
    except (OSError, ValueError, BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {str(path)!r} ({first_line(error)}). Save an [n, d] array of numbers for each layer."
        ) from error
    return {
        name: tensors[name]
        for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    }
