"""Numbers as people write them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from functools import cache

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError
from claimcard.data.columns import NARROW
from claimcard.data.table import Table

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


def is_number(cell: str) -> bool:
    return any(not math.isnan(_value(cell, mark)) for mark in PATTERNS)


def read_numbers(table: Table, names: Sequence[str]) -> Floats:
    """`[rows, columns]`. The columns share one decimal mark, which any cell that reads only one way settles."""
    cells = np.array([table.column(name) for name in names], dtype=object).T
    value = np.vectorize(cache(_value), otypes=[float])  # Most cells of a table repeat.
    point, comma = (value(cells, mark) for mark in PATTERNS)

    def first(where: np.ndarray) -> str:
        row, column = np.argwhere(where)[0]
        return f"{names[column]!r} is {cells[row, column]!r} in {table.places[row]} of {table.path.name}"

    no_point, no_comma = np.isnan(point), np.isnan(comma)
    if (no_point & no_comma).any():
        raise InputError(f"{first(no_point & no_comma)}. Write a plain number, with no unit. Give categories numbers.")
    if no_point.any() and no_comma.any():
        raise InputError(f"{first(no_comma)}, and {first(no_point)}. Use a decimal point or a decimal comma, not both.")
    if no_point.any() or no_comma.any():
        return comma if no_point.any() else point
    # Only programs that write a decimal comma put points between thousands, and they separate cells with semicolons.
    doubtful = (point != comma) & ((abs(point) > abs(comma)) | (table.separator == ";"))
    if doubtful.any():
        raise InputError(
            f"{first(doubtful)}, which could have decimals or thousands, and no other cell tells which. "
            "Save the numbers without a thousands separator, or with another number of decimals."
        )
    return point
