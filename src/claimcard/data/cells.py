"""Parse the text cells of a file as numbers, categories, conversations, answers or spans.

Numbers may use a decimal point or a decimal comma. A concept value, label or group may be spelled in several ways.
Lists (conversations, answers and character ranges) may be written as JSON in any file format.
"""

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
from claimcard.data.coded import Coded, as_cells
from claimcard.data.columns import FULL_WIDTH_TO_ASCII, fold, merge_spellings
from claimcard.data.file_table import FileTable

BOOLEANS = {"true": "1", "false": "0"}
_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|content)["']\s*:""", re.DOTALL | re.IGNORECASE)
_RANGE = re.compile(r"\s*[\[(]\s*\d+(\s*,\s*\d+){1,2}\s*[\])]\s*")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    integer = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands} \xa0\u202f'’][0-9]{{3}})+)"
    return re.compile(rf"[-+]?(?:{integer}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+]?[0-9]+)?")


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _normalise_number(cell: str, mark: str) -> str | None:
    """Rewrite a cell in Python's number syntax, or return None if it is not a number with this decimal mark."""
    text = cell.strip().lower().replace("−", "-")
    if not text.isascii():  # Accept digits of any script, such as １２ or ١٢.
        text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.translate(FULL_WIDTH_TO_ASCII))
    if not NUMBER_PATTERNS[mark].fullmatch(text := BOOLEANS.get(text, text)):
        return None
    return re.sub(rf"[^-+0-9e{mark}]", "", text).replace(",", ".")


def _parse_float(cell: str, mark: str) -> float:
    """Parse a cell with this decimal mark. Return NaN if it is not a finite number."""
    value = float(_normalise_number(cell, mark) or "nan")
    return value if math.isfinite(value) else math.nan


def exact_value(cell: str, mark: str) -> Decimal | None:
    """Parse a cell as a `Decimal`, or return None. Rounding to a float could make two long ids equal."""
    digits = _normalise_number(cell, mark)
    try:
        return None if digits is None else Decimal(digits)
    except InvalidOperation:  # An id such as 1e99999999999999999999.
        return None


def value_key(value: object) -> Decimal | str:
    """Return a key that is equal for values that differ only in type, letter case or spaces."""
    number = exact_value(str(value), ".")
    return fold(str(value)) if number is None else number


def is_number(cell: str) -> bool:
    return any(not math.isnan(_parse_float(cell, mark)) for mark in NUMBER_PATTERNS)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks with which every cell parses as a number."""
    marks = set(NUMBER_PATTERNS)
    for cell in cells:
        marks = {mark for mark in marks if not math.isnan(_parse_float(cell, mark))}
        if not marks:
            break
    return marks


def read_numbers(
    table: FileTable, position: int, cells: Sequence[str], marks: Collection[str] = NUMBER_PATTERNS
) -> Floats:
    """Parse some of a column's cells as floats. `marks` are the decimal marks that the other columns allow."""
    point, comma = (np.array([_parse_float(cell, mark) for cell in cells]) for mark in NUMBER_PATTERNS)

    def describe_first(mask: Flags) -> str:
        cell = cells[int(mask.argmax())]
        row = [text.strip() for text in table.texts(position)].index(cell.strip())
        return f"{table.header[position].strip()!r} is {cell!r} in {table.where(row)}"

    no_point, no_comma = np.isnan(point), np.isnan(comma)
    if (no_point & no_comma).any():
        raise InputError(
            f"{describe_first(no_point & no_comma)}. Use plain numbers without units, and encode categories as numbers."
        )
    if no_point.any() and no_comma.any():
        raise InputError(
            f"{describe_first(no_comma)}, and {describe_first(no_point)}. Use a decimal point or a decimal comma, not "
            "both."
        )
    if no_point.any() or no_comma.any():
        return comma if no_point.any() else point
    if len(marks) == 1:
        return point if "." in marks else comma
    # A point separates thousands only in decimal-comma locales, whose files are delimited by semicolons.
    ambiguous = (point != comma) & ((abs(point) > abs(comma)) | (table.separator == ";"))
    if ambiguous.any():
        raise InputError(
            f"{describe_first(ambiguous)}, where the separator could mark decimals or thousands, and no other cell "
            "shows which. Save the numbers without a thousands separator, or with a different number of decimals."
        )
    return point


