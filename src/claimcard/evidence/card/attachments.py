"""The files saved beside card.json: the audit's date, and each paired example's score and decision.

The date is separate so that identical audits write identical cards, and the rows so that card.json stays small.
"""

import datetime
import gzip
import hashlib
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import to_json

from claimcard.core.record import Record, Value
from claimcard.core.saved_files import DATE, ROWS

DATE_FORMAT = 1
ROWS_FORMAT = 2
ROWS_PER_PIECE = 2**16


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def date_file(date: datetime.date, card_json: bytes) -> bytes:
    return json.dumps({"format": DATE_FORMAT, "date": date.isoformat(), "card": card_digest(card_json)}).encode()


def read_date(card_file: Path) -> datetime.date | None:
    """Read the audit's date. Returns None if the file is missing or damaged, or belongs to another card."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((card_file.parent / DATE).read_bytes())
        if stored["format"] == DATE_FORMAT and stored["card"] == card_digest(card_file.read_bytes()):
            return datetime.date.fromisoformat(stored["date"])
    return None


def card_digest(card_json: bytes) -> str:
    """Hash the parsed content, so that the digest survives a checkout that changes line endings."""
    canonical = json.dumps(json.loads(card_json), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


class RowResults(Record):
    """Columns with one entry per pair member, sorted by pair and then by concept value.

    Attributes:
        row: The zero-based index in the user's data.
        score: The probability of the card's main output, or a regressor's value.
        decision: Whether the row gets that decision or, with many classes, its predicted class. None without decisions.
        is_right: Whether the prediction matches the label. None if that cannot be determined.
        unit: The independent unit. None in format 1.
    """

    row: Sequence[int]
    pair: Sequence[Value]
    value: Sequence[Value]
    group: Sequence[Value] | None
    label: Sequence[Value] | None
    score: Sequence[float]
    decision: Sequence[bool] | Sequence[str] | None
    is_right: Sequence[bool] | None
    unit: Sequence[int] | None = None


def rows_file(rows: RowResults, card_json: bytes) -> bytes:
    with gzip.GzipFile(fileobj=(content := io.BytesIO()), mode="wb", compresslevel=1, mtime=0) as file:
        file.write(f'{{"format":{ROWS_FORMAT},"card":"{card_digest(card_json)}","rows":'.encode())
        for position, (name, cells) in enumerate(rows):
            file.write(f'{"," if position else "{"}"{name}":'.encode())
            file.writelines([b"null"] if cells is None else _json_list(cells))
        file.write(b"}}")
    return content.getvalue()


def _json_list(cells: Sequence[Value]) -> Iterator[bytes]:
    """Yield a JSON list in pieces, so that its text is never in memory whole."""
    yield b"["
    for start in range(0, len(cells), ROWS_PER_PIECE):
        yield b"," * bool(start) + to_json(cells[start : start + ROWS_PER_PIECE])[1:-1]
    yield b"]"


def read_rows(card_file: Path) -> RowResults | None:
    """Read the per-row results. Returns None if the file is missing or damaged, or belongs to another card."""
    with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        stored = json.loads(gzip.decompress((card_file.parent / ROWS).read_bytes()))
        if stored["format"] in (1, ROWS_FORMAT) and stored["card"] == card_digest(card_file.read_bytes()):
            return RowResults.model_validate(stored["rows"])
    return None
