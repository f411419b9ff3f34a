"""Each paired example's score and decision. They are kept beside card.json, which so stays small."""

import datetime
import gzip
import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path

from claimcard.core.output_folder import DATE, ROWS
from claimcard.core.record import Record, Value

# MERGED: The day of an audit. It is kept in a file beside card.json, so that equal audits write equal cards.


DATE_FORMAT = 1


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def date_file(date: datetime.date, card_json: bytes) -> bytes:
    return json.dumps({"format": DATE_FORMAT, "date": date.isoformat(), "card": card_digest(card_json)}).encode()


def stored_date(card_file: Path) -> datetime.date | None:
    """None if the file is missing or damaged, or belongs to another card. A wrong date is worse than none."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((card_file.parent / DATE).read_bytes())
        if stored["format"] == DATE_FORMAT and stored["card"] == card_digest(card_file.read_bytes()):
            return datetime.date.fromisoformat(stored["date"])
    return None


def card_digest(card_json: bytes) -> str:
    """Of the content, so that it survives a checkout that changes line ends."""
    canonical = json.dumps(json.loads(card_json), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


ROWS_FORMAT = 1


class RowResults(Record):
    """Columns with an entry for each member of each pair, in order of pair and then of value.

    Attributes:
        row: Its place in the user's data, counted from 0.
        score: The probability of the output that heads the card, or a regressor's value.
        decision: Whether it gets that decision, or of many classes its answer. None without decisions.
        is_right: Whether that answer is the label. None where that cannot be told.
    """

    row: list[int]
    pair: list[Value]
    value: list[Value]
    group: list[Value] | None
    label: list[Value] | None
    score: list[float]
    decision: list[bool] | list[str] | None
    is_right: list[bool] | None


def rows_file(rows: RowResults, card_json: bytes) -> bytes:
    content = {"format": ROWS_FORMAT, "card": card_digest(card_json), "rows": rows.model_dump(mode="json")}
    return gzip.compress(json.dumps(content).encode(), compresslevel=6, mtime=0)


def stored_rows(card_file: Path) -> RowResults | None:
    """None if the file is missing or damaged, or belongs to another card."""
    with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        stored = json.loads(gzip.decompress((card_file.parent / ROWS).read_bytes()))
        if stored["format"] == ROWS_FORMAT and stored["card"] == card_digest(card_file.read_bytes()):
            return RowResults.model_validate(stored["rows"])
    return None
