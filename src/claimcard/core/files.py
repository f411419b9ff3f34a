"""Reading arrays, and writing results so that an earlier one is never left half overwritten."""

import codecs
import io
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
        raise InputError(
            f"Cannot write to the folder {str(folder)!r}: {error.strerror or error}. "
            "Nothing there was changed. Free some space, or choose another folder."
        ) from error


def check_writable(folder: Path) -> None:
    """Fail now, before long work, if results could not be saved in `folder`. Leaves no folder behind."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with _staging(folder):
        pass
    for path in created:
        path.rmdir()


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
    name = encoding or "utf-8"
    try:
        text, _ = webencodings.decode(path.read_bytes(), webencodings.Encoding(name, codecs.lookup(name)), "strict")
    except OSError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    except (UnicodeError, LookupError) as error:
        other = ", or name its encoding, such as --encoding cp1252" if encoding else ""
        raise InputError(f"Cannot read {path.name} as {name} text ({error}). Save it as UTF-8{other}.") from error
    return io.StringIO(text, newline=None).read()
