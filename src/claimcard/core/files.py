"""Reading, locking and replacing single files. `core/output_folder.py` writes whole results."""

import codecs
import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import webencodings
from filelock import FileLock, Timeout

from claimcard.core.errors import InputError, OutputError, first_line

LOCK = ".claimcard-lock"


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    """Report a failure of the file system with its cause and remedy."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write to the folder {str(folder)!r}: {_cause_and_remedy(error, folder)}") from error


def _cause_and_remedy(error: OSError, folder: Path) -> str:
    if in_the_way := [path for path in (folder, *folder.parents) if os.path.lexists(path) and not is_folder(path)]:
        return f"{str(in_the_way[0])!r} is a file. Choose another name for the folder."
    cause = error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{cause}. No earlier result was changed. Free some space, or choose another folder."
    return f"{cause}. Choose a folder that you may write to."


def is_folder(path: str | Path) -> bool:
    """`Path.is_dir` raises an error for a path that is too long, or inside a folder that may not be read."""
    return os.path.isdir(path)  # noqa: PTH112


def is_file(path: str | Path) -> bool:
    """As `is_folder`."""
    return os.path.isfile(path)  # noqa: PTH113


def check_readable(path: Path) -> None:
    """Refuse a path at which there is nothing, or nothing that may be read."""
    try:
        path.stat()
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {str(path)!r}: it does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error


def read_array(path: Path) -> np.ndarray[Any, Any]:
    """A `.npy` file's array. Pickled objects are refused."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {str(path)!r} ({first_line(error)}). Save numbers with numpy.save.") from error


def content_of(path: Path, most: int = -1) -> bytes:
    """A file's bytes, or the first `most` of them. Empty unless it is a file that can be read."""
    if is_file(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(most)
    return b""


@contextmanager
def locked(lock_file: Path, wait: float = 0) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies. Leaves no file, and no empty folder that it made."""
    folder = lock_file.parent
    whole = Path(os.path.realpath(folder))
    missing = [path for path in (whole, *whole.parents) if not os.path.lexists(path)]
    lock = FileLock(whole / lock_file.name)
    try:
        whole.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise OutputError(
                f"Another run is writing to {str(folder)!r}. Wait for it to finish, or save to another folder."
            ) from None
        try:
            yield
        finally:
            # Removed while it is held. A run that had it open sees that its file is gone, and locks a new one.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def replace_file(path: Path, content: bytes) -> None:
    """Write one file whole or not at all. The caller has made sure that any file of this name may be replaced."""
    draft = path.with_name(f".claimcard-{uuid4().hex}.tmp")
    with write_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if is_file(path):
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, with its line ends as `\\n`. A byte-order mark overrules the encoding, which is UTF-8 by default.

    Pass `encoding` only where the user can name one.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    return io.StringIO(decode_text(content, path.name, encoding), newline=None).read()


def decode_text(content: bytes, file_name: str, encoding: str | None = None) -> str:
    """As `read_text`, for bytes that were already read. Line ends stay as they are."""
    name = encoding or "utf-8"
    try:
        text, _ = webencodings.decode(content, webencodings.Encoding(name, codecs.lookup(name)), "strict")
    except (UnicodeError, LookupError) as error:
        other = ", or name its encoding, such as --encoding cp1252" if encoding else ""
        raise InputError(f"Cannot read {file_name} as {name} text ({error}). Save it as UTF-8{other}.") from error
    return text
