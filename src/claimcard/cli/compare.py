"""`claimcard compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.running import finish, source_of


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
    from claimcard.core.files import check_writable
    from claimcard.data.cells import input_cells
    from claimcard.data.readers import read_table

    check_writable(out)
    input = input or ["image" if data and data.is_dir() else "text"]
    table = read_table(data, input, encoding) if data else None
    inputs, sources = table and input_cells(table, input), [source_of(context, name) for name in (model_a, model_b)]
    found = cc.compare(
        sources[0],
        sources[1],
        inputs,
        measure=measure.lower().replace("-", "_"),
        sites=site or None,
        second_sites=second_site or None,
        rows=rows,
        seed=seed,
    )
    finish(found.model_copy(update={"notes": [*(table.notes if table else ()), *found.notes]}), out)
