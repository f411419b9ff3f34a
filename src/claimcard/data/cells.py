"""Numbers as people write them, with a decimal point or a decimal comma."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError
from claimcard.data import items
from claimcard.data.columns import NARROW, fold, merge_spellings
from claimcard.data.file_table import FileTable

TRUTHS = {"true": "1", "false": "0"}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} \xa0\u202f'’][0-9]{{3}})+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?")


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _digits(cell: str, mark: str) -> str | None:
    """The cell as Python writes a number, if it reads with this decimal mark."""
    text = cell.strip().lower().replace("−", "-")
    if not text.isascii():  # Digits of any script, such as １２ or ١٢.
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.translate(NARROW))
    if not PATTERNS[mark].fullmatch(text := TRUTHS.get(text, text)):
        return None
    return re.sub(rf"[^-+0-9e{mark}]", "", text).replace(",", ".")


def _value(cell: str, mark: str) -> float:
    """The cell read with this decimal mark, or NaN."""
    value = float(_digits(cell, mark) or "nan")
    return value if math.isfinite(value) else math.nan


def exact_value(cell: str, mark: str) -> Decimal | None:
    """The same without rounding, which would make two long codes equal."""
    digits = _digits(cell, mark)
    try:
        return None if digits is None else Decimal(digits)
    except InvalidOperation:  # A code such as 1e99999999999999999999.
        return None


def value_key(value: object) -> Decimal | str:
    """The same for values that differ only in type, letter case or spaces."""
    number = exact_value(str(value), ".")
    return fold(str(value)) if number is None else number


def is_number(cell: str) -> bool:
    return any(not math.isnan(_value(cell, mark)) for mark in PATTERNS)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks under which every one of these cells is a number."""
    marks = set(PATTERNS)
    for cell in cells:
        marks = {mark for mark in marks if not math.isnan(_value(cell, mark))}
        if not marks:
            break
    return marks


def read_numbers(table: FileTable, position: int, cells: Sequence[str], marks: Collection[str] = PATTERNS) -> Floats:
    """The values of some of a column's cells. `marks` are the decimal marks that the file's other columns allow."""
    point, comma = (np.array([_value(cell, mark) for cell in cells]) for mark in PATTERNS)

    def first(where: Flags) -> str:
        cell = cells[int(where.argmax())]
        row = [text.strip() for text in table.texts(position)].index(cell.strip())
        return f"{table.header[position].strip()!r} is {cell!r} in {table.where(row)}"

    no_point, no_comma = np.isnan(point), np.isnan(comma)
    if (no_point & no_comma).any():
        raise InputError(f"{first(no_point & no_comma)}. Write a plain number, with no unit. Give categories numbers.")
    if no_point.any() and no_comma.any():
        raise InputError(f"{first(no_comma)}, and {first(no_point)}. Use a decimal point or a decimal comma, not both.")
    if no_point.any() or no_comma.any():
        return comma if no_point.any() else point
    if len(marks) == 1:
        return point if "." in marks else comma
    # Only programs that write a decimal comma put points between thousands, and they separate cells with semicolons.
    doubtful = (point != comma) & ((abs(point) > abs(comma)) | (table.separator == ";"))
    if doubtful.any():
        raise InputError(
            f"{first(doubtful)}, which could have decimals or thousands, and no other cell tells which. "
            "Save the numbers without a thousands separator, or with another number of decimals."
        )
    return point


# MERGED: A file's concept values, labels and groups, in which one value may be spelled in several ways.


def read_categories(table: FileTable, name: str) -> tuple[list[str], dict[str, list[str]]]:
    """A column's cells with one spelling for each value, and the spellings behind each value that was merged."""
    written = table.single_values(name)
    cells = merge_spellings(written)

    # Cells such as 1, 1.0 and 01 all take the shortest spelling of their number.
    same_number = defaultdict(list)
    for cell, value in _numbers(table, name, set(cells)).items():
        same_number[value].append(cell)
    plainest: dict[str, str] = {}
    for group in same_number.values():
        plainest |= dict.fromkeys(group, min(group, key=lambda cell: (len(cell), cell)))
    cells = [plainest.get(cell, cell) for cell in cells]

    spellings = defaultdict(set)
    for cell, spelling in zip(cells, written, strict=True):
        spellings[cell].add(spelling)
    merged = {cell: sorted(spellings[cell]) for cell in sorted(spellings, key=fold) if len(spellings[cell]) > 1}
    return cells, merged


