"""Compressed tables, such as `data.csv.gz`."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from claimcard.core.errors import InputError, first_line, listing
from claimcard.data import limits
from claimcard.data.readers.folders import is_litter


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression="zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
COMPRESSED_SUFFIXES = (*OPENERS, ".zip")
CHUNK = 2**24


def unpack(path: Path) -> tuple[str, bytes]:
    """The name of the file inside, and its content."""
    try:
        if path.suffix.lower() == ".zip":
            return _only_file_in_zip(path)
        with OPENERS[path.suffix.lower()](path) as stream:
            return path.stem, _within_limit(path, stream)
    # A zip file with a password raises RuntimeError.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile) as error:
        raise InputError(
            f"Cannot unpack {path.name} ({first_line(error)}). Check that the file is whole, and that its suffix "
            "says how it was compressed."
        ) from error


def _only_file_in_zip(path: Path) -> tuple[str, bytes]:
    with ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        names = [name for name in files if not any(map(is_litter, name.split("/")))]
        if len(names) != 1:
            raise InputError(
                f"{path.name} holds {len(names)} files ({listing(names, 3)}). Unpack it, and name the table or the "
                "folder that you mean."
            )
        with archive.open(names[0]) as stream:
            return names[0], _within_limit(path, stream)


def _within_limit(path: Path, stream: Any) -> bytes:
    content = bytearray()
    while chunk := stream.read(CHUNK):
        content += chunk
        if len(content) > limits.LARGEST_TABLE:
            raise InputError(f"{path.name} unpacks to over {limits.LARGEST_TABLE / 2**30:g} GB. Use a sample of it.")
    return bytes(content)
