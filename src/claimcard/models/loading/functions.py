"""Running a function that the user names as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from claimcard.core.blame import blamed_on_the_user
from claimcard.core.errors import InputError, suggestion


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