def _numbers(table: FileTable, name: str, cells: set[str]) -> dict[str, Decimal]:
    """The value of each cell that is a number. Most read one way; `1,000` and `1.000` depend on the decimal mark."""
    readings: dict[str, dict[str, Decimal]] = defaultdict(dict)
    for cell in sorted(cells):
        for mark in PATTERNS:
            if (value := exact_value(cell, mark)) is not None:
                readings[cell][mark] = value
    # The decimal marks under which every number in the column can be read.
    marks = [mark for mark in PATTERNS if all(mark in by_mark for by_mark in readings.values())]

    numbers = {}
    doubtful = []
    for cell, by_mark in readings.items():
        if len(set(by_mark.values())) == 1:
            numbers[cell] = next(iter(by_mark.values()))
        elif len(marks) == 1:
            numbers[cell] = by_mark[marks[0]]
        elif "." in cell and table.separator != ";":  # Semicolons suggest a locale with decimal commas.
            numbers[cell] = by_mark["."]
        else:
            doubtful.append(cell)

    # A doubtful cell can stay a category of its own, unless one of its readings equals another cell.
    for cell in doubtful:
        if equal := [other for other, value in numbers.items() if value in readings[cell].values()]:
            raise InputError(
                f"{name!r} holds {cell!r} and {equal[0]!r} in {table.path.name}. Whether they are one number depends "
                "on the decimal mark, and no other cell tells it. Write each value in one way."
            )
    return numbers


# MERGED: Cells that hold lists: conversations, answers and ranges of characters. Any table may spell them as JSON.


_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|content)["']\s*:""", re.DOTALL | re.IGNORECASE)
_RANGE = re.compile(r"\s*[\[(]\s*\d+(\s*,\s*\d+){1,2}\s*[\])]\s*")


def holds_messages(cell: str) -> bool:
    return bool(_MESSAGES.match(cell))


def read_conversations(table: FileTable, name: str) -> list[items.Conversation]:
    found = []
    for row, cell in enumerate(table.column(name)):
        messages = _as_list(table, name, row, cell, '[{"role": "user", "content": "Hello"}]')
        messages = [_with_plain_keys(message) for message in messages]
        found.append(items.checked_conversation(messages, table.where(row)))
    return found


def _with_plain_keys(message: Any) -> Any:
    """`Role` stands for a missing `role`, and `Content` for a missing `content`. Any other key stays as stored."""
    if not isinstance(message, dict):
        return message
    missing = {"role", "content"} - {key for key, value in message.items() if value is not None}
    return {fold(key) if fold(key) in missing else key: value for key, value in message.items() if value is not None}


def read_answers(table: FileTable, names: Sequence[str]) -> list[Any]:
    """From a column for each answer, or from one column of lists."""
    if len(names) > 1:
        return list(zip(*map(table.column, names), strict=True))
    (name,) = names
    example = '[" John", " Mary"], or name a column for each answer'
    found = []
    for row, cell in enumerate(table.column(name)):
        answers = _as_list(table, name, row, cell, example)
        if not all(type(answer) in (str, int, float) for answer in answers):
            raise InputError(f"In {table.where(row)}, {name!r} holds {cell!r:.60}. Write each as a text.")
        found.append(list(map(str, answers)))
    return found


def read_spans(table: FileTable, name: str) -> list[Any]:
    """Each cell is a piece of the text, or its range of characters."""
    cells = table.column(name)
    has_ranges = any(map(_RANGE.fullmatch, cells))
    if has_ranges and table.separator and any("\r" in "".join(table.texts(at)) for at in range(len(table.header))):
        raise InputError(
            f"Texts in {table.path.name} have line breaks of two characters, which a span's range may count as one or "
            "as two. Give each span as a piece of its text, or save the table as JSON Lines."
        )
    return [list(map(int, re.findall(r"\d+", cell))) if _RANGE.fullmatch(cell) else cell for cell in cells]


def _as_list(table: FileTable, name: str, row: int, cell: str, example: str) -> list[Any]:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(
            f"In {table.where(row)}, {name!r} is no JSON list. Write it with double quotation marks, as {example}."
        )
    return value
