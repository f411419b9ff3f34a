"""JSON and JSON Lines files, and any other rows that name their own cells."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from claimcard.core.errors import InputError
from claimcard.data.columns import fold
from claimcard.data.limits import check_rows
from claimcard.data.table import Several, Table, cell_text, columns_named

Record: TypeAlias = tuple[tuple[str, Any], ...]  # A row's keys and values. A dict would hide a repeated key.


class _Number(str):
    """Numbers stay as typed, so that the ids 1.10 and 1.1 stay apart."""


_DECODER = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, object_pairs_hook=tuple
)
_NOT_SPACE = re.compile(r"\S")
_REMEDY = "Write one JSON object for each example: each on a line of its own, or all in one list."


def read_json(path: Path, text: str, wanted: Sequence[str]) -> Table:
    """Objects one after another, as in JSON Lines, or one list of objects."""
    values = list(_values(path, text))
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
    return table_of(path, dict(values))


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
    return json.loads(value) if isinstance(value, _Number) else value


def table_of(path: Path, records: dict[str, Record]) -> Table:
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
    rows = []
    for record in records.values():
        cells: dict[tuple[str, str], str] = {}
        for key, value in record:
            column = (folded(key), key if folded(key) in twins else "")
            titles[column] = key
            if isinstance(value, tuple | list | dict | bytes):
                value = json.dumps(_plain(value), default=str, ensure_ascii=False)
                cells[column] = Several(value)
            else:
                cells[column] = cell_text(value)
        # The columns come in the order in which they first appear, so an earlier row only lacks the last ones.
        rows.append([cells.get(column, "") for column in titles])
    for row in rows:
        row += [""] * (len(titles) - len(row))
    return Table(path, list(titles.values()), rows, list(records))
