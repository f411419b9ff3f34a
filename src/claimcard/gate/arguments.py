"""Refusing a mistake in the arguments at once. Nothing here imports torch, which takes seconds."""

import re
from collections.abc import Iterable

from claimcard.core import choices
from claimcard.core.errors import InputError
from claimcard.core.files import is_file, is_folder
from claimcard.core.site import Site, check_position

_HUGGING_FACE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_dtype(name: str | None) -> None:
    if not any(name in spellings for spellings in choices.DTYPE_NAMES.values()):
        choices.check_name("dtype", name, choices.DTYPE_NAMES)


def check_sites(names: Iterable[str]) -> None:
    """Their form alone. Only the model can tell whether it has such a module."""
    for name in names:
        check_position(Site.parse(name), span_names=())


def check_model(source: str) -> None:
    """A file or a folder must exist. Only the Hub can tell whether it has a name."""
    if choices.names_a_function(source):
        check_function(source)
    elif not is_folder(source) and (is_file(source) or not _HUGGING_FACE_NAME.fullmatch(source)):
        cause = f"{source!r} is a single file" if is_file(source) else f"The folder {source!r} does not exist"
        raise InputError(
            f"{cause}. Give a Hugging Face name, a folder with config.json and safetensors weights, or "
            "file.py:function."
        )


def check_function(source: str) -> None:
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{source!r} names no function. Write file.py:function.")
    if not is_file(file):
        raise InputError(f"The file {file!r} does not exist. Check the path.")
