"""`claimcard pairs`."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from claimcard.cli import options
from claimcard.core.errors import InputError
from claimcard.core.text import printable

ROWS = "From a table"
TEMPLATES = "From templates"
Columns = dict[str, Sequence[Any]]


def pairs(
    data: Annotated[Path | None, Argument(help="A table of inputs. Leave it out to fill templates.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The .jsonl, .csv or .tsv file to write.")] = Path("pairs.jsonl"),
    concept: Annotated[str, Option(metavar="NAME", help="The concept's column, and its slot.")] = "concept",
    input: Annotated[str, Option(metavar="COL", help="Texts, or paths of images.", rich_help_panel=ROWS)] = "text",
    swap: Annotated[
        list[str] | None, Option(metavar="A=B", help="Words to swap. Repeat it.", rich_help_panel=ROWS)
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="COL[=A,B]", help="A column to set to each value. Repeat it.", rich_help_panel=ROWS),
    ] = None,
    along: Annotated[
        list[str] | None,
        Option(metavar="COL=A,B", help="A column that moves with the one --column. Repeat it.", rich_help_panel=ROWS),
    ] = None,
    image: Annotated[
        str | None, Option(metavar="KIND[=X]", help="brightness, cast, blur or mark.", rich_help_panel=ROWS)
    ] = None,
    function: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your own change of one input.", rich_help_panel=ROWS)
    ] = None,
    values: Annotated[str | None, Option(metavar="A,B", help="Names of the two values.", rich_help_panel=ROWS)] = None,
    placebo_swap: Annotated[
        list[str] | None, Option(metavar="A=B", help="As --swap, for placebo twins.", rich_help_panel=ROWS)
    ] = None,
    placebo_image: Annotated[
        str | None, Option(metavar="KIND[=X]", help="As --image, for placebo twins.", rich_help_panel=ROWS)
    ] = None,
    placebo_function: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="As --function, for placebo twins.", rich_help_panel=ROWS)
    ] = None,
    encoding: options.Encoding = "utf-8",
    template: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text with {slots}. Repeat it.", rich_help_panel=TEMPLATES)
    ] = None,
    slot: Annotated[
        list[str] | None, Option(metavar="NAME=A,B", help="A slot's words. Repeat it.", rich_help_panel=TEMPLATES)
    ] = None,
    placebo_slot: Annotated[
        str | None, Option(metavar="NAME", help="The slot that placebo twins change.", rich_help_panel=TEMPLATES)
    ] = None,
    count: Annotated[int, Option(metavar="N", help="The most pairs to make.", rich_help_panel=TEMPLATES)] = 500,
    seed: options.Seed = 0,
) -> None:
    """Make counterfactual pairs: by swapping words or a column, changing images, your own function, or templates."""
    from claimcard.core.files import check_writable
    from claimcard.data.writing import check_table_name, write_table
    from claimcard.gate.arguments import check_function

    check_table_name(out)
    check_writable(out.parent, [out.name])
    for name in filter(None, (function, placebo_function)):
        check_function(name)
    if len({name.strip().lower() for name in (input, concept, "pair", "placebo", "group", "template")}) < 6:
        raise InputError("--input and --concept need names of their own, and not pair, placebo, group or template.")
    change = _change(swap, image, function)
    placebo = _change(placebo_swap, placebo_image, placebo_function)
    if data and data.resolve() == out.resolve():
        raise InputError("--out names the input table, whose untouched rows would be lost. Choose another file.")
    if column or along:
        if not (data and column) or change or placebo or template or slot or values:
            raise InputError("--column goes with a table and --along, and with no other change.")
        _swap_columns(data, encoding, column, along or [], out)
        return
    if template and not (data or change or placebo):
        slots = {name: _list(words) for name, words in map(options.assignment, slot or ())}
        columns, notes = _from_templates(template, slots, input, concept, count, placebo_slot, seed)
    elif data and change and not (template or slot or placebo_slot):
        columns, notes = _from_table(data, encoding, input, concept, change, placebo, _list(values) if values else None)
    else:
        raise InputError(
            "Give a table with one of --swap, --column, --image and --function, or else --template with --slot."
        )
    write_table(out, columns)
    flags = ["--input", input, "--concept", concept, "--pair", "pair"]
    if "placebo" in columns:
        flags += ["--placebo", "placebo"]
    if template and "group" in columns:  # A table's own column of that name may mean anything.
        flags += ["--group", "group"]
    _say_written(out, columns, notes, flags)


def _say_written(out: Path, columns: Columns, notes: list[str], flags: list[str]) -> None:
    lines = [f"Wrote {len(set(columns['pair'])):,} pairs to {out}.", *notes, "Read a few, then audit them:"]
    print(*map(printable, lines), printable(f"  claimcard audit MODEL {shlex.join([str(out), *flags])}"), sep="\n")


def _list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _change(swap: list[str] | None, image: str | None, function: str | None) -> Callable[[Any], Any] | str | None:
    """A function stays a name until the table has been read, since importing its file may take long."""
    from claimcard.data.changes import ImageChange, WordSwap

    if sum(map(bool, (swap, image, function))) > 1:
        raise InputError("Give only one of --swap, --image and --function, and at most one of them for the placebo.")
    if swap:
        return WordSwap(map(options.assignment, swap))
    if not image:
        return function or None
    kind, _, amount = image.partition("=")
    try:
        number = float(amount) if amount else None
    except ValueError as error:
        raise InputError(f"Cannot read the amount in {image!r}. Write a number, as in brightness=0.7.") from error
    return ImageChange(kind.strip().lower(), number)


def _from_table(
    data: Path, encoding: str, input: str, concept: str, change: Any, placebo: Any, values: list[str] | None
) -> tuple[Columns, list[str]]:
    from claimcard.data.cells import input_cells
    from claimcard.data.columns import fold
    from claimcard.data.readers import read_table

    if values is not None and (len(values) != 2 or values[0] == values[1]):
        raise InputError("--values takes two different names: before the change, and after it, as in day,night.")
    table = read_table(data, [input], encoding)
    cells = input_cells(table, [input])

    from claimcard.data.inputs import Inputs
    from claimcard.data.making import pair_up
    from claimcard.models.loading.functions import load_function

    change = load_function(change) if isinstance(change, str) else change
    placebo = load_function(placebo) if isinstance(placebo, str) else placebo
    made = pair_up(Inputs.of(cells), change, placebo, values)
    columns: Columns = {"pair": made.rows, input: made.members, concept: made.values}
    if made.placebo:
        columns["placebo"] = made.placebo
    for index, title in enumerate(table.header):
        if index != table.index(input):
            # The table's own columns come along, and one whose name is taken is renamed.
            while fold(title) in map(fold, columns):
                title = f"original {title.strip()}"
            columns[title.strip()] = [table.rows[row][index] for row in made.rows]
    return columns, [*table.notes, *made.notes]


def _swap_columns(data: Path, encoding: str, swapped: list[str], along: list[str], out: Path) -> None:
    from claimcard.data.column_swap import ColumnSwap
    from claimcard.data.columns import fold
    from claimcard.data.readers import read_table
    from claimcard.data.table_pairs import swap_columns
    from claimcard.data.typed import typed_cell, typed_frame
    from claimcard.data.writing import write_table

    if along and len(swapped) > 1:
        raise InputError("--along cannot tell which --column it moves with. Give one --column, or use ColumnSwap.")
    table = read_table(data, [text.partition("=")[0] for text in (*swapped, *along)], encoding)
    frame, notes = typed_frame(table, [title for title in table.header if title.strip()])
    if "pair" in map(fold, frame.columns):
        raise InputError(f"{data.name} already has a column called pair, which the new file needs. Rename it.")

    def parsed(text: str) -> tuple[str, Any]:
        name, _, values = text.partition("=")
        title = table.header[table.index(name)].strip()
        return title, [typed_cell(frame[title], value) for value in _list(values)] if values else None

    moving: dict[Any, Any] = {title: entries or () for title, entries in map(parsed, along)}
    swaps = [ColumnSwap(*parsed(text), along=moving) for text in swapped]
    made = swap_columns(frame, swaps)
    cells = made.members.astype(object).where(made.members.notna(), "")
    columns: Columns = {"pair": made.rows.tolist()} | {title: cells[title].tolist() for title in cells.columns}
    write_table(out, columns)
    flags = ["--pair", "pair"]
    for swap in swaps:
        flags += ["--concept", str(swap.column)]
    _say_written(out, columns, [*table.notes, *notes, *made.warnings], flags)


def _from_templates(
    templates: list[str],
    slots: dict[str, list[str]],
    input: str,
    concept: str,
    count: int,
    placebo: str | None,
    seed: int,
) -> tuple[Columns, list[str]]:
    import numpy as np

    from claimcard.data.templates import template_pairs

    made = template_pairs(templates, slots, concept, count=count, placebo=placebo, seed=seed)
    rows = np.arange(len(made))
    columns: Columns = {input: made.inputs.take(rows)}
    if made.placebo:
        columns["placebo"] = made.placebo.take(rows)
    for column in filter(None, (made.pair, made.concept, made.group, *made.by)):
        columns[column.name] = column.cells(rows)
    return columns, []
