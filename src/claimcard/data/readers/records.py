"""JSON Lines and Parquet files, whose rows name their own cells."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from claimcard.core.errors import InputError, first_line, listing
from claimcard.data.columns import fold
from claimcard.data.limits import check_rows
from claimcard.data.table import Table, cell_text


def read_json_lines(path: Path, text: str, wanted: Sequence[str]) -> Table:
    records = {}
    for number, line in enumerate(io.StringIO(text), start=1):
        if not line.strip():
            continue
        remedy = "Each line must be one JSON object, with each key once."
        try:
            # Numbers stay as typed, so that the ids 1.10 and 1.1 stay apart.
            pairs = json.loads(
                line, parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=tuple
            )
        except json.JSONDecodeError as error:
            raise InputError(f"Line {number} of {path.name} is not JSON: {error.msg}. {remedy}") from error
        if not isinstance(pairs, tuple) or len({fold(key) for key, _ in pairs}) < len(pairs):
            raise InputError(f"Line {number} of {path.name} is no object, or repeats a key. {remedy}")
        records[f"line {number}"] = dict(pairs)
        check_rows(len(records), path.name)
    return _from_records(path, records, wanted)


def read_parquet(path: Path, wanted: Sequence[str]) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(path.read_bytes()))
        check_rows(file.metadata.num_rows, path.name)
        records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path.name} as Parquet ({first_line(error)}). Check the path, or export it again."
        ) from error
    return _from_records(path, {f"row {number}": record for number, record in enumerate(records, start=1)}, wanted)


def _from_records(path: Path, records: dict[str, dict[str, Any]], wanted: Sequence[str]) -> Table:
    header = {fold(key): key for record in records.values() for key in record}
    needed = {fold(name) for name in wanted}
    rows = []
    for place, record in records.items():
        cells = {fold(key): value for key, value in record.items()}
        if nested := [key for key in needed if isinstance(cells.get(key), tuple | list | dict | bytes)]:
            raise InputError(f"In {place} of {path.name}, {listing(nested)} holds several values. Give it one.")
        rows.append([cell_text(cells.get(key)) for key in header])
    return Table(path, list(header.values()), rows, list(records))
