"""`claimcard view`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import finish, job_of, source_of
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
    site: Annotated[list[str] | None, Option(metavar="NAME", help="A layer. Repeat it. Default: every block.")] = None,
    method: Annotated[
        list[str] | None, Option(metavar="NAME", help="pca, tsne or umap. Repeat it. Default: the first two.")
    ] = None,
    revision: options.Revision = None,
    encoding: options.Encoding = "utf-8",
    chat: options.Chat = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-view"),
) -> None:
    """Draw a concept layer by layer: its decodability, the states' dimension, and projections beside their controls."""
    import claimcard as cc
    from claimcard.data.activations import names_activations

    if not (input or names_activations(model) or data.is_dir()):
        raise InputError("A model needs inputs to run on. Name their column, with --input.")
    examples = job_of(context, input=input or ("image" if data.is_dir() else concept)).examples()
    finish(
        cc.view(source_of(context, model), examples, sites=site or None, methods=method or ("pca", "tsne"), seed=seed),
        out,
    )
