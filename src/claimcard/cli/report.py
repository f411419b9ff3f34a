"""`claimcard report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from claimcard.cli import options


def report(
    card: options.Card,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the files go. Default: beside the card.")] = None,
    no_examples: options.NoExamples = False,
    csv: options.Csv = False,
) -> None:
    """Rebuild report.html from a saved card, without the model, and write report.md."""
    from claimcard.card.card import load
    from claimcard.card.frames import csv_files
    from claimcard.core.errors import InputError
    from claimcard.core.files import check_writable, write_files
    from claimcard.core.stale import DATE, ROWS, remove_leftovers
    from claimcard.core.text import printable

    loaded, home = load(card), card if card.is_dir() else card.parent
    folder = out or home
    if no_examples and folder.resolve() == home.resolve():
        raise InputError("The card in this folder holds the examples. Name another folder for one without: --out DIR.")
    check_writable(folder)
    loaded = loaded.without_examples() if no_examples else loaded
    files = loaded.files() | {"report.md": loaded.to_markdown().encode()} | (csv_files(loaded) if csv else {})
    if folder.resolve() == home.resolve():
        del files["card.json"]
        for name in (DATE, ROWS):  # They name the card.json that is there, which an older release may have written.
            files.pop(name, None)
    write_files(folder, files)
    if folder.resolve() != home.resolve():
        remove_leftovers(folder, files)
    print(printable(f"Saved {', '.join(files)} in {folder}."))
