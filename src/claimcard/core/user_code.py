"""Loading a user's `file.py:function`, and attributing errors to the user's code or to claimcard."""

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

_CLAIMCARD_ROOT = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class CrashError(Exception):
    """A crash in another process. The message is the whole report."""


def with_location(error: InputError, message: str | None = None) -> str:
    """Return the error's message (or `message`), followed by the line of user code that caused it, if any."""
    place = None
    cause: BaseException | None = None if isinstance(error, MissingExtraError) else error
    while cause is not None and place is None:
        # A model's code may also be an installed package.
        place = user_code_location(cause, installed_too=isinstance(error, ModelError))
        cause = cause.__cause__
    message = str(error) if message is None else message
    return message if place is None or place in message else f"{message} It happened at {place}."


def crash_report(error: BaseException, redact: Callable[[str], str] | None = None) -> str:
    """Format an unexpected error's traceback, and say whose code raised it. `redact` is applied to each message."""
    if isinstance(error, CrashError):
        return str(error)
    place = user_code_location(error)
    if isinstance(error, SystemExit):
        caller = f"Your code, at {place}," if place else "Some code"
        closing = f"{caller} called sys.exit() before the work was done, so there is no verdict. Remove that call."
    elif place:
        closing = f"This is an error in your code, at {place}, and not a verdict."
    else:
        closing = "This is an internal error, not a verdict. Please report it with the lines above."
    lines = _redacted_traceback(error, redact) if redact else traceback.format_exception(error)
    return printable_lines("".join(lines) + closing)


def _redacted_traceback(error: BaseException, redact: Callable[[str], str]) -> list[str]:
    """Format a traceback without source lines or chained errors, either of which may contain data."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = ["Traceback (most recent call last):\n"]
    lines += [f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n' for frame in frames]
    lines.append(f"{type(error).__name__}: {redact(str(error))}\n")
    return [*lines, *(f"{redact(str(note))}\n" for note in getattr(error, "__notes__", ()))]


def user_code_location(error: BaseException, installed_too: bool = False) -> str | None:
    """Return the location of the innermost frame in user code, or None if a claimcard frame lies below it.

    With `installed_too`, fall back to a frame in an installed package other than PyTorch.
    """
    in_users_file = None
    in_package = None
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename).resolve()
        place = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
        if file.is_relative_to(_CLAIMCARD_ROOT):
            in_users_file = in_package = None
        elif not file.is_file():
            continue  # Compiled or generated code.
        elif package := _package_of(file):
            if package != "torch":  # A line inside a standard PyTorch layer would not help the user.
                in_package = place
        elif not file.is_relative_to(_STANDARD_LIBRARY):
            in_users_file = place
    if installed_too:
        return in_users_file or in_package
    return in_users_file


def _package_of(file: Path) -> str | None:
    """Return the installed package that a file belongs to, if any."""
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
def user_code_errors(failure: str, remedy: str) -> Iterator[None]:
    """Convert any exception from the user's code, including `sys.exit()`, to a `ModelError`.

    Ctrl-C, out-of-memory errors and claimcard's own exceptions, such as those that end a forward pass early, propagate.
    """
    try:
        with torch_required():
            yield
    except SystemExit as error:
        raise ModelError(
            f"{failure} (it called sys.exit({error.code!r})). Remove that call. If it is part of a script's top-level "
            "code, such as argument parsing, put that code under `if __name__ == '__main__':`."
        ) from error
    except BaseException as error:
        is_internal = type(error).__module__.startswith("claimcard.")
        if is_internal or isinstance(error, InputError | KeyboardInterrupt) or out_of_memory(error):
            raise
        raise ModelError(f"{failure} ({first_line(error)}). {remedy}") from error


def load_function(source: str) -> Callable[..., Any]:
    """Import the file and return the function. The file's folder is added to `sys.path`, as it is for a script."""
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{source!r} names no function. Write file.py:function.")
    path = Path(file).absolute()  # Not resolved, since a result's files are symlinks while it is being replaced.
    spec = importlib.util.spec_from_file_location(f"_claimcard_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The file {file!r} does not exist. Check the path.")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folders = (str(path.parent), str(path.resolve().parent))
    sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    with user_code_errors(f"Importing {file!r} failed", "Run the file directly to debug it."):
        spec.loader.exec_module(script)
    function = getattr(script, name, None)
    if not callable(function):
        known = [key for key, value in vars(script).items() if getattr(value, "__module__", None) == spec.name]
        raise InputError(f"{file!r} has no function {name!r}. {suggestion(name, known)}")
    return function


def model_from_function(source: str) -> tuple[Any, ...]:
    """Call the function, and return its result as a tuple: the model, then its tokenizer if there is one."""
    function = load_function(source)
    with user_code_errors(f"Calling {source} failed", "It must take no arguments. Call it directly to debug it."):
        result = function()
    return result if isinstance(result, tuple) and result else (result,)
