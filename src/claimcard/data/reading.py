"""The columns of a file of examples, read and checked without torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from claimcard.data.categories import read_categories
from claimcard.data.cells import input_cells, is_one_numeric_column
from claimcard.data.columns import fold
from claimcard.data.numbers import read_numbers
from claimcard.data.readers import folders, is_image_folder, read_table
from claimcard.data.table import Table


@dataclass(frozen=True)
class FileColumns:
    """What `Examples` is made from.

    Attributes:
        arguments: Those of `Examples`.
        number_table: If the input is one column of numbers, a table of that column, and then of any placebo.
    """

    arguments: dict[str, Any]
    input_names: list[str]
    notes: list[str]
    merged: dict[str, dict[str, list[str]]]
    number_table: Table | None


def read_columns(
    path: Path,
    *,
    input: Sequence[str],
    concept: str,
    label: str | None,
    pair: str | None,
    group: str | None,
    placebo: str | None,
    by: Sequence[str],
    numeric: bool,
    encoding: str,
) -> FileColumns:
    """`Examples.from_file` documents the arguments."""
    title = concept.strip()
    if fold(concept) not in folders.COLUMNS and is_image_folder(path, input):
        concept = "folder"
    wanted = [name for name in (*input, concept, label, pair, group, placebo, *by) if name is not None]
    table = read_table(path, wanted, encoding)
    merged = {}

    def categories(name: str) -> list[str]:
        cells, spellings = read_categories(table, name)
        if spellings:
            merged[name] = spellings
        return cells

    def ids(name: str | None) -> list[str] | None:
        return None if name is None else [cell.strip() for cell in table.column(name)]

    arguments = {
        "inputs": input_cells(table, input),
        "concept": read_numbers(table, [concept])[:, 0] if numeric else categories(concept),
        "label": None if label is None else categories(label),
        "pair": ids(pair),
        "group": ids(group),
        "placebo": None if placebo is None else input_cells(table, [placebo]),
        "by": {name: categories(name) for name in by},
        "numeric": numeric,
        "name": title,
    }
    number_table = None
    if is_one_numeric_column(table, input):
        number_table = table.only([*input] if placebo is None else [*input, placebo])
    return FileColumns(arguments, list(input), table.notes, merged, number_table)
