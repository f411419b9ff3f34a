"""Writing made pairs as a table that an audit can read, with any images beside it."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from claimcard.core.errors import InputError
from claimcard.core.files import write_files

SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_FORMULA = re.compile(r"\s*(?![-+]?[\d.]+\s*$)[-=+@]")


def check_table_name(path: Path) -> None:
    if path.suffix.lower() not in SEPARATORS:
        raise InputError(f"Cannot write {path.name!r}. Name a .jsonl, .csv or .tsv file.")


def as_text_in_a_spreadsheet(cell: Any) -> Any:
    """A text that would run as a formula gets a leading apostrophe. Any other cell stays."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_table(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """Images are saved under names taken from their content, so an earlier table's are never overwritten."""
    folder = f"{path.stem}-images"
    rows = [[_cell(cell, path.parent, folder) for cell in row] for row in zip(*columns.values(), strict=True)]
    text = io.StringIO()
    if separator := SEPARATORS[path.suffix.lower()]:
        if risky := next((cell for row in (columns, *rows) for cell in row if _FORMULA.match(cell)), None):
            raise InputError(f"A spreadsheet would run {risky[:40]!r} as a formula. Write a .jsonl file instead.")
        csv.writer(text, delimiter=separator).writerows([list(columns), *rows])
    else:
        text.writelines(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
    write_files(path.parent, {path.name: text.getvalue().encode()})


def _cell(value: Any, parent: Path, folder: str) -> str:
    if not isinstance(value, Image.Image | str | int | float):
        raise InputError(
            f"A table holds texts and images, and the change made a {type(value).__name__}. Return one of those."
        )
    if not isinstance(value, Image.Image):
        return str(value)
    content = io.BytesIO()
    value.save(content, "PNG")
    name = f"{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.png"
    write_files(parent / folder, {name: content.getvalue()})
    return f"{folder}/{name}"
