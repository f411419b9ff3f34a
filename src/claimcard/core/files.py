"""Reading arrays, and writing results so that an earlier one is never left half overwritten."""

import codecs
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from claimcard.core.errors import InputError, first_line


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".claimcard-", dir=folder) as name:
            yield Path(name)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {str(folder)!r}: {_cause_and_remedy(error, folder)}") from error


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


def check_writable(folder: Path, names: Iterable[str] = ()) -> None:
    """Fail now, before long work, if files of these names could not be saved in `folder`. Leaves no folder behind."""
    whole = Path(os.path.realpath(folder))
    missing = [path for path in (whole, *whole.parents) if not os.path.lexists(path)]
    try:
        with _staging(folder):
            _check_names(folder, names)
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def _check_names(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if is_folder(folder / name):
            raise InputError(f"Cannot write {str(folder / name)!r}: it is a folder. Move it, or choose another name.")


def read_array(path: Path) -> np.ndarray[Any, Any]:
    """A `.npy` file's array. Pickled objects are refused."""
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {str(path)!r} ({first_line(error)}). Save numbers with numpy.save.") from error


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Put all of the named files in `folder`, or none of them."""
    with _staging(folder) as staging:
        _check_names(folder, contents)
        for name, content in contents.items():
            (staging / f"new-{name}").write_bytes(content)
            if (folder / name).exists():
                shutil.copy2(folder / name, staging / f"old-{name}")
        replaced = []
        try:
            for name in contents:
                (staging / f"new-{name}").replace(folder / name)
                replaced.append(name)
        except BaseException:
            for name in replaced:
                if (staging / f"old-{name}").exists():
                    (staging / f"old-{name}").replace(folder / name)
                else:
                    (folder / name).unlink()
            raise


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
