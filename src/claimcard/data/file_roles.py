"""Resolve the roles of a file's columns."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError
from claimcard.core.files import is_file
from claimcard.data.cells import (
    holds_messages,
    is_number,
    read_answers,
    read_categories,
    read_conversations,
    read_numbers,
    read_spans,
)
from claimcard.data.coded import Coded
from claimcard.data.column_types import MISSING, StoredColumn, TypedColumns, check_readings, column_names, typed_columns
from claimcard.data.columns import fold, trimmed_ids
from claimcard.data.file_table import DEFAULT_INPUTS, FileTable
from claimcard.data.images import SUFFIXES
from claimcard.data.original_values import read_original_values
from claimcard.data.readers import folders
from claimcard.data.readers.dispatch import is_image_folder, read_table
from claimcard.data.roles import INTERSECTION_SEPARATOR, Resolved, Roles, Source, as_name_list, resolve

_UNNAMED = re.compile(r"Unnamed: \d+")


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
        check_rows(len(self.file), self.file.path.name)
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

    def _categories(self, name: str) -> Coded:
        cells, spellings = read_categories(self.file, name)
        if spellings:
            self.merged[name] = spellings
        return cells

    def _ids(self, name: str) -> Coded:
        return trimmed_ids(name, self.file.single_values(name))

    def _numbers(self, name: str) -> Coded:
        cells = self.file.single_values(name)
        return Coded(read_numbers(self.file, self.file.position(name), cells.entries.tolist()), cells.codes)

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
        cells = Coded.of(self.file.texts(self.names.index(name)))
        return bool(2 * cells.where(is_number).sum() > cells.where(str.strip).sum())

    def _is_one_numeric_column(self, chosen: list[Any]) -> bool:
        return len(chosen) == 1 and self._is_numeric(chosen[0])

    def _items(self, chosen: list[Any], may_be_two: bool) -> list[Any] | None:
        if not may_be_two or len(chosen) > 2 or (len(chosen) == 2 and any(map(self._is_numeric, chosen))):
            return None
        check_rows(len(self.file), self.file.path.name)
        for name in chosen:
            if any(map(holds_messages, self.file.column(name))):
                if len(chosen) > 1:
                    raise InputError(f"{name!r} holds conversations. Make it the only input, with all the messages.")
                return read_conversations(self.file, name)
        columns = list(map(self._texts_or_images, chosen))
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def _texts_or_images(self, name: str) -> list[Any]:
        """Return image paths if most cells are image file names, and otherwise the texts."""
        cells = list(self.file.single_values(name))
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
        missing_counts = {name: column.isna().sum() for name, column in source.table.columns()}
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
    original_values = read_original_values(path, resolved.concept_columns)
    return resolved._replace(notes=roles.file.notes, original_values=original_values)
