"""The roles of a file's columns."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from claimcard.core.errors import InputError
from claimcard.core.files import content_of, is_file
from claimcard.core.record import Record, Value, read_record
from claimcard.data.cells import (
    holds_messages,
    is_number,
    read_answers,
    read_categories,
    read_conversations,
    read_numbers,
    read_spans,
)
from claimcard.data.column_types import StoredColumn, TypedColumns, check_readings, column_names, typed_columns
from claimcard.data.columns import NARROW, fold
from claimcard.data.file_table import USUAL_INPUTS, FileTable
from claimcard.data.images import SUFFIXES
from claimcard.data.readers import folders
from claimcard.data.readers.dispatch import is_image_folder, read_table
from claimcard.data.roles import JOINER, Resolved, Roles, Source, listed, resolve

# MERGED: The file beside a table of pairs that says which concept value each pair's row had before a column was swapped.


FORMAT = 1
SUFFIX = ".original.json"


class _Stored(Record):
    format: int
    table: str
    columns: list[str]
    values: dict[str, Value]


class OriginalValues(NamedTuple):
    """The swapped `columns`, and their values by pair id."""

    columns: Sequence[str]
    values: Mapping[str, Value]

    def file(self, table_name: str, table: bytes) -> dict[str, bytes]:
        content = {"format": FORMAT, "table": hashlib.sha256(table).hexdigest(), **self._asdict()}
        return {table_name + SUFFIX: json.dumps(content).encode()}


def stored_original_values(table: Path, concept_columns: Sequence[str]) -> dict[str, Value]:
    """Empty unless the file is there, and was written with this very table and for these columns."""
    file = table.parent / (table.name + SUFFIX)
    if not content_of(file):
        return {}
    stored = read_record(
        file, "list of original values", FORMAT, lambda _: _Stored, "Delete it, or make the pairs again."
    )
    is_own = stored.table == hashlib.sha256(content_of(table)).hexdigest()
    return stored.values if is_own and list(map(fold, stored.columns)) == list(map(fold, concept_columns)) else {}


_UNNAMED = re.compile(r"Unnamed: \d+")


class FileRoles(Roles):
    """The same for a file, whose titles and values may be spelled in several ways."""

    def __init__(
        self, path: Path, wanted: Sequence[str | None], encoding: str = "utf-8", types: Mapping[str, str] | None = None
    ) -> None:
        """`wanted` are the columns that will be asked for, the inputs first. `types` are readings of some columns."""
        super().__init__(None)
        self._types = dict(types or {})
        check_readings(self._types)
        self.file: FileTable = read_table(path, [name for name in (*wanted, *self._types) if name], encoding)
        self.names = column_names(self.file)

    def whole(self) -> TypedColumns:
        """Every column, in its usual reading."""
        titles = self.file.index_titles
        positions = [position for position, name in enumerate(self.names) if name not in titles]
        return typed_columns(self.file, positions, self._types)

    def _concept_titles(self, role: Any) -> list[str]:
        return list(listed(role))

    def _find(self, name: str) -> Any:
        return self.names[self.file.position(name)]

    def _categories(self, name: str) -> list[Any]:
        cells, spellings = read_categories(self.file, name)
        if spellings:
            self.merged[name] = spellings
        return cells

    def _ids(self, name: str) -> list[Any]:
        return [cell.strip().translate(NARROW) for cell in self.file.single_values(name)]

    def _numbers(self, name: str) -> list[Any]:
        return list(read_numbers(self.file, self.file.position(name), self.file.single_values(name)).tolist())

    def _answers(self, titles: list[str]) -> list[Any]:
        return read_answers(self.file, titles)

    def _spans(self, name: str) -> list[Any]:
        return read_spans(self.file, name)

    def _is_usual(self, name: Any) -> bool:
        return fold(name) in USUAL_INPUTS

    def _tokens(self, free: list[Any]) -> list[Any]:
        return []

    def _on_request(self) -> tuple[Any, ...]:
        """Columns without a title, and those of a stored index."""
        return tuple(name for name in self.names if _UNNAMED.fullmatch(name) or name in self.file.index_titles)

    def _source(self, chosen: list[Any], named: bool) -> Source:
        positions = [self.names.index(name) for name in (chosen if named else self._offered())]
        load = partial(typed_columns, self.file, positions, self._types)
        if named:
            return Source(load, withheld=tuple(self.withheld), is_from_a_file=True)
        return Source(load, tuple(self.optional), tuple(self.withheld), self._on_request(), is_from_a_file=True)

    def _is_numeric(self, name: str) -> bool:
        """By half of its cells, so that a stray word does not turn a column of numbers into one of texts."""
        filled = [cell for cell in self.file.texts(self.names.index(name)) if cell.strip()]
        return 2 * sum(map(is_number, filled)) > len(filled)

    def _is_one_numeric_column(self, chosen: list[Any]) -> bool:
        return len(chosen) == 1 and self._is_numeric(chosen[0])

    def _items(self, chosen: list[Any], may_be_two: bool) -> list[Any] | None:
        if not may_be_two or len(chosen) > 2 or (len(chosen) == 2 and any(map(self._is_numeric, chosen))):
            return None
        for name in chosen:
            if any(map(holds_messages, self.file.column(name))):
                if len(chosen) > 1:
                    raise InputError(f"{name!r} holds conversations. Make it the only input, with all the messages.")
                return read_conversations(self.file, name)
        columns = list(map(self._texts_or_images, chosen))
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def _texts_or_images(self, name: str) -> list[Any]:
        """Paths of images, if most of the cells are the names of image files."""
        cells = self.file.single_values(name)
        if 2 * sum(cell.strip().lower().endswith(SUFFIXES) for cell in cells) <= len(cells):
            return cells
        folder = self.file.path if self.file.path.is_dir() else self.file.path.parent
        paths = [folder / cell.strip().replace("\\", "/") for cell in cells]
        for row, path in enumerate(paths):
            if not is_file(path):
                raise InputError(
                    f"The image {str(path)!r}, named in {self.file.where(row)}, does not exist. "
                    "Correct the path, which is relative to the table's folder."
                )
        return paths

    def _notes(self, source: Source) -> list[str]:
        stored: Mapping[Any, StoredColumn] = source.columns.stored
        notes = [note for column in stored.values() for note in column.notes()]
        gaps = source.table.frame.isna().sum()
        if missing := [f"{count:,} in {str(name).strip()!r}" for name, count in gaps.items() if count]:
            notes.append(f"Empty cells, and those such as NA, go to the model as missing: {', '.join(missing)}.")
        return notes


def read_columns(
    path: Path,
    *,
    input: Sequence[str],
    concept: str | Sequence[str],
    encoding: str,
    column_types: Mapping[str, str],
    **given: Any,
) -> Resolved:
    """`Examples.from_file` documents the arguments."""
    concepts = list(listed(concept))
    name = JOINER.join(title.strip() for title in concepts)
    if fold(concepts[0]) not in folders.COLUMNS and is_image_folder(path, input):
        concepts[0] = "folder"
    single = [given[role] for role in ("label", "pair", "group", "placebo")]
    wanted = [*input, *concepts, *single, *given["by"], *given["answers"], *given["spans"].values()]
    roles = FileRoles(path, wanted, encoding, column_types)
    resolved = resolve(roles, input, concept=concepts, name=name, **given)
    resolved.arguments["name"] = name
    original_values = stored_original_values(path, resolved.concept_columns)
    return resolved._replace(notes=roles.file.notes, original_values=original_values)
