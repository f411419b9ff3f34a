"""JSON and JSON Lines files."""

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
from claimcard.data.file_table import FileTable, cell_text, columns_named
from claimcard.data.tables import Frame

Record: TypeAlias = tuple[tuple[str, Any], ...]  # A row's keys and values. A dict would hide a repeated key.


class _Number(str):
    """Numbers stay as typed, so that the ids 1.10 and 1.1 stay apart."""


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, object_pairs_hook=tuple)
_NOT_SPACE = re.compile(r"\S")
_HALF_A_CHARACTER = re.compile(r"\\ud[89a-f]", re.IGNORECASE)
_REMEDY = "Write one JSON object for each example: each on a line of its own, or all in one list."


def read_json(path: Path, text: str, wanted: Sequence[str]) -> FileTable:
    """Objects one after another, as in JSON Lines, or one list of objects."""
    values = list(_values(path, text.replace("\r\n", "\n").replace("\r", "\n")))  # A JSON text escapes its own.
    if len(values) == 1 and isinstance(values[0][1], list):
        values = [(f"record {number}", value) for number, value in enumerate(values[0][1], start=1)]
        check_rows(len(values), path.name)
    elif len(values) == 1 and _holds_a_table(values[0][1], wanted):
        raise InputError(
            f"{path.name} is one JSON object, whose keys hold several values. {_REMEDY} "
            "In pandas, that is to_json(orient='records')."
        )
    for place, value in values:
        if not isinstance(value, tuple):
            raise InputError(f"{place.capitalize()} of {path.name} is no object. {_REMEDY}")
    return _table_of(path, dict(values))


def _values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value in the text, with the line that it starts on."""
    line = 1
    start = end = 0  # Of the latest value, in characters.
    count = 0
    while found := _NOT_SPACE.search(text, end):
        if count and "\n" not in text[end : found.start()]:
            raise InputError(f"Line {line} of {path.name} is not JSON: more follows its first value. {_REMEDY}")
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An object that is left open is only noticed on the next line.
            at_fault = error.lineno if text[start] == "[" else line
            raise InputError(f"Line {at_fault} of {path.name} is not JSON: {error.msg}. {_REMEDY}") from error
        except RecursionError as error:
            raise InputError(f"Line {line} of {path.name} is nested too deeply. {_REMEDY}") from error
        if _HALF_A_CHARACTER.search(text, start, end):
            check_characters(json.dumps(value, ensure_ascii=False), f"Line {line} of {path.name}")
        count += 1
        check_rows(count, path.name)
        yield f"line {line}", value


def _holds_a_table(value: Any, wanted: Sequence[str]) -> bool:
    """Whether an object holds whole columns, or a list of rows, and so is not itself a row."""
    if not isinstance(value, tuple):
        return False
    single = [key for key, cell in value if not isinstance(cell, tuple | list)]
    return len(single) < len(value) and not columns_named(single, wanted)


def _plain(value: Any) -> Any:
    """A nested value, with its objects as dicts and its numbers as numbers."""
    if isinstance(value, tuple) and all(isinstance(item, tuple) and len(item) == 2 for item in value):
        return {key: _plain(item) for key, item in value}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, _Number):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value


def _table_of(path: Path, records: dict[str, Record]) -> FileTable:
    """A table from each place's record. Rows may spell a key in different ways, as `text` and `Text`.

    Keys that stand together in one row, as `id` and `ID`, are different columns, and neither can be asked for.
    """
    folded = cache(fold)
    twins: set[str] = set()
    for place, record in records.items():
        keys = [key for key, _ in record]
        if len(set(map(folded, keys))) == len(keys):
            continue
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise InputError(f"In {place} of {path.name}, two columns are called {repeated[0]!r}. Rename one.")
        twins |= {key for key, count in Counter(map(folded, keys)).items() if count > 1}

    titles: dict[tuple[str, str], str] = {}
    cells: dict[tuple[str, str], list[Any]] = defaultdict(lambda: [None] * len(records))
    types = None
    for row, record in enumerate(records.values()):
        for key, value in record:
            if key == file_table.KEY:
                types = _plain(value)
                continue
            column = (folded(key), key if folded(key) in twins else "")
            titles[column] = key
            cells[column][row] = value
    columns = list(cells.values())
    header = list(titles.values())

    def texts(position: int) -> list[str]:
        return [str(cell) if isinstance(cell, _Number) else cell_text(_plain(cell)) for cell in columns[position]]

    def typed() -> Frame:
        values = {title: list(map(_plain, column)) for title, column in zip(header, columns, strict=True)}
        return file_table.with_recorded_types(values, types, path.name)

    # A file in which even the ids are quoted states no types. `claimcard pairs` writes a CSV file's cells in that way.
    states_types = any(cell is not None and type(cell) is not str for column in columns for cell in column)
    index = types.get("index") if isinstance(types, dict) else None
    return FileTable(
        path,
        header,
        len(records),
        cache(texts),
        list(records).__getitem__,
        typed=cache(typed) if states_types or types else None,
        index_titles=list(index) if isinstance(index, dict) else (),
    )
