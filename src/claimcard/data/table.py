"""Named columns of text, whatever kind of file they came from."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from claimcard.core.errors import InputError, listing, suggestion
from claimcard.data.columns import fold
from claimcard.data.limits import check_rows

HEADER_WITHIN = 50


class Several(str):
    """A cell that holds a list or an object, written as JSON."""


@dataclass(frozen=True)
class Table:
    """A header, and rows of text with the place that each came from, such as `line 12`.

    Attributes:
        separator: That of a delimited file.
    """

    path: Path
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    separator: str | None = None

    def index(self, name: str) -> int:
        """Where a column is, matched without regard to case or surrounding spaces."""
        found = [index for index, title in enumerate(self.header) if fold(title) == fold(name)]
        if not found:
            titles = [title.strip() for title in self.header if title.strip()]
            raise InputError(f"{self.path.name} has no column {name!r}. {suggestion(name, titles)}")
        if len(found) > 1:
            raise InputError(
                f"{self.path.name} has {len(found)} columns called {name!r} in some letter case: "
                f"{listing(self.header[index] for index in found)}. Rename all but one."
            )
        return found[0]

    def column(self, name: str) -> list[str]:
        """A column's cells, none of which may be empty."""
        index = self.index(name)
        empty = [place for place, row in zip(self.places, self.rows, strict=True) if not row[index].strip()]
        if empty:
            others = f" (and in {len(empty) - 1} more rows)" if len(empty) > 1 else ""
            raise InputError(
                f"The column {name!r} is empty in {empty[0]} of {self.path.name}{others}. "
                "Fill it in, or remove the example."
            )
        return [row[index] for row in self.rows]

    def only(self, names: Sequence[str]) -> "Table":
        """The same rows, with these columns alone."""
        columns = [self.column(name) for name in names]
        return replace(self, header=list(names), rows=list(map(list, zip(*columns, strict=True))))


def columns_named(cells: Iterable[str], wanted: Sequence[str]) -> int:
    """How many of the wanted columns a row names. The header is the first row that names the most."""
    return len(set(map(fold, wanted)) & set(map(fold, cells)))


def under_header(
    path: Path,
    wanted: Sequence[str],
    header: tuple[int, list[str]],
    body: Iterable[tuple[int, list[str]]],
    separator: str | None = None,
) -> Table:
    """A table from the numbered lines of a delimited file, or the numbered rows of a sheet."""
    header_number, titles = header
    while titles and not titles[-1].strip():  # Spreadsheets export empty columns at the right.
        titles = titles[:-1]
    table = Table(path, titles, separator=separator)
    if titles:
        for name in wanted:
            table.index(name)  # A missing column is refused before the body is read.

    unit = "line" if separator else "row"
    width = len(titles)
    folded_titles = list(map(fold, titles))
    empty_rows = 0
    for number, cells in body:
        if _is_blank(cells):
            empty_rows += 1
            continue
        if separator and not _is_blank(cells[width:]):
            raise InputError(
                f"Line {number} of {path.name} has {len(cells)} cells, and the header has {width}. "
                f"Put quotation marks around any text that holds {separator!r}."
            )
        # Files that were joined end to end have a header each.
        if len(cells) >= width and all(map(operator.eq, map(fold, cells), folded_titles)):
            raise InputError(f"{unit.capitalize()} {number} of {path.name} repeats the header. Remove that {unit}.")
        padded = cells + [""] * width
        table.rows.append(padded[:width])
        table.places.append(f"{unit} {number}")
        check_rows(len(table.rows), path.name)

    if header_number > 1:
        table.notes.append(f"Skipped {header_number - 1} {unit}(s) above the header.")
    if empty_rows:
        table.notes.append(f"Skipped {empty_rows} empty row(s).")
    return table


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def cell_text(cell: object) -> str:
    """A typed cell as a CSV file would hold it."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None or cell != cell else str(cell)