def read_categories(table: FileTable, name: str) -> tuple[Coded, dict[str, list[str]]]:
    """Return a column's cells with one spelling per value, and the original spellings of each merged value."""
    column = table.single_values(name)
    written = column.entries.tolist()
    cells = merge_spellings(written)

    # Equal numbers, such as 1, 1.0 and 01, all get their shortest spelling.
    same_number = defaultdict(list)
    for cell, value in _numeric_values(table, name, set(cells)).items():
        same_number[value].append(cell)
    shortest: dict[str, str] = {}
    for group in same_number.values():
        shortest |= dict.fromkeys(group, min(group, key=lambda cell: (len(cell), cell)))
    cells = [shortest.get(cell, cell) for cell in cells]

    spellings = defaultdict(set)
    for cell, spelling in zip(cells, written, strict=True):
        spellings[cell].add(spelling)
    merged = {cell: sorted(spellings[cell]) for cell in sorted(spellings, key=fold) if len(spellings[cell]) > 1}
    return Coded(as_cells(cells), column.codes), merged


def _numeric_values(table: FileTable, name: str, cells: set[str]) -> dict[str, Decimal]:
    """Map each numeric cell to its value. Only cells such as `1,000` and `1.000` depend on the decimal mark."""
    candidates: dict[str, dict[str, Decimal]] = defaultdict(dict)
    for cell in sorted(cells):
        for mark in NUMBER_PATTERNS:
            if (value := exact_value(cell, mark)) is not None:
                candidates[cell][mark] = value
    # The decimal marks with which every number in the column parses.
    marks = [mark for mark in NUMBER_PATTERNS if all(mark in by_mark for by_mark in candidates.values())]

    numbers = {}
    ambiguous = []
    for cell, by_mark in candidates.items():
        if len(set(by_mark.values())) == 1:
            numbers[cell] = next(iter(by_mark.values()))
        elif len(marks) == 1:
            numbers[cell] = by_mark[marks[0]]
        elif "." in cell and table.separator != ";":  # Semicolons suggest a locale with decimal commas.
            numbers[cell] = by_mark["."]
        else:
            ambiguous.append(cell)

    # An ambiguous cell can remain a separate category, unless one of its possible values equals another cell's.
    for cell in ambiguous:
        if equal := [other for other, value in numbers.items() if value in candidates[cell].values()]:
            raise InputError(
                f"{name!r} holds {cell!r} and {equal[0]!r} in {table.path.name}. Whether they are equal depends on the "
                "decimal mark, which no other cell determines. Write each value consistently."
            )
    return numbers


def holds_messages(cell: str) -> bool:
    return bool(_MESSAGES.match(cell))


def read_conversations(table: FileTable, name: str) -> list[items.Conversation]:
    conversations = []
    for row, cell in enumerate(table.column(name)):
        messages = _parse_json_list(table, name, row, cell, '[{"role": "user", "content": "Hello"}]')
        messages = [_normalise_keys(message) for message in messages]
        conversations.append(items.validate_conversation(messages, table.where(row)))
    return conversations


def _normalise_keys(message: Any) -> Any:
    """Drop null values, and accept `Role` and `Content` if `role` or `content` is missing. Keep other keys as is."""
    if not isinstance(message, dict):
        return message
    missing = {"role", "content"} - {key for key, value in message.items() if value is not None}
    return {fold(key) if fold(key) in missing else key: value for key, value in message.items() if value is not None}


def read_answers(table: FileTable, names: Sequence[str]) -> list[Any]:
    """Read each row's answers from one column per answer, or from a single column of lists."""
    if len(names) > 1:
        return list(zip(*map(table.column, names), strict=True))
    (name,) = names
    example = '[" John", " Mary"], or name a column for each answer'
    rows = []
    for row, cell in enumerate(table.column(name)):
        answers = _parse_json_list(table, name, row, cell, example)
        sets = [answer if isinstance(answer, list) else [answer] for answer in answers]
        if not all(type(member) in (str, int, float) for members in sets for member in members):
            raise InputError(f"In {table.where(row)}, {name!r} holds {cell!r:.60}. Write each answer as a string.")
        rows.append([list(map(str, members)) for members in sets])
    return rows


def read_spans(table: FileTable, name: str) -> list[Any]:
    """Read a column of spans. Each cell is a substring of the text, or a character range."""
    cells = table.column(name)
    has_ranges = any(map(_RANGE.fullmatch, cells))
    if has_ranges and table.separator and any("\r" in "".join(table.texts(i)) for i in range(len(table.header))):
        raise InputError(
            f"Texts in {table.path.name} have line breaks of two characters, which a span's range may count as one or "
            "as two. Give each span as a substring of its text, or save the table as JSON Lines."
        )
    return [list(map(int, re.findall(r"\d+", cell))) if _RANGE.fullmatch(cell) else cell for cell in cells]


def _parse_json_list(table: FileTable, name: str, row: int, cell: str, example: str) -> list[Any]:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(
            f"In {table.where(row)}, {name!r} is not a JSON list. Write it with double quotation marks, as {example}."
        )
    return value
