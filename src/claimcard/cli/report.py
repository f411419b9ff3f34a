"""`claimcard report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from claimcard.cli import options


def report(
    card: options.Card,
    out: Annotated[Path | None, Option(metavar="DIR", help="The output folder. Default: the card's folder.")] = None,
    no_examples: options.NoExamples = False,
    csv: options.Csv = False,
    figures: options.Figures = False,
    details: options.Details = False,
) -> None:
    """Rebuild the report of a saved audit. Writes report.html and report.md, and does not need the model."""
    from claimcard.core.errors import InputError, printable
    from claimcard.core.files import is_file, is_folder
    from claimcard.core.output_folder import output_folder
    from claimcard.core.saved_files import CARD, MARKDOWN, PAGE
    from claimcard.evidence.card.card import AUDIT, has_tables, load
    from claimcard.evidence.card.tables import csv_files

    file = card / CARD if is_folder(card) else card
    loaded = load(card)
    target = out or file.parent
    in_place = target.resolve() == file.parent.resolve()
    if no_examples and in_place:
        raise InputError("The card in this folder contains the examples. Choose another folder with --out DIR.")
    if in_place and is_file(target / CARD) and not file.samefile(target / CARD):
        raise InputError(f"The reports in this folder belong to its {CARD}. Choose another folder with --out DIR.")
    kind = replace(AUDIT, files=(PAGE, MARKDOWN) if in_place else (*AUDIT.files, MARKDOWN))
    with output_folder(target, kind, [file], extends=in_place) as folder:
        loaded = load(card) if in_place else loaded  # Another run may have replaced it before the lock was taken.
        loaded = loaded.without_examples() if no_examples else loaded
        files = loaded.files(figures=figures)
        if in_place:  # Do not rewrite the card's own files, since an older release may have written them.
            files = {PAGE: files[PAGE]}
        files[MARKDOWN] = loaded.to_markdown().encode()
        if csv or (not in_place and has_tables(folder)):
            files |= csv_files(loaded)
        folder.write(files)
        folder.publish()
    if details:
        print(loaded.details(), end="\n\n")
    print(printable(f"Saved {', '.join(files)} in {target}."))
