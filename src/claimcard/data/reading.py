"""The columns of a file of examples, read and checked without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from claimcard.core.errors import InputError
from claimcard.data.categories import read_categories
from claimcard.data.cells import input_cells, is_a_table, is_one_numeric_column
from claimcard.data.columns import fold
from claimcard.data.frames import JOINER, USUAL_INPUTS, combined
from claimcard.data.nested import read_answers, read_spans
from claimcard.data.numbers import read_numbers
from claimcard.data.readers import folders, has_returns_in_cells, is_image_folder, read_table
from claimcard.data.table import Table
from claimcard.data.tabular import Source
from claimcard.data.typed import is_all_numbers, typed_frame


@dataclass(frozen=True)
class FileColumns:
    """What `Examples` is made from.

    Attributes:
        arguments: Those of `Examples`.
        number_table: If the input is one column of numbers, a table of that column, and then of any placebo.
        source: If the inputs are several columns, the table that a model may take its own from.
    """

    arguments: dict[str, Any]
    input_names: list[str]
    notes: list[str]
    merged: dict[str, dict[str, list[str]]]
    number_table: Table | None
    source: Source | None
    concept_columns: list[str]


def read_columns(
    path: Path,
    *,
    input: Sequence[str],
    concept: str | Sequence[str],
    label: str | None,
    pair: str | None,
    group: str | None,
    placebo: str | None,
    by: Sequence[str],
    numeric: bool,
    encoding: str,
    answers: Sequence[str],
    spans: Mapping[str, str],
) -> FileColumns:
    """`Examples.from_file` documents the arguments."""
    concepts = [concept] if isinstance(concept, str) else list(concept)
    title = JOINER.join(name.strip() for name in concepts)
    if len(concepts) > 1 and numeric:
        raise InputError("A numeric concept is one column. Name one, or leave out numeric (--numeric).")
    if fold(concepts[0]) not in folders.COLUMNS and is_image_folder(path, input):
        concepts[0] = "folder"
    marked = [*answers, *spans.values()]
    wanted = [name for name in (*input, *concepts, label, pair, group, placebo, *by, *marked) if name is not None]
    table = read_table(path, wanted, encoding, lists=marked)
    withheld = [name for name in (label, pair, group, placebo, *marked) if name is not None]
    inputs = read_inputs(table, input, [*concepts, *by], withheld)
    merged = {}

    def categories(name: str) -> list[str]:
        cells, spellings = read_categories(table, name)
        if spellings:
            merged[name] = spellings
        return cells

    def ids(name: str | None) -> list[str] | None:
        return None if name is None else [cell.strip() for cell in table.column(name)]

    if numeric:
        values: Any = read_numbers(table, concepts)[:, 0]
    else:
        values = combined([categories(name) for name in concepts])
    pieces = {name: read_spans(table, column) for name, column in spans.items()}
    has_ranges = any(isinstance(piece, list) for column in pieces.values() for piece in column)
    if has_ranges and table.separator and has_returns_in_cells(table.path):
        raise InputError(
            f"Texts in {table.path.name} have line breaks of two characters, which a span's range may count as one or "
            "as two. Give each span as a piece of its text, or save the table as JSON Lines."
        )
    arguments = {
        "inputs": inputs.cells,
        "concept": values,
        "label": None if label is None else categories(label),
        "pair": ids(pair),
        "group": ids(group),
        "placebo": None if placebo is None else input_cells(table, [placebo]),
        "by": {name: categories(name) for name in by},
        "numeric": numeric,
        "name": title,
        "answers": read_answers(table, answers) if answers else None,
        "spans": pieces or None,
    }
    number_table = None
    if is_one_numeric_column(table, inputs.names):
        number_table = table.only([*inputs.names] if placebo is None else [*inputs.names, placebo])
    notes = [*table.notes, *inputs.notes]
    return FileColumns(arguments, inputs.names, notes, merged, number_table, inputs.source, _titles(table, concepts))


class FileInputs(NamedTuple):
    """A file's inputs: texts, images, numbers or a `DataFrame`."""

    cells: Any
    names: list[str]
    source: Source | None
    notes: list[str]


def read_inputs(
    table: Table, named: Sequence[str], optional: Sequence[str] = (), withheld: Sequence[str] = ()
) -> FileInputs:
    """The named columns. By default `text` and `image`, or else all that are neither `optional` nor `withheld`."""
    optional = _titles(table, optional)
    withheld = _titles(table, withheld)
    offered = [title.strip() for title in table.header if title.strip() and title.strip() not in withheld]
    free = [title for title in offered if title not in optional]
    usual = [title for title in free if fold(title) in USUAL_INPUTS]
    names = list(named) or usual or free
    if not names:
        raise InputError(f"Every column of {table.path.name} has a role. Name the inputs, with --input COL.")
    if named or usual:
        offered = names
        optional = []
        if not is_a_table(table, names):
            return FileInputs(input_cells(table, names), names, None, [])

    frame, notes = typed_frame(table, offered)
    cells = frame[_titles(table, names)]
    if is_all_numbers(table, names):
        cells = cells.to_numpy(dtype=float)
    return FileInputs(cells, names, Source.of(frame, optional, withheld), notes)


def _titles(table: Table, names: Sequence[str]) -> list[str]:
    """As the file spells them."""
    return list(dict.fromkeys(table.header[table.index(name)].strip() for name in names))
