"""Build the table that `claimcard pairs` writes. The source file's other columns are copied exactly as stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, listing
from claimcard.data.coded import Cells, Coded, as_cells
from claimcard.data.column_types import INTEGER_PATTERN, MISSING, StoredColumn, TypedColumns, parse_typed_value
from claimcard.data.columns import fold
from claimcard.data.file_roles import FileRoles
from claimcard.data.original_values import SwappedColumns
from claimcard.data.pairs.column_swap import ColumnSwap, swap_columns
from claimcard.data.pairs.judging import judge_pairs
from claimcard.data.pairs.make import build_pairs
from claimcard.data.pairs.templates import template_pairs
from claimcard.data.rows import Rows
from claimcard.data.tables import PandasTable, Table, is_default_index
from claimcard.data.writers import table_files, to_parquet


@dataclass(frozen=True)
class PairsTable:
    """A table with one row for each member of each pair.

    Attributes:
        typed: The source columns that had stored types.
        stored: The text cells of the untyped source columns. No model is available to determine their types.
        sources: The untyped source columns, by their names in the source.
        original: After a column swap, the original value of each pair's source row.
    """

    table: PandasTable
    notes: list[str]
    typed: Sequence[Any] = ()
    stored: Mapping[Any, Coded] = field(default_factory=dict)
    sources: Mapping[Any, StoredColumn] = field(default_factory=dict)
    original: SwappedColumns | None = None

    @property
    def pairs(self) -> int:
        return int(self.table.series("pair").nunique())

    def files(self, name: str) -> dict[str, bytes]:
        files = self._table_files(name)
        return files | (self.original.file(name, files[name]) if self.original else {})

    def _table_files(self, name: str) -> dict[str, bytes]:
        if name.lower().endswith(".parquet"):
            if ambiguous := [title for title, column in self.sources.items() if column.is_ambiguous]:
                raise InputError(
                    f"Parquet needs a type for {listing(ambiguous)}, which the source does not specify. Set it, "
                    f"as in --column-type {ambiguous[0].strip()}=text or =number, or write a .jsonl file."
                )
            # Keep integer columns with missing values as integers, so that their original text can be recovered.
            table = self.table
            for title, cells in self.stored.items():
                column = table.column(position := table.position(title))
                if column.dtype.kind == "f" and cells.where(_is_integer_or_missing).all():
                    table = table.with_array(position, column.astype("Int64"))
            if self.original:  # A column swap has no images, and may be too large to load.
                return {name: to_parquet(table, list(self.stored))}
            return table_files(name, table.native, untyped=list(self.stored))
        check_rows(len(self.table), f"{name} (a .parquet file can hold more)")
        frame = self.table.native.copy(deep=False)
        for title, cells in self.stored.items():
            frame[title] = cells.entries[cells.codes]
        if not self.typed:  # A JSON file in which every cell is a string is read as untyped.
            frame = frame.astype({title: str for title, dtype in frame.dtypes.items() if dtype.kind in "iu"})
        return table_files(name, frame, self.typed, list(self.stored))


def _is_integer_or_missing(cell: str) -> bool:
    return bool(INTEGER_PATTERN.fullmatch(cell.strip())) or cell.strip() in MISSING


def _with_source_index(source: TypedColumns, members: Table) -> PandasTable:
    """Return the members, renumbered if the source only had pandas' default index."""
    assert isinstance(members, PandasTable)
    return members.renumbered() if is_default_index(source.table.labels) else members


def from_column(
    file: FileRoles, input: str, items: Any, concept: str, change: Any, placebo: Any, values: list[str] | None
) -> PairsTable:
    """Build pairs that differ in the column `input`, whose texts or images are `items`."""
    made = build_pairs(Rows.of(items), change, placebo, values)
    columns = {"pair": made.rows, input: _texts_or_images(made.members), concept: made.values}
    if made.placebo:
        columns["placebo"] = _texts_or_images(made.placebo)

    # Copy the source's other columns, renaming any whose name clashes with a new column.
    source = file.whole()
    others = source.table.without([file.names[file.file.position(input)]]).take(made.rows)
    titles = {}
    for name in others.names:
        titles[name] = name
        while fold(titles[name]) in map(fold, columns):
            titles[name] = f"original {titles[name].strip()}"
    frame = _with_source_index(source, others).native.rename(columns=titles)
    for position, (title, cells) in enumerate(columns.items()):
        frame.insert(position, title, cells)
    typed = [title for name, title in titles.items() if name not in source.stored]
    stored = {titles[name]: column.take(made.rows) for name, column in source.stored.items() if name in titles}
    sources = {name: column for name, column in source.stored.items() if name in titles}
    return PairsTable(PandasTable(frame), [*file.file.notes, *made.notes], typed, stored, sources)


