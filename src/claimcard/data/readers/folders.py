"""List the files in a folder, read a folder of images as a table, and decompress files such as `data.csv.gz`."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from claimcard.core import constants
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, first_line, listing
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable
from claimcard.data.images import SUFFIXES

COLUMNS = ["image", "folder", "subfolder", "name"]
SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
CHUNK_BYTES = 2**24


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


def read(root: Path, wanted: Sequence[str]) -> FileTable:
    """Build a table of image paths: `dark/crack/7.png` has folder `dark`, subfolder `crack` and name `crack/7`."""
    rows, skipped = [], []
    for parts in list_files(root):
        if not is_image(parts):
            skipped.append("/".join(parts))
            continue
        *folders, file = parts
        name = "/".join([*folders[1:], Path(file).stem])
        rows.append(["/".join(parts), *[*folders, "", ""][:2], fold(name)])
    if not rows:
        raise InputError(
            f"The folder {str(root)!r} holds no images ({', '.join(SUFFIXES)}) and no Parquet files. Pass the path of "
            "a table instead."
        )
    for name, layout in (("folder", "dark/7.png"), ("subfolder", "dark/crack/7.png")):
        if name in map(fold, wanted) and (misplaced := [row[0] for row in rows if not row[COLUMNS.index(name)]]):
            raise InputError(f"In {root.name}, {listing(misplaced, 3)} has no {name}. Arrange the images as {layout}.")
    notes = [f"Skipped {len(skipped)} file(s) that are not images: {listing(skipped, 3)}."] if skipped else []
    columns = list(zip(*rows, strict=True))
    return FileTable(root, list(COLUMNS), len(rows), columns.__getitem__, columns[0].__getitem__, notes)


def is_image(parts: tuple[str, ...]) -> bool:
    return parts[-1].lower().endswith(SUFFIXES)


def _is_system_file(name: str) -> bool:
    """Whether this is a hidden file or operating system metadata."""
    return name.startswith(".") or name.lower() in SYSTEM_FILES


def list_files(root: Path) -> list[tuple[str, ...]]:
    """Return the parts of each file's path relative to the folder, sorted."""
    return sorted(_walk(root, ()))


def _walk(folder: Path, parts: tuple[str, ...], ancestors: tuple[Path, ...] = ()) -> list[tuple[str, ...]]:
    """List files recursively, following symbolic links unless they form a cycle."""
    files: list[tuple[str, ...]] = []
    try:
        entries = [] if folder.resolve() in ancestors else list(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {str(folder)!r}: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        if not _is_system_file(entry.name):
            entry_parts = (*parts, entry.name)
            files += _walk(entry, entry_parts, (*ancestors, folder.resolve())) if entry.is_dir() else [entry_parts]
            check_rows(len(files), folder.name)
    return files


def unpack(path: Path) -> tuple[str, bytes]:
    """Return the name and the decompressed content of the file inside."""
    try:
        if path.suffix.lower() == ".zip":
            return _read_zip(path)
        with OPENERS[path.suffix.lower()](path) as stream:
            return path.stem, _read_within_limit(path, stream)
    # A password-protected zip file raises RuntimeError.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile) as error:
        raise InputError(
            f"Cannot unpack {path.name} ({first_line(error)}). Check that the file is complete, and that its suffix "
            "matches its compression."
        ) from error


def _read_zip(path: Path) -> tuple[str, bytes]:
    with ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        names = [name for name in files if not any(map(_is_system_file, name.split("/")))]
        if len(names) != 1:
            raise InputError(
                f"{path.name} holds {len(names)} files ({listing(names, 3)}). Unpack it, and pass the path of one "
                "table or folder."
            )
        with archive.open(names[0]) as stream:
            return names[0], _read_within_limit(path, stream)


def _read_within_limit(path: Path, stream: Any) -> bytes:
    content = bytearray()
    while chunk := stream.read(CHUNK_BYTES):
        content += chunk
        if len(content) > constants.MAX_TABLE_BYTES:
            raise InputError(
                f"{path.name} unpacks to over {constants.MAX_TABLE_BYTES / 2**30:g} GB. Use a sample of it."
            )
    return bytes(content)
