"""The suite and the pairs that a screen or a repair saves. A suite that the user kept also keeps its pairs."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path

from claimcard.core.files import content_of
from claimcard.core.folders import OutputFolder

_PAIRS_FOLDER = re.compile(r"pairs(-\d+)?(?=/)")


def free_name(folder: OutputFolder, stem: str, endings: Iterable[str]) -> str:
    """The first of `stem`, `stem-2`, `stem-3` and so on that is free with each of these endings."""
    endings = list(endings)
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if all(folder.is_free(name + ending) for ending in endings))


def kept_pairs(folder: OutputFolder) -> list[str]:
    """The earlier pairs, if one of their files was edited, is an input, or is named by a suite of the user's.

    They are kept together, since a table needs the images beside it.
    """
    pairs = [name for name in folder.recorded if _PAIRS_FOLDER.match(name)]
    suites = list(_users_suites(folder)) if pairs else []
    for name in pairs:
        is_edited = name not in folder.replaceable and os.path.lexists(folder.path / name)
        spellings = [name, name.replace("/", "\\"), name.replace("/", "\\\\")]
        is_named = any(prefix + each.encode() in text for prefix, text in suites for each in spellings)
        if is_edited or is_named or folder.is_input(name):
            return pairs
    return []


def _users_suites(folder: OutputFolder) -> Iterator[tuple[bytes, bytes]]:
    """The text of each TOML file in the folder, above it and in the working directory, and how it names the folder.

    The text is searched and not parsed, so a suite that is being edited counts too.
    """
    home = folder.path.resolve()
    for place in {home, home.parent, Path.cwd()}:
        for path in place.glob("*.toml"):
            if place != home:
                yield os.fsencode(f"{home.name}/"), content_of(path)
            elif path.name not in folder.replaceable:
                yield b"", content_of(path)
