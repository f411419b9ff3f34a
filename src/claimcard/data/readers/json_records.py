"""Read JSON and JSON Lines files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from claimcard.core.constants import check_characters, check_rows
from claimcard.core.errors import InputError
from claimcard.data import file_table
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable, cell_text, count_named_columns
from claimcard.data.tables import Frame

Record: TypeAlias = tuple[tuple[str, Any], ...]  # A row's keys and values. A dict would hide a repeated key.


class _Number(str):
    """A JSON number in its original spelling, so that the ids 1.10 and 1.1 remain distinct."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, object_pairs_hook=tuple)
_NOT_SPACE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_REMEDY = "Write one JSON object for each example: each on its own line, or all in one list."


def read_json(path: Path, text: str, wanted: Sequence[str]) -> FileTable:
    """Read a sequence of objects, as in JSON Lines, or a single list of objects."""
    # Normalising line endings is safe, because JSON strings escape their line breaks.
    values = list(_decode_values(path, text.replace("\r\n", "\n").replace("\r", "\n")))
    if len(values) == 1 and isinstance(values[0][1], list):
        values = [(f"record {number}", value) for number, value in enumerate(values[0][1], start=1)]
        check_rows(len(values), path.name)
    elif len(values) == 1 and _holds_a_table(values[0][1], wanted):
        raise InputError(
            f"{path.name} is one JSON object, whose keys hold several values. {_REMEDY} In pandas, use "
            "to_json(orient='records')."
        )
    for place, value in values:
        if not isinstance(value, tuple):
            raise InputError(f"{place.capitalize()} of {path.name} is not a JSON object. {_REMEDY}")
    return _build_table(path, dict(values))


def _decode_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each top-level JSON value with the line on which it starts."""
    line = 1
    start = end = 0  # Character offsets of the latest value.
    count = 0
    while match := _NOT_SPACE.search(text, end):
        if count and "\n" not in text[end : match.start()]:
            raise InputError(f"Line {line} of {path.name} is not JSON: extra data follows its first value. {_REMEDY}")
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An unclosed object is only detected on the next line.
            error_line = error.lineno if text[start] == "[" else line
            raise InputError(f"Line {error_line} of {path.name} is not JSON: {error.msg}. {_REMEDY}") from error
        except RecursionError as error:
            raise InputError(f"Line {line} of {path.name} is nested too deeply. {_REMEDY}") from error
        if _SURROGATE_ESCAPE.search(text, start, end):
            check_characters(json.dumps(value, ensure_ascii=False), f"Line {line} of {path.name}")
        count += 1
        check_rows(count, path.name)
        yield f"line {line}", value


def _holds_a_table(value: Any, wanted: Sequence[str]) -> bool:
    """Whether an object contains whole columns or a list of rows, instead of being a row itself."""
    if not isinstance(value, tuple):
        return False
    scalar_keys = [key for key, cell in value if not isinstance(cell, tuple | list)]
    return len(scalar_keys) < len(value) and not count_named_columns(scalar_keys, wanted)


def _to_python(value: Any) -> Any:
    """Convert a decoded value recursively, with objects as dicts and numbers as `int` or `float`."""
    if isinstance(value, tuple) and all(isinstance(item, tuple) and len(item) == 2 for item in value):
        return {key: _to_python(item) for key, item in value}
    if isinstance(value, list):
        return list(map(_to_python, value))
    if isinstance(value, _Number):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value


def _build_table(path: Path, records: dict[str, Record]) -> FileTable:
    """Build a table from records keyed by location. Rows may spell a key differently, such as `text` and `Text`.

    Keys that occur in the same row, such as `id` and `ID`, are separate columns, and neither can be selected by name.
    """
    folded = cache(fold)
    clashing: set[str] = set()
    for place, record in records.items():
        keys = [key for key, _ in record]
        if len(set(map(folded, keys))) == len(keys):
            continue
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise InputError(f"In {place} of {path.name}, two columns are called {repeated[0]!r}. Rename one.")
        clashing |= {key for key, count in Counter(map(folded, keys)).items() if count > 1}

    titles: dict[tuple[str, str], str] = {}
    cells: dict[tuple[str, str], list[Any]] = defaultdict(lambda: [None] * len(records))
    types = None
    for row, record in enumerate(records.values()):
        for key, value in record:
            if key == file_table.TYPES_KEY:
                types = _to_python(value)
                continue
            column = (folded(key), key if folded(key) in clashing else "")
            titles[column] = key
            cells[column][row] = value
    columns = list(cells.values())
    header = list(titles.values())

    def texts(position: int) -> list[str]:
        return [str(cell) if isinstance(cell, _Number) else cell_text(_to_python(cell)) for cell in columns[position]]

    def typed() -> Frame:
        values = {title: list(map(_to_python, column)) for title, column in zip(header, columns, strict=True)}
        return file_table.with_recorded_types(values, types, path.name)

    # If every value is a string, even the ids, the file is untyped. `claimcard pairs` writes CSV cells this way.
    has_types = any(cell is not None and type(cell) is not str for column in columns for cell in column)
    index = types.get("index") if isinstance(types, dict) else None
    return FileTable(
        path,
        header,
        len(records),
        cache(texts),
        list(records).__getitem__,
        typed=cache(typed) if has_types or types else None,
        index_column_names=list(index) if isinstance(index, dict) else (),
    )
