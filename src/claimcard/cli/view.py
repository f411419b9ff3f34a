"""`claimcard view`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import check_source, job_of, load_source, open_output_folder, save_and_show
from claimcard.core.constants import PROJECTIONS
from claimcard.core.errors import InputError


def view(
    context: Context,
    model: options.Source,
    data: options.Data,
    concept: options.Concept,
    input: options.Inputs = None,
    label: options.Label = None,
    pair: options.Pair = None,
    group: options.Group = None,
    numeric: options.Numeric = False,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer to plot. Repeatable. Default: every block.")
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A projection: pca, tsne or umap. Repeatable. Default: pca and tsne."),
    ] = None,
    revision: options.Revision = None,
    encoding: options.Encoding = "utf-8",
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-view"),
) -> None:
    """Plot a concept layer by layer. Shows decodability, dimensionality, and projections beside their controls."""
    import claimcard as cc
    from claimcard.core.constants import check_name, names_activations
    from claimcard.data.readers.dispatch import is_image_folder
    from claimcard.workflows.gate.jobs import check_dtype

    folder = open_output_folder(context, out, "view")
    check_source(model, site)
    check_dtype(dtype)
    for name in method or ():
        check_name("projection", name.lower().replace("-", ""), PROJECTIONS)
    if not input and not is_image_folder(data):
        if not names_activations(model):
            raise InputError("A model needs inputs to run on. Name their column with --input.")
        input = [concept]  # Saved activations need no inputs, so any column will do.
    examples = job_of(context, input=input).examples()

    source = load_source(context, model)
    save_and_show(cc.view(source, examples, sites=site or None, methods=method or ("pca", "tsne"), seed=seed), folder)
