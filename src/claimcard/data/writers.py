"""Writing pairs as a table that an audit reads back unchanged, with any images beside it."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from claimcard.core.errors import InputError, first_line, listing
from claimcard.data import file_table
from claimcard.data.column_types import column_names, typed_columns
from claimcard.data.readers.dispatch import TEXT_READERS
from claimcard.data.tables import Frame

SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".jsonl", ".parquet", *SEPARATORS)
_FORMULA = re.compile(r"\s*(?![-+]?[\d.,]+([eE][-+]?\d+)?\s*$)[-=+@]")


class LossyFormatError(InputError):
    """The file's format cannot hold the table exactly."""


def check_table_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot write {path.name!r}. Name a .jsonl, .parquet, .csv or .tsv file.")


def as_text_in_a_spreadsheet(cell: Any) -> Any:
    """A text that would run as a formula gets a leading apostrophe. Any other cell stays."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def table_files(
    name: str, frame: Frame, typed: Collection[Any] = (), untyped: Collection[Any] = ()
) -> dict[str, bytes]:
    """The content of the table's file and of its images, by their paths from the table's folder.

    `typed` names the columns that must read back in the same type, and `untyped` those that came from a CSV file,
    whose type stays open. The index is stored unless it only numbers the rows.
    """
    files: dict[str, bytes] = {}
    frame = frame.copy()
    for title, column in frame.items():
        if column.dtype == object and isinstance(column.iloc[0], Image.Image):
            frame[title] = [_saved_image(image, f"{Path(name).stem}-images", files) for image in column]
    suffix = Path(name).suffix.lower()
    if suffix == ".parquet":
        return files | {name: _parquet(frame, untyped)}
    text = _delimited(frame, SEPARATORS[suffix]) if suffix in SEPARATORS else _json_lines(frame, typed, untyped)
    if typed:
        _check_reads_back(name, text, frame, typed)
    return files | {name: text.encode()}


def write_into(staging: Path, files: Mapping[str, bytes]) -> None:
    """`staging` is a temporary folder of `core/output_folder.py`."""
    for name, content in files.items():
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(content)


def _saved_image(image: Image.Image, folder: str, files: dict[str, bytes]) -> str:
    """Its name comes from its content, so an earlier table's images are never overwritten."""
    image.save(content := io.BytesIO(), "PNG")
    path = f"{folder}/{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.png"
    files[path] = content.getvalue()
    return path


def _has_own_index(frame: Frame) -> bool:
    import pandas as pd

    return not (frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame))))


def _parquet(frame: Frame, untyped: Collection[Any]) -> bytes:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.Table.from_pandas(frame)
        if untyped:
            record = json.dumps({"format": file_table.FORMAT, "untyped": list(untyped)})
            table = table.replace_schema_metadata(table.schema.metadata | {file_table.KEY: record})
        pyarrow.parquet.write_table(table, content := io.BytesIO())
        return content.getvalue()
    except (pyarrow.ArrowException, ValueError) as error:
        raise LossyFormatError(f"Parquet cannot hold these columns ({first_line(error)}). Write .jsonl.") from error


def _delimited(frame: Frame, separator: str) -> str:
    columns = [["" if cell is None else str(cell) for cell in file_table.json_values(frame[name])] for name in frame]
    header = list(map(str, frame.columns))
    if risky := next((cell for column in (header, *columns) for cell in column if _FORMULA.match(cell)), None):
        raise InputError(f"A spreadsheet would run {risky[:40]!r} as a formula. Write a .jsonl file instead.")
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *zip(*columns, strict=True)])
    return text.getvalue()


def _json_lines(frame: Frame, typed: Collection[Any], untyped: Collection[Any]) -> str:
    index = {}
    if _has_own_index(frame):
        index = {f"__index_level_{level}__": title for level, title in enumerate(frame.index.names)}
        frame = frame.rename_axis(list(index)).reset_index()
    frame = frame.rename(columns=str)
    record = file_table.type_record(frame[[*map(str, typed), *index]], index, list(untyped) if typed else [])
    columns = [file_table.json_values(column) for _, column in frame.items()]
    lines = []
    for number, cells in enumerate(zip(*columns, strict=True)):
        row = dict(zip(frame.columns, cells, strict=True)) | ({file_table.KEY: record} if record and not number else {})
        lines.append(json.dumps(row, ensure_ascii=False, default=str) + "\n")
    return "".join(lines)


def _check_reads_back(name: str, text: str, frame: Frame, typed: Collection[Any]) -> None:
    """A delimited file states no types, so there only the values are compared, in their usual reading."""
    suffix = Path(name).suffix.lower()
    file = TEXT_READERS[suffix](Path(name), text, [])
    names = column_names(file)
    read = typed_columns(file, range(len(names)), {}).table.native
    changed = [title for title in typed if not _is_kept(frame[title], read[str(title)], suffix not in SEPARATORS)]
    # Unnamed row numbers are what most CSV files leave out.
    has_labels = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    if (has_labels or suffix not in SEPARATORS) and not read.index.equals(frame.index):
        changed.append("the index")
    if changed:
        raise LossyFormatError(
            f"A {suffix} file cannot hold {listing(changed)} exactly. Write a .parquet file instead."
        )


def _is_kept(written: Any, read: Any, with_its_type: bool) -> bool:
    written, read = written.reset_index(drop=True), read.reset_index(drop=True)
    if with_its_type:
        return bool(written.dtype == read.dtype and written.equals(read))
    is_dated = written.dtype.kind in "mM" or any(hasattr(cell, "isoformat") for cell in written.dropna())
    return not is_dated and file_table.json_values(written) == file_table.json_values(read)
