"""The day of an audit. It is kept in a file beside card.json, so that equal audits write equal cards."""

import datetime
import hashlib
import json
from contextlib import suppress
from pathlib import Path

from claimcard.core.result_files import DATE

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
