"""A file's concept values, labels and groups, in which one value may be spelled in several ways."""

from collections import defaultdict
from decimal import Decimal

from claimcard.core.errors import InputError
from claimcard.data.columns import fold, merge_spellings
from claimcard.data.file_table import FileTable
from claimcard.data.numbers import PATTERNS, exact_value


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
