"""Cells that hold lists: conversations, answers and ranges of characters. Any table may spell them as JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any

from claimcard.core.errors import InputError
from claimcard.data import conversations
from claimcard.data.columns import fold
from claimcard.data.file_table import FileTable

_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|content)["']\s*:""", re.DOTALL | re.IGNORECASE)
_RANGE = re.compile(r"\s*[\[(]\s*\d+(\s*,\s*\d+){1,2}\s*[\])]\s*")


def holds_messages(cell: str) -> bool:
    return bool(_MESSAGES.match(cell))


def read_conversations(table: FileTable, name: str) -> list[conversations.Conversation]:
    found = []
    for row, cell in enumerate(table.column(name)):
        messages = _as_list(table, name, row, cell, '[{"role": "user", "content": "Hello"}]')
        messages = [_with_plain_keys(message) for message in messages]
        found.append(conversations.checked(messages, table.where(row)))
    return found


def _with_plain_keys(message: Any) -> Any:
    """`Role` stands for a missing `role`, and `Content` for a missing `content`. Any other key stays as stored."""
    if not isinstance(message, dict):
        return message
    missing = {"role", "content"} - {key for key, value in message.items() if value is not None}
    return {fold(key) if fold(key) in missing else key: value for key, value in message.items() if value is not None}


def read_answers(table: FileTable, names: Sequence[str]) -> list[Any]:
    """From a column for each answer, or from one column of lists."""
    if len(names) > 1:
        return list(zip(*map(table.column, names), strict=True))
    (name,) = names
    example = '[" John", " Mary"], or name a column for each answer'
    found = []
    for row, cell in enumerate(table.column(name)):
        answers = _as_list(table, name, row, cell, example)
        if not all(type(answer) in (str, int, float) for answer in answers):
            raise InputError(f"In {table.where(row)}, {name!r} holds {cell!r:.60}. Write each as a text.")
        found.append(list(map(str, answers)))
    return found


def read_spans(table: FileTable, name: str) -> list[Any]:
    """Each cell is a piece of the text, or its range of characters."""
    cells = table.column(name)
    has_ranges = any(map(_RANGE.fullmatch, cells))
    if has_ranges and table.separator and any("\r" in "".join(table.texts(at)) for at in range(len(table.header))):
        raise InputError(
            f"Texts in {table.path.name} have line breaks of two characters, which a span's range may count as one or "
            "as two. Give each span as a piece of its text, or save the table as JSON Lines."
        )
    return [list(map(int, re.findall(r"\d+", cell))) if _RANGE.fullmatch(cell) else cell for cell in cells]


def _as_list(table: FileTable, name: str, row: int, cell: str, example: str) -> list[Any]:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(
            f"In {table.where(row)}, {name!r} is no JSON list. Write it with double quotation marks, as {example}."
        )
    return value
