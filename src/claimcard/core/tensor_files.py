"""Versioned safetensors files, of either PyTorch tensors or NumPy arrays."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import safetensors.numpy

from claimcard.core import optional
from claimcard.core.arrays import is_tensor
from claimcard.core.errors import InputError, OutputError, first_line
from claimcard.core.files import is_file, replace_file
from claimcard.core.saved_files import tensor_file_kind


def save_tensors(path: Path, kind: str, version: int, tensors: Mapping[str, Any], **metadata: Any) -> None:
    save_tensor_file(path, kind, tensor_file(kind, version, tensors, **metadata))


def save_tensor_file(path: Path, kind: str, content: bytes) -> None:
    """Write the file, replacing only one of the same kind. The header identifies it, so no manifest is needed."""
    is_empty = is_file(path) and not path.stat().st_size
    if os.path.lexists(path) and not (is_empty or tensor_file_kind(path) == kind):
        raise OutputError(f"{str(path)!r} exists, and is not a {kind} file. Move or delete it, or choose another name.")
    replace_file(path, content)


def tensor_file(kind: str, version: int, tensors: Mapping[str, Any], **metadata: Any) -> bytes:
    """Serialise the tensors, with each metadata item as JSON. Equal arguments produce identical bytes."""
    header = {"claimcard": kind, "format": str(version)} | {name: json.dumps(value) for name, value in metadata.items()}
    if any(map(is_tensor, tensors.values())):  # NumPy has no bfloat16.
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        content = optional.torch("safetensors.torch").save(on_host, header)
    else:
        content = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in tensors.items()}, header)
    # The file starts with the length of a JSON header. safetensors writes its metadata in arbitrary order, so sort it.
    length = int.from_bytes(content[:8], "little")
    in_order = json.dumps(json.loads(content[8 : 8 + length]), sort_keys=True, separators=(",", ":"))
    return content[:8] + in_order.encode().ljust(length) + content[8 + length :]


@contextmanager
def load_tensors(
    path: Path, kind: str, version: int, framework: Literal["pt", "numpy"] = "pt"
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the tensors and the metadata. A missing or malformed item in the block is reported as a damaged file."""
    remedy = f"Pass a {kind} file that was written by save()."
    try:
        with safetensors.safe_open(path, framework=framework) as file:
            header = dict(file.metadata() or {})
            if header.pop("claimcard", None) != kind:
                raise InputError(f"{str(path)!r} is not a {kind} file. {remedy}")
            if (stored := int(header.pop("format"))) > version:
                raise InputError(
                    f"{str(path)!r} has {kind} format {stored}, and this release reads up to {version}. Upgrade "
                    "claimcard."
                )
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            # Copy the tensors, since the file is memory-mapped and they must outlive it.
            tensors = {name: array.clone() if is_tensor(array) else array.copy() for name, array in tensors.items()}
        yield tensors, {name: json.loads(value) for name, value in header.items()}
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {str(path)!r} ({first_line(error)}). {remedy}") from error
