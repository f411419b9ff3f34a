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
    """Convert an `OSError` to an `OutputError` that states the cause and the remedy."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"Cannot write to the folder {str(folder)!r}: {_cause_and_remedy(error, folder)}") from error


def _cause_and_remedy(error: OSError, folder: Path) -> str:
    if blocking := [path for path in (folder, *folder.parents) if os.path.lexists(path) and not is_folder(path)]:
        return f"{str(blocking[0])!r} is a file. Choose another name for the folder."
    cause = error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{cause}. No earlier result was changed. Free some space, or choose another folder."
    return f"{cause}. Choose a folder that you may write to."


def is_folder(path: str | Path) -> bool:
    """Like `Path.is_dir`, but return False for a path that is too long or inside an unreadable folder."""
    return os.path.isdir(path)  # noqa: PTH112


def is_file(path: str | Path) -> bool:
    """Like `Path.is_file`, but never raise an error, as for `is_folder`."""
    return os.path.isfile(path)  # noqa: PTH113


def check_readable(path: Path) -> None:
    """Raise an error if the path does not exist or is inaccessible."""
    try:
        path.stat()
    except FileNotFoundError as error:
        raise InputError(f"Cannot read {str(path)!r}: it does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error


def read_array(path: Path) -> np.ndarray[Any, Any]:
    """Read a `.npy` file, rejecting pickled objects."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {str(path)!r} ({first_line(error)}). Save numbers with numpy.save.") from error


def content_of(path: Path, max_bytes: int = -1) -> bytes:
    """Return a file's bytes, or the first `max_bytes` of them. Return no bytes if it is not a readable file."""
    if is_file(path):
        with suppress(OSError), path.open("rb") as file:
            return file.read(max_bytes)
    return b""


@contextmanager
def locked(lock_file: Path, wait: float = 0) -> Iterator[None]:
    """Hold a lock that the OS releases if the process dies. On exit, remove the lock file and any empty new folders."""
    folder = lock_file.parent
    resolved = Path(os.path.realpath(folder))
    missing = [path for path in (resolved, *resolved.parents) if not os.path.lexists(path)]
    lock = FileLock(resolved / lock_file.name)
    try:
        resolved.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise OutputError(
                f"Another run is writing to {str(folder)!r}. Wait for it to finish, or save to another folder."
            ) from None
        try:
            yield
        finally:
            # Unlink before releasing. A run that has the file open sees that it is gone, and locks a new one.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def replace_file(path: Path, content: bytes) -> None:
    """Write one file atomically. The caller must have checked that an existing file may be replaced."""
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
    """Read a text file with universal newlines. A byte-order mark overrides the encoding, which defaults to UTF-8.

    Pass `encoding` only where the user can specify one, since the error message then suggests doing so.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    return io.StringIO(decode_text(content, path.name, encoding), newline=None).read()


def decode_text(content: bytes, file_name: str, encoding: str | None = None) -> str:
    """Decode bytes as `read_text` does, but without translating newlines."""
    name = encoding or "utf-8"
    try:
        text, _ = webencodings.decode(content, webencodings.Encoding(name, codecs.lookup(name)), "strict")
    except (UnicodeError, LookupError) as error:
        other = ", or name its encoding, such as --encoding cp1252" if encoding else ""
        raise InputError(f"Cannot read {file_name} as {name} text ({error}). Save it as UTF-8{other}.") from error
    return text
