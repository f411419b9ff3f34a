"""`claimcard geometry`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.running import open_output_folder
from claimcard.core.errors import InputError


def geometry(
    context: Context,
    model: options.Model,
    pairs: Annotated[list[Path], Argument(help="Files with a pair of words on each line, or folders of them.")],
    contexts: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON Lines file of contexts in two languages.")
    ] = None,
    categories: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A JSON file that maps one category's subcategories to their words. Repeatable."),
    ] = None,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="A prompt to intervene on. Repeatable.")] = None,
    contrast: Annotated[
        list[str] | None,
        Option(
            metavar="LO=HI", help="Two words whose log-odds are tracked. Repeatable. Default: king=queen and king=King."
        ),
    ] = None,
    prefix: Annotated[
        str, Option(metavar="TEXT", help="Text to prepend to each word. Default: a space.", show_default=False)
    ] = " ",
    ridge: Annotated[
        float | None, Option(metavar="X", help="A ridge term to add to the diagonal of the covariance.")
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Check the unembedding against one forward pass.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for geometry.json and geometry.html.")] = Path(
        "claimcard-geometry"
    ),
) -> None:
    """Test concept directions in a language model's unembedding. Category hierarchies can be tested too."""
    import claimcard as cc
    from claimcard.core.output_folder import Kind
    from claimcard.research.readout import word_lists
    from claimcard.workflows.gate.jobs import check_dtype, check_model

    folder = open_output_folder(context, out, Kind("geometry", ("geometry.json", "geometry.html"), _recognised_files))
    check_model(model)
    check_dtype(dtype)
    if ridge is not None and not 0 <= ridge < math.inf:
        raise InputError(f"ridge is {ridge!r}. Give a finite number, 0 or more.")
    words = {
        name: word_lists.read_pairs(path)
        for name, path in word_lists.files_by_name(pairs, (".txt", ".tsv", ".csv")).items()
    }
    tree = {
        name: word_lists.read_categories(path)
        for name, path in word_lists.files_by_name(categories or [], (".json",)).items()
    }
    texts = word_lists.read_contexts(contexts) if contexts else None
    contrasts = [options.parse_assignment(text) for text in contrast or ()]

    from claimcard.report import terminal
    from claimcard.report.html import page
    from claimcard.research.readout import battery
    from claimcard.research.readout.results import geometry_document

    subject = cc.Subject.load(model, device=device, dtype=dtype, revision=revision, trust_remote_code=trust_remote_code)
    fitted = cc.RepresentationGeometry.from_model(subject.module, subject.tokenizer, ridge=ridge, verify=verify)
    report = battery.run_experiments(
        subject, fitted, words, texts, tree, prompt or battery.PROMPTS, contrasts or battery.CONTRASTS, prefix, seed
    )
    document = geometry_document(report)
    folder.write({"geometry.json": report.model_dump_json().encode(), "geometry.html": page(document)})
    folder.publish()
    terminal.show(document)
    saved = f"Saved {out / 'geometry.html'}, and {out / 'geometry.json'} with the reason for each dropped pair."
    terminal.console().print("", terminal.plain(saved), sep="\n", soft_wrap=True)


def _recognised_files(folder: Path) -> Iterator[str]:
    from claimcard.core.saved_files import has_keys, is_claimcard_page

    if has_keys(folder / "geometry.json", "model", "fit", "concepts"):
        yield "geometry.json"
    if is_claimcard_page(folder / "geometry.html"):
        yield "geometry.html"
