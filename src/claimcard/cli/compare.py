"""`claimcard compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.running import check_source, finish, open_out, source_of
from claimcard.core.choices import MEASURES
from claimcard.core.errors import InputError, at_least


def compare(
    context: Context,
    model_a: options.Source,
    model_b: options.Source,
    data: Annotated[
        Path | None, Argument(help="A table of inputs. Saved states need none.", show_default=False)
    ] = None,
    input: options.Inputs = None,
    measure: Annotated[
        str, Option(metavar="NAME", help="cka, rbf_cka, svcca, pwcca, procrustes, rsa or overlap.")
    ] = "cka",
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer of the first. Repeat it. Default: every block.")
    ] = None,
    second_site: Annotated[list[str] | None, Option(metavar="NAME", help="The same for the second.")] = None,
    rows: Annotated[int, Option(metavar="N", help="With more examples than this, a random sample is used.")] = 2000,
    encoding: options.Encoding = "utf-8",
    chat: options.Chat = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-comparison"),
) -> None:
    """Draw how alike each layer of one model is to each layer of another."""
    import claimcard as cc
    from claimcard.core.choices import check_name
    from claimcard.data.activations import names_activations
    from claimcard.data.cells import input_cells, is_one_numeric_column
    from claimcard.data.numbers import read_numbers
    from claimcard.data.readers import is_image_folder, read_table
    from claimcard.gate.arguments import check_dtype

    measure = measure.lower().replace("-", "_")
    folder = open_out(context, out, "comparison")
    check_source(model_a, site)
    check_source(model_b, second_site)
    check_dtype(dtype)
    check_name("measure", measure, MEASURES)
    at_least(4, rows=rows)
    if not data and not (names_activations(model_a) and names_activations(model_b)):
        raise InputError("A model needs inputs to run on. Name a table, and its column with --input.")
    input = input or ["image" if data and is_image_folder(data) else "text"]
    table = read_table(data, input, encoding) if data else None
    inputs = table and input_cells(table, input)

    sources = [source_of(context, name) for name in (model_a, model_b)]
    reads_text = [source.interface.reads_text() for source in sources if not isinstance(source, Path)]
    if table and reads_text and is_one_numeric_column(table, input) and not any(reads_text):
        inputs = read_numbers(table, input)
    found = cc.compare(
        sources[0],
        sources[1],
        inputs,
        measure=measure,
        sites=site or None,
        second_sites=second_site or None,
        rows=rows,
        seed=seed,
    )
    finish(found.model_copy(update={"notes": [*(table.notes if table else ()), *found.notes]}), folder)
