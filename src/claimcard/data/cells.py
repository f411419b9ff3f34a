"""The model's inputs, from a table's cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError
from claimcard.core.files import is_file
from claimcard.data.images import SUFFIXES
from claimcard.data.nested import holds_messages, read_conversations
from claimcard.data.numbers import is_number
from claimcard.data.table import Table


def is_a_table(table: Table, names: Sequence[str]) -> bool:
    """One column holds texts or images. Two may be a pair of texts, or an image and a text. Others are a table."""
    if len({table.index(name) for name in names}) < len(names):
        raise InputError("Name each input column once (--input).")
    return len(names) > 2 or (len(names) == 2 and any(_is_numeric(table, name) for name in names))


def input_cells(table: Table, names: Sequence[str]) -> Any:
    """The texts or images of one column, or of two. One may also hold conversations."""
    for name in names:
        if not any(map(holds_messages, table.column(name))):
            continue
        if len(names) > 1:
            raise InputError(f"{name!r} holds conversations. Make it the only input, with all the messages in it.")
        return read_conversations(table, name)
    if len(names) == 1:
        return _texts_or_images(table, names[0])
    return list(zip(*(_texts_or_images(table, name) for name in names), strict=True))


def is_one_numeric_column(table: Table, names: Sequence[str]) -> bool:
    """Such a column is texts to a language model, such as years, and numbers to any other model."""
    return len(names) == 1 and _is_numeric(table, names[0])


def _is_numeric(table: Table, name: str) -> bool:
    index = table.index(name)
    filled = [row[index] for row in table.rows if row[index].strip()]
    return 2 * sum(map(is_number, filled)) > len(filled)


def _texts_or_images(table: Table, name: str) -> list[str] | list[Path]:
    """Paths of images, if most of the cells are the names of image files."""
    cells, folder = table.column(name), table.path if table.path.is_dir() else table.path.parent
    if 2 * sum(cell.strip().lower().endswith(SUFFIXES) for cell in cells) <= len(cells):
        return cells
    paths = [folder / cell.strip().replace("\\", "/") for cell in cells]
    for place, path in zip(table.places, paths, strict=True):
        if not is_file(path):
            raise InputError(
                f"The image {str(path)!r}, named in {place} of {table.path.name}, does not exist. "
                "Correct the path, which is relative to the table's folder."
            )
    return paths
