"""Telling an error in the user's code from one in ours, and saying where it is."""

import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from claimcard.core.errors import (
    InputError,
    MissingExtraError,
    ModelError,
    first_line,
    printable_lines,
    suggestion,
    torch_required,
)

_OURS = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class CrashError(Exception):
    """A crash in another process. The message is the whole report."""


def with_place(error: InputError, message: str | None = None) -> str:
    """The error's message or another in its place, and the line of the user's code that caused it, if one did."""
    place = None
    cause: BaseException | None = None if isinstance(error, MissingExtraError) else error
    while cause is not None and place is None:
        # A model's code may also be an installed package.
        place = place_of(cause, installed_too=isinstance(error, ModelError))
        cause = cause.__cause__
    message = str(error) if message is None else message
    return message if place is None or place in message else f"{message} It happened at {place}."


def crash_report(error: BaseException, redact: Callable[[str], str] | None = None) -> str:
    """The traceback of an error that nothing expected, and whose it is. `redact` changes each message in it."""
    if isinstance(error, CrashError):
        return str(error)
    place = place_of(error)
    if isinstance(error, SystemExit):
        caller = f"Your code, at {place}," if place else "Some code"
        closing = f"{caller} called sys.exit() before the work was done, so there is no verdict. Remove that call."
    elif place:
        closing = f"This is an error in your code, at {place}, and not a verdict."
    else:
        closing = "This is an internal error, not a verdict. Please report it with the lines above."
    lines = _outline(error, redact) if redact else traceback.format_exception(error)
    return printable_lines("".join(lines) + closing)


def _outline(error: BaseException, redact: Callable[[str], str]) -> list[str]:
    """A traceback without source lines or chained errors, either of which may hold data."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = ["Traceback (most recent call last):\n"]
    lines += [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n' for frame in frames]
    lines.append(f"{type(error).__name__}: {redact(str(error))}\n")
    return [*lines, *(f"{redact(str(note))}\n" for note in getattr(error, "__notes__", ()))]


def place_of(error: BaseException, installed_too: bool = False) -> str | None:
    """The last line of the user's code that ran before the error. None if our own code ran after it."""
    in_users_file = None
    in_package = None
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename).resolve()
        place = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
        if file.is_relative_to(_OURS):
            in_users_file = in_package = None
        elif not file.is_file():
            continue  # Compiled or generated code.
        elif package := _package_of(file):
            if package != "torch":  # A line inside a standard layer would tell the user nothing.
                in_package = place
        elif not file.is_relative_to(_STANDARD_LIBRARY):
            in_users_file = place
    if installed_too:
        return in_users_file or in_package
    return in_users_file


def _package_of(file: Path) -> str | None:
    """The installed package that a file belongs to."""
    for folder in file.parents:
        if folder.name in _PACKAGE_FOLDERS:
            return file.relative_to(folder).parts[0]
    return None


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "not enough memory", "can't allocate memory")
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or any(part in str(error).lower() for part in words)
    )


@contextmanager
def blamed_on_the_user(failure: str, remedy: str) -> Iterator[None]:
    """Around the user's own code: whatever stops it, `sys.exit()` included, becomes a `ModelError`.

    Ctrl-C and a lack of memory pass through, and so do our own errors and the signals with which we end a pass.
    """
    try:
        with torch_required():
            yield
    except SystemExit as error:
        raise ModelError(
            f"{failure} (it called sys.exit({error.code!r})). Take that call out. If it comes from a script's own "
            "work, such as reading its arguments, put that under `if __name__ == '__main__':`."
        ) from error
    except BaseException as error:
        is_ours = type(error).__module__.startswith("claimcard.")
        if is_ours or isinstance(error, InputError | KeyboardInterrupt) or out_of_memory(error):
            raise
        raise ModelError(f"{failure} ({first_line(error)}). {remedy}") from error


# MERGED: Running a function that the user names as `file.py:function`.


def load_function(source: str) -> Callable[..., Any]:
    """Import the file, with its folder on the path as if it were run as a script, and return the function."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{source!r} names no function. Write file.py:function.")
    path = Path(file).absolute()  # Not resolved: while a result is being replaced, its files are links.
    spec = importlib.util.spec_from_file_location(f"_claimcard_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The file {file!r} does not exist. Check the path.")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folders = (str(path.parent), str(path.resolve().parent))
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    with blamed_on_the_user(f"Importing {file!r} failed", "Run it alone to see where."):
        spec.loader.exec_module(script)
    function = getattr(script, name, None)
    if not callable(function):
        known = [key for key, value in vars(script).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError(f"{file!r} has no function {name!r}. {suggestion(name, known)}")
    return function


def model_from_function(source: str) -> tuple[Any, ...]:
    """What the function returns: the model, and then its tokenizer if the function gives one."""
    function = load_function(source)
    with blamed_on_the_user(f"Calling {source} failed", "It must take no arguments. Call it alone to see where."):
        made = function()
    return made if isinstance(made, tuple) and made else (made,)
