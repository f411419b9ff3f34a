"""Numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError
from claimcard.data.columns import NARROW, fold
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
