"""Write pairs as a table that an audit can read back unchanged, with any images in a folder beside it."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Collection, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from claimcard.core.errors import InputError, first_line, listing
from claimcard.data import file_table
from claimcard.data.coded import Coded
from claimcard.data.column_types import column_names, typed_columns
from claimcard.data.readers.dispatch import TEXT_READERS
from claimcard.data.tables import Frame, PandasTable, is_default_index, is_labelled_index

SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".jsonl", ".parquet", *SEPARATORS)
_FORMULA = re.compile(r"\s*(?![-+]?[\d.,]+([eE][-+]?\d+)?\s*$)[-=+@]")


class LossyFormatError(InputError):
    """The file format cannot represent the table exactly."""


def check_table_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write {path.name!r}. Use a .jsonl, .parquet, .csv or .tsv file name.")


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula. Return other cells unchanged."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def table_files(
    name: str, frame: Frame, typed: Collection[Any] = (), untyped: Collection[Any] = ()
) -> dict[str, bytes]:
    """Serialise a table and its images. Return the contents by path, relative to the table's folder.

    `typed` lists the columns that must read back with the same dtype. `untyped` lists those that came from a CSV file,
    whose type remains unspecified. The index is stored unless it is the default row numbering.
    """
    files: dict[str, bytes] = {}
    frame = frame.copy(deep=False)
    for title, column in frame.items():
        if column.dtype == object and isinstance(column.iloc[0], Image.Image):
            frame[title] = [_add_image(image, f"{Path(name).stem}-images", files) for image in column]
    suffix = Path(name).suffix.lower()
    if suffix == ".parquet":
        return files | {name: to_parquet(PandasTable(frame), untyped)}
    text = _to_delimited(frame, SEPARATORS[suffix]) if suffix in SEPARATORS else _to_json_lines(frame, typed, untyped)
    if typed:
        _check_round_trip(name, text, frame, typed)
    return files | {name: text.encode()}


def write_into(staging: Path, files: Mapping[str, bytes]) -> None:
    """Write files into `staging`, a temporary folder from `core/output_folder.py`."""
    for name, content in files.items():
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(content)


def _add_image(image: Image.Image, folder: str, files: dict[str, bytes]) -> str:
    """Add an image to `files` and return its path, which is a content hash so that no other image is overwritten."""
    image.save(content := io.BytesIO(), "PNG")
    path = f"{folder}/{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.png"
    files[path] = content.getvalue()
    return path


def to_parquet(table: PandasTable, untyped: Collection[Any]) -> bytes:
    """Serialise a table one part at a time. Its parts must be in the order of its rows."""
    import pyarrow
    import pyarrow.parquet

    try:
        frames = (part.native for _, part in table.parts())
        first = pyarrow.Table.from_pandas(next(frames))
        schema = first.schema
        for position, dtype in enumerate(table.dtypes if len(first) < len(table) else ()):
            if dtype == np.dtype(object):  # The first rows may not show the type.
                kind = pyarrow.infer_type(table.column(position), from_pandas=True)
                schema = schema.set(position, schema.field(position).with_type(kind))
        if untyped:
            record = json.dumps({"format": file_table.FORMAT, "untyped": list(untyped)})
            schema = schema.with_metadata(schema.metadata | {file_table.TYPES_KEY: record})
        stores_index = len(schema) > len(table.names)
        with pyarrow.parquet.ParquetWriter(content := io.BytesIO(), schema) as writer:
            writer.write_table(first if first.schema.equals(schema) else first.cast(schema))
            for frame in frames:
                writer.write_table(pyarrow.Table.from_pandas(frame.rename(columns=str), schema, stores_index))
        return content.getvalue()
    except (pyarrow.ArrowException, ValueError) as error:
        raise LossyFormatError(
            f"Parquet cannot hold these columns ({first_line(error)}). Write a .jsonl file instead."
        ) from error


def _to_delimited(frame: Frame, separator: str) -> str:
    columns = [file_table.json_values(frame[name]).mapped(_as_text) for name in frame]
    header = list(map(str, frame.columns))
    if formula := next(filter(_FORMULA.match, chain(header, *(column.entries for column in columns))), None):
        raise InputError(f"A spreadsheet would run {formula[:40]!r} as a formula. Write a .jsonl file instead.")
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(chain([header], zip(*columns, strict=True)))
    return text.getvalue()


def _as_text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _to_json_lines(frame: Frame, typed: Collection[Any], untyped: Collection[Any]) -> str:
    index = {}
    if not is_default_index(frame.index):
        index = {f"__index_level_{level}__": title for level, title in enumerate(frame.index.names)}
        frame = frame.rename_axis(list(index)).reset_index()
    frame = frame.rename(columns=str)
    record = file_table.type_record(frame[[*map(str, typed), *index]], index, list(untyped) if typed else [])
    columns = [file_table.json_values(column) for _, column in frame.items()]
    names = list(frame.columns)
    rows = (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))
    first = [row | {file_table.TYPES_KEY: record} for row in islice(rows, 1 if record else 0)]
    encoder = json.JSONEncoder(ensure_ascii=False, default=str)
    return "".join(encoder.encode(row) + "\n" for row in chain(first, rows))


def _check_round_trip(name: str, text: str, frame: Frame, typed: Collection[Any]) -> None:
    """Check that the table survives a round trip. Delimited files store no types, so only values are compared."""
    suffix = Path(name).suffix.lower()
    file = TEXT_READERS[suffix](Path(name), text, [])
    names = column_names(file)
    read = typed_columns(file, range(len(names)), {}).table.native
    changed = [title for title in typed if not _is_preserved(frame[title], read[str(title)], suffix not in SEPARATORS)]
    # Most CSV files omit unnamed row numbers, so losing them is acceptable.
    if (is_labelled_index(frame.index) or suffix not in SEPARATORS) and not read.index.equals(frame.index):
        changed.append("the index")
    if changed:
        raise LossyFormatError(
            f"A {suffix} file cannot hold {listing(changed)} exactly. Write a .parquet file instead."
        )


def _is_preserved(written: Any, read: Any, check_dtype: bool) -> bool:
    written, read = written.reset_index(drop=True), read.reset_index(drop=True)
    if check_dtype:
        return bool(written.dtype == read.dtype and written.equals(read))
    has_dates = written.dtype.kind in "mM" or any(
        hasattr(kind, "isoformat") for kind in set(map(type, Coded.of(written.dropna()).entries))
    )
    return not has_dates and file_table.json_values(written) == file_table.json_values(read)
