"""Resolve the roles of a file's columns, and read and write the `.original.json` file beside a table of pairs.

That sidecar file records the concept value that each pair's source row had before a column swap.
"""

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
from claimcard.data.column_types import MISSING, StoredColumn, TypedColumns, check_readings, column_names, typed_columns
from claimcard.data.columns import FULL_WIDTH_TO_ASCII, fold
from claimcard.data.file_table import DEFAULT_INPUTS, FileTable
from claimcard.data.images import SUFFIXES
from claimcard.data.readers import folders
from claimcard.data.readers.dispatch import is_image_folder, read_table
from claimcard.data.roles import INTERSECTION_SEPARATOR, Resolved, Roles, Source, as_name_list, resolve

FORMAT = 1
SUFFIX = ".original.json"
_UNNAMED = re.compile(r"Unnamed: \d+")


class _OriginalValuesFile(Record):
    format: int
    table: str
    columns: list[str]
    values: dict[str, Value]


class OriginalValues(NamedTuple):
    """The names of the swapped columns, and their original values by pair id."""

    columns: Sequence[str]
    values: Mapping[str, Value]

    def file(self, table_name: str, table: bytes) -> dict[str, bytes]:
        content = {"format": FORMAT, "table": hashlib.sha256(table).hexdigest(), **self._asdict()}
        return {table_name + SUFFIX: json.dumps(content).encode()}


def _read_original_values(table: Path, concept_columns: Sequence[str]) -> dict[str, Value]:
    """Read a table's original values. Return an empty dict unless the sidecar file matches this table and columns."""
    file = table.parent / (table.name + SUFFIX)
    if not content_of(file):
        return {}
    stored = read_record(
        file, "list of original values", FORMAT, lambda _: _OriginalValuesFile, "Delete it, or make the pairs again."
    )
    same_table = stored.table == hashlib.sha256(content_of(table)).hexdigest()
    return stored.values if same_table and list(map(fold, stored.columns)) == list(map(fold, concept_columns)) else {}


class FileRoles(Roles):
    """`Roles` for a file, in which column names and values may be spelled in several ways."""

    def __init__(
        self, path: Path, wanted: Sequence[str | None], encoding: str = "utf-8", types: Mapping[str, str] | None = None
    ) -> None:
        """Read the file. `wanted` lists the required columns, inputs first. `types` sets some columns' readings."""
        super().__init__(None)
        self._types = dict(types or {})
        check_readings(self._types)
        self.file: FileTable = read_table(path, [name for name in (*wanted, *self._types) if name], encoding)
        self.names = column_names(self.file)

    def whole(self) -> TypedColumns:
        """Parse every column except those of a stored index."""
        titles = self.file.index_column_names
        positions = [position for position, name in enumerate(self.names) if name not in titles]
        return typed_columns(self.file, positions, self._types)

    def outputs(self, name: str, as_text: bool) -> list[Any]:
        position = self.file.position(name)
        cells = [cell if cell.strip() else None for cell in self.file.texts(position)]
        numeric = [] if as_text else [cell for cell in dict.fromkeys(cells) if cell and is_number(cell)]
        if not numeric:
            return cells
        values: dict[Any, Any] = dict(zip(numeric, read_numbers(self.file, position, numeric).tolist(), strict=True))
        return [None if not cell or cell.strip() in MISSING else values.get(cell, cell) for cell in cells]

    def _concept_column_names(self, role: Any) -> list[str]:
        return list(as_name_list(role))

    def _find(self, name: str) -> Any:
        return self.names[self.file.position(name)]

    def _categories(self, name: str) -> list[Any]:
        cells, spellings = read_categories(self.file, name)
        if spellings:
            self.merged[name] = spellings
        return cells

    def _ids(self, name: str) -> list[Any]:
        return [cell.strip().translate(FULL_WIDTH_TO_ASCII) for cell in self.file.single_values(name)]

    def _numbers(self, name: str) -> list[Any]:
        return list(read_numbers(self.file, self.file.position(name), self.file.single_values(name)).tolist())

    def _answers(self, titles: list[str]) -> list[Any]:
        return read_answers(self.file, titles)

    def _spans(self, name: str) -> list[Any]:
        return read_spans(self.file, name)

    def _is_default_input(self, name: Any) -> bool:
        return fold(name) in DEFAULT_INPUTS

    def _tokens(self, unassigned: list[Any]) -> list[Any]:
        return []

    def _on_request_columns(self) -> tuple[Any, ...]:
        """Return the unnamed columns and those of a stored index."""
        return tuple(name for name in self.names if _UNNAMED.fullmatch(name) or name in self.file.index_column_names)

    def _source(self, chosen: list[Any], named: bool) -> Source:
        positions = [self.names.index(name) for name in (chosen if named else self._available_columns())]
        load = partial(typed_columns, self.file, positions, self._types)
        if named:
            return Source(load, withheld=tuple(self.withheld), is_from_file=True)
        return Source(load, tuple(self.optional), tuple(self.withheld), self._on_request_columns(), is_from_file=True)

    def _is_numeric(self, name: str) -> bool:
        """Whether most non-empty cells are numbers, so that a stray word does not make a numeric column text."""
        non_empty = [cell for cell in self.file.texts(self.names.index(name)) if cell.strip()]
        return 2 * sum(map(is_number, non_empty)) > len(non_empty)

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
        """Return image paths if most cells are image file names, and otherwise the texts."""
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
        missing_counts = source.table.frame.isna().sum()
        if missing := [f"{count:,} in {str(name).strip()!r}" for name, count in missing_counts.items() if count]:
            notes.append(
                f"Empty cells and markers such as NA are passed to the model as missing: {', '.join(missing)}."
            )
        return notes


def read_columns(
    path: Path,
    *,
    input: Sequence[str],
    concept: str | Sequence[str],
    encoding: str,
    column_types: Mapping[str, str],
    **arguments: Any,
) -> Resolved:
    """Read a file and resolve its columns' roles. See `Examples.from_file` for the arguments."""
    concepts = list(as_name_list(concept))
    name = INTERSECTION_SEPARATOR.join(title.strip() for title in concepts)
    if fold(concepts[0]) not in folders.COLUMNS and is_image_folder(path, input):
        concepts[0] = "folder"
    single_columns = [arguments[role] for role in ("label", "pair", "group", "placebo")]
    wanted = [*input, *concepts, *single_columns, *arguments["by"], *arguments["answers"], *arguments["spans"].values()]
    roles = FileRoles(path, wanted, encoding, column_types)
    resolved = resolve(roles, input, concept=concepts, name=name, **arguments)
    resolved.arguments["name"] = name
    original_values = _read_original_values(path, resolved.concept_columns)
    return resolved._replace(notes=roles.file.notes, original_values=original_values)
