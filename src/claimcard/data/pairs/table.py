"""The table that `claimcard pairs` writes. A source file's other columns come along exactly as they were stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claimcard.core.errors import InputError, listing
from claimcard.data.column_types import MISSING, WHOLE, TypedColumns, typed_cell
from claimcard.data.columns import fold
from claimcard.data.file_roles import FileRoles, OriginalValues
from claimcard.data.pairs.column_swap import ColumnSwap, swap_columns
from claimcard.data.pairs.make import pair_up
from claimcard.data.pairs.templates import template_pairs
from claimcard.data.rows import Rows
from claimcard.data.tables import Cells, Frame, as_cells
from claimcard.data.writers import table_files


@dataclass(frozen=True)
class PairsTable:
    """Every member of every pair.

    Attributes:
        typed: The source's columns whose types it stated.
        stored: The cells of its other columns, as text. No model is at hand to settle their types.
        ambiguous: Those of the latter that have two likely readings.
        original: After a column swap, the value that each pair's row had.
    """

    frame: Frame
    notes: list[str]
    typed: Sequence[Any] = ()
    stored: Mapping[Any, Cells] = field(default_factory=dict)
    ambiguous: Sequence[Any] = ()
    original: OriginalValues | None = None

    def files(self, name: str) -> dict[str, bytes]:
        files = self._table_files(name)
        return files | (self.original.file(name, files[name]) if self.original else {})

    def _table_files(self, name: str) -> dict[str, bytes]:
        if name.lower().endswith(".parquet"):
            if self.ambiguous:
                raise InputError(
                    f"Parquet needs a type for {listing(self.ambiguous)}, which the source leaves open. Name it, as in "
                    f"--column-type {self.ambiguous[0].strip()}=text or =number, or write a .jsonl file."
                )
            # Whole numbers beside a gap stay whole, so that they can still be read as the texts that they were.
            floats = [title for title in self.stored if self.frame[title].dtype.kind == "f"]
            whole = [title for title in floats if all(_is_whole_or_missing(cell) for cell in set(self.stored[title]))]
            return table_files(name, self.frame.astype(dict.fromkeys(whole, "Int64")), untyped=list(self.stored))
        frame = self.frame.copy()
        for title, cells in self.stored.items():
            frame[title] = cells
        if not self.typed:  # With every cell a text, a JSON file leaves the types open.
            frame = frame.astype({title: str for title, dtype in frame.dtypes.items() if dtype.kind in "iu"})
        return table_files(name, frame, self.typed, list(self.stored))


def _is_whole_or_missing(cell: str) -> bool:
    return bool(WHOLE.fullmatch(cell.strip())) or cell.strip() in MISSING


def _members(whole: TypedColumns, frame: Frame) -> Frame:
    """Row numbers that pandas made up are no index to keep."""
    import pandas as pd

    index = whole.table.native.index
    is_made_up = index.name is None and index.equals(pd.RangeIndex(len(index)))
    return frame.reset_index(drop=True) if is_made_up else frame.copy()


def _ambiguous(whole: TypedColumns, names: Any) -> list[Any]:
    return [name for name, column in whole.stored.items() if name in names and column.is_ambiguous]


def from_a_column(
    file: FileRoles, input: str, items: Any, concept: str, change: Any, placebo: Any, values: list[str] | None
) -> PairsTable:
    """Pairs that differ in the column `input`, whose texts or images are `items`."""

    made = pair_up(Rows.of(items), change, placebo, values)
    columns = {"pair": made.rows, input: _texts_or_images(made.members), concept: made.values}
    if made.placebo:
        columns["placebo"] = _texts_or_images(made.placebo)

    # The table's own columns come along, and one whose name is taken is renamed.
    whole = file.whole()
    others = whole.table.without([file.names[file.file.position(input)]]).take(np.array(made.rows))
    titles = {}
    for name in others.names:
        titles[name] = name
        while fold(titles[name]) in map(fold, columns):
            titles[name] = f"original {titles[name].strip()}"
    frame = _members(whole, others.native).rename(columns=titles)
    for position, (title, cells) in enumerate(columns.items()):
        frame.insert(position, title, cells)
    typed = [title for name, title in titles.items() if name not in whole.stored]
    stored = {titles[name]: column.take(made.rows) for name, column in whole.stored.items() if name in titles}
    return PairsTable(frame, [*file.file.notes, *made.notes], typed, stored, _ambiguous(whole, titles))


def _texts_or_images(members: Rows) -> Cells:
    if members.kind not in ("text", "image"):
        raise InputError(f"A table holds texts and images, and the change made a {members.kind}. Return one of those.")
    return as_cells(members.items)


def from_column_swaps(file: FileRoles, swapped: list[str], along: list[str]) -> tuple[PairsTable, list[str]]:
    """The pairs, and the titles of the swapped columns. Each column is given as `COL` or as `COL=A,B`."""
    if along and len(swapped) > 1:
        raise InputError("--along cannot tell which --column it moves with. Give one --column, or use ColumnSwap.")
    if "pair" in map(fold, file.names):
        raise InputError(f"{file.file.path.name} has a column called pair, which the new file needs. Rename it.")
    whole = file.whole()
    notes = list(file.file.notes)

    def name_in(text: str) -> str:
        return file.names[file.file.position(text.partition("=")[0])]

    # NA may be one of the model's categories. It is written as stored, so the audit can still read it as missing.
    table = whole.table
    for name in map(name_in, (*swapped, *along)):
        if name in whole.stored and whole.stored[name].readings[0] == "text-with-na":
            table = table.with_values(name, as_cells(whole.stored[name].read("text").tolist()))
            notes.append(
                f"In {name.strip()!r}, cells such as NA count as values. If they mark missing "
                f"ones, add --column-type {name.strip()}=text-with-na."
            )

    def parsed(text: str) -> tuple[str, Any]:
        name, values = name_in(text), text.partition("=")[2]
        if name in whole.problems:
            raise whole.problems[name]
        column = table.series(name)
        texts = [part.strip() for part in values.split(",")] if values else []
        if not values and column.dtype.kind == "O":
            # An audit reads the spellings of one word as one value, so the commonest stands for them.
            texts = sorted({fold(str(cell)) for cell in column.dropna().unique()} - {""})
            texts = texts if len(texts) < column.nunique() else []
        return name, [typed_cell(column, each) for each in texts] or None

    moving: dict[Any, Any] = {name: entries or () for name, entries in map(parsed, along)}
    swaps = [ColumnSwap(*parsed(text), along=moving) for text in swapped]
    made = swap_columns(table, swaps)

    frame = _members(whole, made.members.native)
    stored = {name: column.take(made.rows) for name, column in whole.stored.items()}
    for name in stored.keys() & {*moving, *(swap.column for swap in swaps)}:
        stored[name] = whole.stored[name].spelled(made.members.cells(name), stored[name])
    typed = [name for name in frame.columns if name not in stored]
    frame.insert(0, "pair", made.rows)
    titles = [str(swap.column).strip() for swap in swaps]
    notes += made.warnings
    original = OriginalValues(titles, made.original_values)
    return PairsTable(frame, notes, typed, stored, _ambiguous(whole, stored), original), titles


def from_templates(
    templates: list[str],
    slots: dict[str, list[str]],
    input: str,
    concept: str,
    count: int,
    placebo: str | None,
    seed: int,
) -> PairsTable:
    made = template_pairs(templates, slots, concept, count=count, placebo=placebo, seed=seed)

    import pandas as pd

    rows = made.inputs.rows
    columns = {input: made.inputs.batch(rows)}
    if made.placebo:
        columns["placebo"] = made.placebo.batch(rows)
    for column in filter(None, (made.pair, made.concept, made.group, *made.by)):
        columns[column.name] = column.cells(rows)
    return PairsTable(pd.DataFrame(columns), [])
