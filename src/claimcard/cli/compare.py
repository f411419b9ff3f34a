"""`claimcard compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.running import check_source, load_source, open_output_folder, save_and_show
from claimcard.core.constants import MEASURES
from claimcard.core.errors import InputError, check_at_least


def compare(
    context: Context,
    model_a: options.Source,
    model_b: options.Source,
    data: Annotated[
        Path | None, Argument(help="A table of inputs. Not needed for saved activations.", show_default=False)
    ] = None,
    input: options.Inputs = None,
    measure: Annotated[
        str,
        Option(metavar="NAME", help="The similarity measure: cka, rbf_cka, svcca, pwcca, procrustes, rsa or overlap."),
    ] = "cka",
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer of the first model. Repeatable. Default: every block.")
    ] = None,
    second_site: Annotated[list[str] | None, Option(metavar="NAME", help="Like --site, for the second model.")] = None,
    rows: Annotated[int, Option(metavar="N", help="Use a random sample of at most N examples.")] = 2000,
    encoding: options.Encoding = "utf-8",
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-comparison"),
) -> None:
    """Compare the representations of two models. Plots the similarity between every two layers."""
    import claimcard as cc
    from claimcard.core.constants import check_name, names_activations
    from claimcard.data.file_roles import FileRoles
    from claimcard.data.readers.dispatch import is_image_folder
    from claimcard.workflows.gate.jobs import check_dtype

    measure = measure.lower().replace("-", "_")
    folder = open_output_folder(context, out, "comparison")
    check_source(model_a, site)
    check_source(model_b, second_site)
    check_dtype(dtype)
    check_name("measure", measure, MEASURES)
    check_at_least(4, rows=rows)
    if not data and not (names_activations(model_a) and names_activations(model_b)):
        raise InputError("A model needs inputs to run on. Pass a table, and name its column with --input.")
    input = input or ["image" if data and is_image_folder(data) else "text"]
    file = FileRoles(data, input, encoding) if data else None
    selection = file and file.inputs(input)

    from claimcard.data.rows import Rows
    from claimcard.model.binding import bind_inputs

    sources = [load_source(context, name) for name in (model_a, model_b)]
    models = [source for source in sources if not isinstance(source, Path)]
    inputs = bind_inputs(models[0].interface, Rows.of(selection)) if models else None
    comparison = cc.compare(
        sources[0],
        sources[1],
        inputs,
        measure=measure,
        sites=site or None,
        second_sites=second_site or None,
        rows=rows,
        seed=seed,
    )
    save_and_show(
        comparison.model_copy(update={"notes": [*(file.file.notes if file else ()), *comparison.notes]}), folder
    )
