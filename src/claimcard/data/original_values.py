"""The file beside a table of pairs that says which concept value each pair's row had before a column was swapped."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from claimcard.core.files import content_of
from claimcard.core.record import Record, Value, read_record
from claimcard.data.columns import fold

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
