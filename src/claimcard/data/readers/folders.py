"""A folder of images, as a table whose cells are the parts of each image's path."""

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
LITTER = ("thumbs.db", "desktop.ini", "__macosx")


def read(root: Path, wanted: Sequence[str]) -> FileTable:
    """`dark/crack/7.png` has the folder `dark`, the subfolder `crack` and the name `crack/7`."""
    rows, others = [], []
    for parts in files_in(root):
        if not is_image(parts):
            others.append("/".join(parts))
            continue
        *folders, file = parts
        name = "/".join([*folders[1:], Path(file).stem])
        rows.append(["/".join(parts), *[*folders, "", ""][:2], fold(name)])
    if not rows:
        raise InputError(
            f"The folder {str(root)!r} holds no images ({', '.join(SUFFIXES)}) and no Parquet files. "
            "Name a table instead."
        )
    for name, layout in (("folder", "dark/7.png"), ("subfolder", "dark/crack/7.png")):
        if name in map(fold, wanted) and (loose := [row[0] for row in rows if not row[COLUMNS.index(name)]]):
            raise InputError(f"In {root.name}, {listing(loose, 3)} has no {name}. Lay the images out as {layout}.")
    notes = [f"Skipped {len(others)} file(s) that are no images: {listing(others, 3)}."] if others else []
    columns = list(zip(*rows, strict=True))
    return FileTable(root, list(COLUMNS), len(rows), columns.__getitem__, columns[0].__getitem__, notes)


def is_image(parts: tuple[str, ...]) -> bool:
    return parts[-1].lower().endswith(SUFFIXES)


def is_litter(name: str) -> bool:
    """Whether this is a hidden file, or one that an operating system leaves behind."""
    return name.startswith(".") or name.lower() in LITTER


def files_in(root: Path) -> list[tuple[str, ...]]:
    """The parts of each file's path from the folder, in order."""
    return sorted(_files(root, ()))


def _files(folder: Path, parts: tuple[str, ...], above: tuple[Path, ...] = ()) -> list[tuple[str, ...]]:
    """Links are followed, unless they lead in a circle."""
    found: list[tuple[str, ...]] = []
    try:
        entries = [] if folder.resolve() in above else list(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {str(folder)!r}: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        if not is_litter(entry.name):
            inner = (*parts, entry.name)
            found += _files(entry, inner, (*above, folder.resolve())) if entry.is_dir() else [inner]
            check_rows(len(found), folder.name)
    return found


# MERGED: Compressed tables, such as `data.csv.gz`.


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
        if len(content) > constants.LARGEST_TABLE:
            raise InputError(f"{path.name} unpacks to over {constants.LARGEST_TABLE / 2**30:g} GB. Use a sample of it.")
    return bytes(content)
