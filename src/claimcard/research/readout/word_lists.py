"""Reading the word pairs, contexts and categories of the readout experiments. This needs no PyTorch."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError
from claimcard.core.files import read_text
from claimcard.data.columns import fold


@dataclass(frozen=True)
class Contexts:
    """Texts that precede a target word, for each of two concept values."""

    names: tuple[str, str]
    texts: tuple[list[str], list[str]]


def files_by_name(paths: Sequence[Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """Map each file's stem, without surrounding brackets, to its path. Folders are expanded to their files."""
    files: dict[str, Path] = {}
    for path in paths:
        matches = (
            sorted(file for file in path.iterdir() if file.suffix.lower() in suffixes) if path.is_dir() else [path]
        )
        if not matches:
            raise InputError(f"The folder {str(path)!r} has no {suffixes[0]} file. Check the path.")
        for file in matches:
            if files.setdefault(file.stem.strip("[]"), file) != file:
                raise InputError(f"Two files are named {file.stem!r}, so their results would collide. Rename one.")
    return files


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Read one word pair per line, separated by a tab, comma, semicolon, vertical bar or spaces."""
    pairs = []
    for number, line in enumerate(_read_normalised(path).splitlines(), start=1):
        # Split on spaces only if there is no other separator, because an entry may contain a space.
        separator = r"[\t,;|]" if re.search(r"[\t,;|]", line) else r"\s+"
        cells = [cell.strip().strip('"') for cell in re.split(separator, line)]
        if words := list(filter(None, cells)):
            if len(words) != 2:
                raise InputError(f"Line {number} of {path.name} has {len(words)} word(s). Write one pair per line.")
            pairs.append((words[0], words[1]))
    if not pairs:
        raise InputError(f"{path.name} has no pairs. Write two tab-separated words per line.")
    return pairs


def read_contexts(path: Path) -> Contexts:
    """Read JSON Lines with the keys `contexts0` and `contexts1`, stripping a trailing `word0` or `word1`."""
    texts: tuple[list[str], list[str]] = ([], [])
    names = set()
    for number, line in enumerate(_read_normalised(path).split("\n"), start=1):
        if not line.strip():
            continue
        record = _parse_object(line, f"Line {number} of {path.name}")
        languages = fold(str(record.get("lang0", "first"))), fold(str(record.get("lang1", "second")))
        names.add(languages)
        for side in (0, 1):
            word = str(record.get(f"word{side}", ""))
            for text in _string_list(record, f"contexts{side}", f"line {number} of {path.name}"):
                texts[side].append(text.rstrip().removesuffix(word).rstrip())
    if len(names) != 1:
        raise InputError(
            f"{path.name} must compare one pair of languages, but has {len(names)}. Use one non-empty file per pair."
        )
    return Contexts(names.pop(), texts)


def read_categories(path: Path) -> dict[str, list[str]]:
    """Read a JSON object that maps each category to its words."""
    content = _parse_object(_read_normalised(path), path.name)
    return {name: _string_list(content, name, path.name) for name in content}


def _read_normalised(path: Path) -> str:
    """Read a file as NFC text. Vocabularies store é as one code point, but some systems save it as two."""
    return unicodedata.normalize("NFC", read_text(path))


def _parse_object(text: str, where: str) -> dict[str, Any]:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise InputError(f"{where} has a duplicate key. Merge the two entries.")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InputError(f"{where} is not JSON: {error}. Write one JSON object.") from error
    if not isinstance(content, dict):
        raise InputError(f"{where} is a JSON {type(content).__name__}. Write one JSON object.")
    return content


def _string_list(record: dict[str, Any], key: str, where: str) -> list[str]:
    value = record.get(key)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise InputError(f"In {where}, {key!r} is missing or has the wrong type. It must be a list of strings.")
    return value