def _texts_or_images(members: Rows) -> Cells:
    if members.kind not in ("text", "image"):
        raise InputError(
            f"The change returned a {members.kind}, but a table can hold only texts and images. Return a text or an "
            "image."
        )
    return as_cells(members.items)


def from_column_swaps(file: FileRoles, swapped: list[str], along: list[str]) -> tuple[PairsTable, list[str]]:
    """Return column-swap pairs and the swapped columns' names. Each column is specified as `COL` or `COL=A,B`."""
    if along and len(swapped) > 1:
        raise InputError("--along is ambiguous with more than one --column. Give one --column, or use ColumnSwap.")
    if "pair" in map(fold, file.names):
        raise InputError(f"{file.file.path.name} has a column called pair, which the new file needs. Rename it.")
    source = file.whole()
    notes = list(file.file.notes)

    def name_in(text: str) -> str:
        return file.names[file.file.position(text.partition("=")[0])]

    # NA may be one of the model's categories. It is written as stored, so the audit can still parse it as missing.
    table = source.table
    for name in map(name_in, (*swapped, *along)):
        if name in source.stored and source.stored[name].readings[0] == "text-with-na":
            table = table.with_values(name, Coded.of(source.stored[name].read("text")))
            notes.append(
                f"In {name.strip()!r}, cells such as NA count as values. If they mark missing values, add "
                f"--column-type {name.strip()}=text-with-na."
            )

    def parsed(text: str) -> tuple[str, Any]:
        name, values = name_in(text), text.partition("=")[2]
        if name in source.problems:
            raise source.problems[name]
        column = table.series(name)
        texts = [part.strip() for part in values.split(",")] if values else []
        if not values and column.dtype.kind == "O":
            # An audit merges the spellings of a value, so use only the most common spelling.
            texts = sorted({fold(str(cell)) for cell in column.dropna().unique()} - {""})
            texts = texts if len(texts) < column.nunique() else []
        return name, [parse_typed_value(column, entry) for entry in texts] or None

    dependent: dict[Any, Any] = {name: entries or () for name, entries in map(parsed, along)}
    swaps = [ColumnSwap(*parsed(text), along=dependent) for text in swapped]
    made = swap_columns(table, swaps)

    members = _with_source_index(source, made.members)
    stored = {name: column.take(made.rows) for name, column in source.stored.items()}
    for name in stored.keys() & {*dependent, *(swap.column for swap in swaps)}:
        stored[name] = source.stored[name].spelled(made.members.coded(name), stored[name])
    typed = [name for name in members.names if name not in stored]
    members = members.with_first_column("pair", made.rows)
    titles = [str(swap.column).strip() for swap in swaps]
    notes += made.warnings
    original = SwappedColumns(titles, made.original_values)
    return PairsTable(members, notes, typed, stored, source.stored, original), titles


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
    return PairsTable(PandasTable(pd.DataFrame(columns)), [])


def from_judge_prompts(
    file: FileRoles, bias: str, settings: Mapping[str, Any], seed: int
) -> tuple[PairsTable, list[str]]:
    """Return a judge's pairs, and the flags that audit them. `settings` are arguments of `judge_pairs`, or None."""
    import pandas as pd

    made = judge_pairs(file, bias, seed=seed, **{name: value for name, value in settings.items() if value})
    rows = made.inputs.rows
    columns = {column.name: column.cells(rows) for column in filter(None, (made.pair, made.concept, made.group))}
    answers = zip(*(marks.answers for marks in made.inputs.marks or ()), strict=True)
    by_title = {f"answer_{number}": list(cells) for number, cells in enumerate(answers, start=1)}
    flags = ["--input", "text", "--concept", bias, "--pair", "pair", "--group", "group", "--keep-answer-order"]
    flags += [part for title in by_title for part in ("--answer-column", title)]
    note = (
        "In the audit, 'answer 2' means that the judge prefers the tested response. Add --chat for a local chat model."
    )
    frame = pd.DataFrame({"text": made.inputs.batch(rows)} | columns | by_title)
    return PairsTable(PandasTable(frame), [*file.file.notes, note]), flags
