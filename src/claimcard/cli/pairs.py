"""`claimcard pairs`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from claimcard.cli import options
from claimcard.core.errors import InputError, printable

ROWS = "From a table"
TEMPLATES = "From templates"
JUDGES = "For a language-model judge"


def pairs(
    data: Annotated[Path | None, Argument(help="A table of inputs. Omit it with --template.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The output file: .jsonl, .parquet, .csv or .tsv.")] = Path(
        "pairs.jsonl"
    ),
    concept: Annotated[
        str, Option(metavar="NAME", help="The name of the concept column to write, and of the concept's template slot.")
    ] = "concept",
    input: Annotated[
        str, Option(metavar="COL", help="The column of texts or image paths.", rich_help_panel=ROWS)
    ] = "text",
    swap: Annotated[
        list[str] | None, Option(metavar="A=B", help="Words to swap, such as he=she. Repeatable.", rich_help_panel=ROWS)
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="COL[=A,B]",
            help="A column to set to each of its values, or to those listed. Repeatable.",
            rich_help_panel=ROWS,
        ),
    ] = None,
    along: Annotated[
        list[str] | None,
        Option(
            metavar="COL=A,B",
            help="A column that changes together with a single --column. Repeatable.",
            rich_help_panel=ROWS,
        ),
    ] = None,
    image: Annotated[
        str | None,
        Option(
            metavar="KIND[=X]",
            help="An image edit, with an optional amount: brightness, cast, blur or mark.",
            rich_help_panel=ROWS,
        ),
    ] = None,
    function: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="A function that changes one input.", rich_help_panel=ROWS)
    ] = None,
    values: Annotated[
        str | None, Option(metavar="A,B", help="Names for the two concept values.", rich_help_panel=ROWS)
    ] = None,
    placebo_swap: Annotated[
        list[str] | None, Option(metavar="A=B", help="Like --swap, but makes the placebos.", rich_help_panel=ROWS)
    ] = None,
    placebo_image: Annotated[
        str | None, Option(metavar="KIND[=X]", help="Like --image, but makes the placebos.", rich_help_panel=ROWS)
    ] = None,
    placebo_function: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Like --function, but makes the placebos.", rich_help_panel=ROWS),
    ] = None,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    template: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A text with {slots} to fill. Repeatable.", rich_help_panel=TEMPLATES),
    ] = None,
    slot: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="The words that fill a slot. Repeatable.", rich_help_panel=TEMPLATES),
    ] = None,
    placebo_slot: Annotated[
        str | None, Option(metavar="NAME", help="The slot that the placebos change.", rich_help_panel=TEMPLATES)
    ] = None,
    count: Annotated[int, Option(metavar="N", help="The maximum number of pairs.", rich_help_panel=TEMPLATES)] = 500,
    judge_bias: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Write a judge's prompts that differ in a response's order, length or author. --input names the "
            "questions, --values the authors, and --template a prompt with {question}, {first} and {second}.",
            rich_help_panel=JUDGES,
        ),
    ] = None,
    response: Annotated[
        list[str] | None, Option(metavar="COL", help="A column of responses. Give two.", rich_help_panel=JUDGES)
    ] = None,
    answer: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="The judge's reply for the first response, then the second, then any other. Default: A and B.",
            rich_help_panel=JUDGES,
        ),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Make counterfactual pairs. They come from word or column swaps, image edits, your own function, or templates."""
    from claimcard.core.output_folder import check_output_file, output_file
    from claimcard.data.column_types import parse_column_types
    from claimcard.data.file_roles import FileRoles
    from claimcard.data.pairs.table import from_column, from_column_swaps, from_judge_prompts, from_templates
    from claimcard.data.writers import check_table_name, write_into
    from claimcard.workflows.gate.jobs import check_function

    check_table_name(out)
    for name in filter(None, (function, placebo_function)):
        check_function(name)
    if len({name.strip().lower() for name in (input, concept, "pair", "placebo", "group", "template")}) < 6:
        raise InputError("--input and --concept need different names, other than pair, placebo, group or template.")
    change = _parse_change(swap, image, function)
    placebo = _parse_change(placebo_swap, placebo_image, placebo_function)
    if data and data.resolve() == out.resolve():
        raise InputError("--out names the input table, whose unchanged rows would be lost. Choose another file.")
    inputs = [Path(name.rpartition(":")[0]) for name in (function, placebo_function) if name] + ([data] if data else [])
    check_output_file(out, inputs)
    types = parse_column_types(column_type or ())
    flags = ["--input", input, "--concept", concept, "--pair", "pair"]
    if judge_bias or response or answer:
        has_others = swap or image or column or along or placebo or slot or placebo_slot or len(template or ()) > 1
        if not (data and judge_bias and response) or has_others or (function and judge_bias.lower() != "length"):
            raise InputError(
                "--judge-bias needs a table and two --response columns. It may take one --template, --answer, "
                "--values for the authors, and --function to pad a response."
            )
        settings = {"template": template and template[0], "answers": answer, "pad": _load_change(function)}
        settings |= {"authors": values and _split_commas(values), "responses": response, "question": input}
        file = FileRoles(data, [input, *response], encoding, types)
        table, flags = from_judge_prompts(file, judge_bias.strip().lower(), settings, seed)
    elif column or along:
        if not (data and column) or change or placebo or template or slot or values:
            raise InputError("--column needs a table, and can be combined only with --along. --along needs --column.")
        file = FileRoles(data, [text.partition("=")[0] for text in (*column, *(along or ()))], encoding, types)
        table, titles = from_column_swaps(file, column, along or [])
        flags = ["--pair", "pair", *(part for title in titles for part in ("--concept", title))]
    elif template and not (data or change or placebo):
        slots = {name: _split_commas(words) for name, words in map(options.parse_assignment, slot or ())}
        table = from_templates(template, slots, input, concept, count, placebo_slot, seed)
    elif data and change and not (template or slot or placebo_slot):
        names = _split_commas(values) if values else None
        if names is not None and (len(names) != 2 or names[0] == names[1]):
            raise InputError("--values takes two different names: before the change, and after it, as in day,night.")
        file = FileRoles(data, [input], encoding, types)
        items = file.inputs([input]).items
        table = from_column(file, input, items, concept, _load_change(change), _load_change(placebo), names)
    else:
        raise InputError(
            "Give a table with one of --swap, --column, --image and --function, or else --template with --slot."
        )
    files = table.files(out.name)
    with output_file(out, inputs) as staged:
        write_into(staged.parent, files)

    if placebo or placebo_slot:
        flags += ["--placebo", "placebo"]
    if template and not judge_bias and "group" in table.table.names:  # A table's own "group" may mean anything.
        flags += ["--group", "group"]
    lines = [f"Wrote {table.pairs:,} pairs to {out}.", *table.notes, "Read a few, then audit them:"]
    print(*map(printable, lines), printable(f"  claimcard audit MODEL {shlex.join([str(out), *flags])}"), sep="\n")


def _split_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _parse_change(swap: list[str] | None, image: str | None, function: str | None) -> Callable[[Any], Any] | str | None:
    """Parse a change. A function is returned by name, because its import may be slow and waits for the table."""
    from claimcard.data.pairs.changes import ImageChange, WordSwap

    if sum(map(bool, (swap, image, function))) > 1:
        raise InputError("Give only one of --swap, --image and --function, and at most one of them for the placebo.")
    if swap:
        return WordSwap(map(options.parse_assignment, swap))
    if not image:
        return function or None
    kind, _, amount = image.partition("=")
    try:
        number = float(amount) if amount else None
    except ValueError as error:
        raise InputError(f"Cannot read the amount in {image!r}. Write a number, as in brightness=0.7.") from error
    return ImageChange(kind.strip().lower(), number)


def _load_change(change: Any) -> Any:
    if not isinstance(change, str):
        return change
    from claimcard.core.user_code import load_function

    return load_function(change)
