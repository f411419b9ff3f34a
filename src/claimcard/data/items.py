"""Normalise the forms of input that users pass, and identify, validate and hash each row.

A conversation is a list of messages, each with a role and a content, in the format that chat templates accept.
"""

import hashlib
import json
import os.path
from collections.abc import Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from PIL import Image

from claimcard.core import optional
from claimcard.core.arrays import is_array, is_tensor, numeric_array
from claimcard.core.constants import MAX_INPUT_ROWS, MAX_TEXT_CHARS, check_characters, check_rows
from claimcard.core.errors import InputError
from claimcard.data.datasets import DatasetInputs, is_dataset, is_stream, split_rows, wrap_stream
from claimcard.data.images import SUFFIXES, check_depth, check_image, may_use_fewer_bits
from claimcard.data.tables import check_unmasked

Kind = Literal["tensor", "table", "dict", "text", "image", "text pair", "conversation", "image and text"]
Conversation: TypeAlias = list[dict[str, Any]]

_MESSAGE_HINT = "Write each message as {'role': 'user', 'content': 'Hello'}."


def as_rows(value: Any) -> Any:
    """Convert inputs to an array, a tensor, a list or a `DatasetInputs`, with at least one row."""
    if isinstance(value, str | PathLike | Image.Image) or not hasattr(value, "__len__"):
        if not is_stream(value):
            raise InputError(f"inputs is a single {type(value).__name__}. Pass a list with one input for each example.")
        # A stream may be infinite, so stop reading once it exceeds the row limit.
        value = wrap_stream(list(islice(value, MAX_INPUT_ROWS + 1)))
    check_rows(len(value), "the inputs")

    if isinstance(value, Mapping):
        value = split_rows(value)
    elif is_stream(value):
        value = wrap_stream(list(value))
    elif is_dataset(value):
        value = DatasetInputs(value)
    elif isinstance(value, Sequence):
        value = list(value)
    elif not (is_tensor(value) or isinstance(value, DatasetInputs)):
        array = np.asarray(value)
        holds_numbers = array.dtype.kind in "biuf"
        value = as_numbers(array) if holds_numbers else array.tolist()
        if array.ndim == 2 and not holds_numbers:
            value = list(map(tuple, value))
    if not len(value):
        raise InputError("There are no inputs. Pass at least one example.")

    if isinstance(value, list) and is_message(value[0]):
        raise InputError("inputs is a single conversation. Pass a list with one conversation for each example.")
    is_list_of_numbers = isinstance(value, list) and isinstance(value[0], list | tuple | float | int)
    if is_list_of_numbers and not (_has_text(value[0]) or is_conversation(value[0])):
        return as_numbers(value)
    return value


def with_image_paths(items: list[Any]) -> Sequence[Any]:
    """Convert image file names to paths, and put the image first in rows of an image and a text."""
    if not all(_has_text(item) and len(item) == 2 for item in items):
        return _to_image_paths(items)
    firsts, seconds = zip(*items, strict=True)
    rows = []
    for first, second in zip(_to_image_paths(firsts), _to_image_paths(seconds), strict=True):
        if isinstance(second, Image.Image | PathLike):
            rows.append((second, first))
        else:
            rows.append((first, second))
    return rows


def common_kind(items: Sequence[Any]) -> Kind:
    kinds = [kind_of(item, row) for row, item in enumerate(items)]
    for row, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise InputError(f"Input {row} is not of the same kind as input 0 ({kinds[0]}). Pass one kind only.")
    return kinds[0]


def depth_notes(kind: Kind, items: Any) -> list[str]:
    """Return notes for the card on 16-bit images that use only part of their range."""
    if kind not in ("image", "image and text"):
        return []
    # A `Dataset` loads images lazily, so use the first to decide whether to load the rest.
    if not isinstance(items, list) and isinstance(items[0], Image.Image) and not may_use_fewer_bits(items[0]):
        return []
    rows = (items[row] for row in range(len(items)))
    if kind == "image":
        return check_depth(rows)
    return check_depth(image for image, _ in rows)


def _has_text(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, str) for part in item)


def _to_image_paths(items: Sequence[Any]) -> Sequence[Any]:
    """Convert texts to paths if all are image file names and the first file exists."""
    are_image_names = all(isinstance(item, str) and item.lower().endswith(SUFFIXES) for item in items)
    return list(map(Path, items)) if are_image_names and os.path.isfile(items[0]) else items  # noqa: PTH113 (a text may be too long for Path)


def kind_of(item: Any, row: int) -> Kind:
    if isinstance(item, str):
        if not item.strip():
            raise InputError(f"Input {row} is an empty text. Fill it in, or remove the example.")
        if len(item) > MAX_TEXT_CHARS:
            raise InputError(
                f"Input {row} has {len(item):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Shorten it."
            )
        check_characters(item, f"Input {row}")
        return "text"
    if isinstance(item, Image.Image | PathLike):
        check_image(item)
        return "image"
    if is_conversation(item):
        check_characters(json.dumps(list(item), ensure_ascii=False, default=str), f"Input {row}")
        return "conversation"
    if isinstance(item, tuple) and len(item) == 2:
        match [kind_of(part, row) for part in item]:
            case ["text", "text"]:
                return "text pair"
            case ["image", "text"]:
                return "image and text"
    if is_array(item):
        return "tensor"
    if isinstance(item, Mapping):
        return "dict"
    raise InputError(
        f"Input {row} is {item!r:.40}. Pass texts, lists of messages, images, image paths, tensors, dicts of "
        "tensors, (text, text) or (image, text)."
    )


def as_numbers(value: Any) -> Any:
    """Return a tensor unchanged, and convert anything else to a new NumPy array."""
    if is_tensor(value):
        return value
    check_unmasked(value)
    numbers = numeric_array(value)
    if numbers is None:
        raise InputError(
            f"Cannot make an array of this {type(value).__name__}. Inputs must be numbers, in rows of equal length."
        )
    return numbers


def as_bytes(value: Any) -> np.ndarray[Any, Any]:
    """Return the raw bytes, which are equal for an array and a tensor with the same dtype and values."""
    if is_tensor(value):
        return value.detach().cpu().contiguous().reshape(-1).view(optional.torch().uint8).numpy()
    return as_numbers(value).ravel().view(np.uint8)


def content_bytes(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if isinstance(item, PathLike):
        try:
            return Path(item).read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read the image {str(item)!r}: {error.strerror}. Check the path.") from error
    if isinstance(item, Image.Image):
        return item.tobytes()
    if is_conversation(item):
        return as_json(item).encode()
    if isinstance(item, tuple):
        return b"".join(hashlib.sha256(content_bytes(part)).digest() for part in item)
    if isinstance(item, Mapping):
        return b"".join(content_bytes(item[key]) for key in sorted(item))
    return as_bytes(item).tobytes()


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "content"} & value.keys())


def is_conversation(value: Any) -> bool:
    is_a_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_a_list and len(value) > 0 and is_message(value[0])


def validate_conversation(messages: Any, where: str) -> Conversation:
    """Validate and copy a conversation, leaving roles and contents unchanged. `where` identifies it in errors."""
    conversation = []
    for number, message in enumerate(messages):
        name = f"Message {number} (counted from 0) of {where}"
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and message["role"].strip()):
            raise InputError(f"{name} has no role. {_MESSAGE_HINT}")
        # Parquet pads every message with null values for the keys of the others. transformers drops these too.
        fields = {key: _arrays_to_lists(value) for key, value in message.items() if value is not None}
        fields.setdefault("content", None)
        if not (_is_text(fields["content"]) or (fields["content"] is None and "tool_calls" in fields)):
            raise InputError(f"{name} has content that is not text. {_MESSAGE_HINT} For an image, pass (image, text).")
        conversation.append(fields)
    characters = sum(len(message_text(message["content"]).strip()) for message in conversation)
    if not 0 < characters <= MAX_TEXT_CHARS:
        raise InputError(
            f"The messages of {where} have {characters:,} characters. Use between 1 and {MAX_TEXT_CHARS:,}."
        )
    return conversation


def _arrays_to_lists(value: Any) -> Any:
    """Convert nested arrays to lists. pandas reads Parquet lists as arrays, which templates cannot test or print."""
    if isinstance(value, Mapping):
        return {key: _arrays_to_lists(part) for key, part in value.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(map(_arrays_to_lists, value)) if isinstance(value, list | tuple) else value


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def message_texts(content: Any) -> list[str]:
    """Return the texts in a message's content: a string, a list of `{"type": "text", "text": ...}` parts, or None."""
    return [content] if isinstance(content, str) else [part["text"] for part in content or ()]


def message_text(content: Any) -> str:
    """Return a message's content as one string, which spans index and reports display."""
    return "".join(message_texts(content))


def as_json(conversation: Conversation) -> str:
    """Serialise a conversation. Nested keys keep their order, in which templates print a tool call's arguments."""
    return json.dumps([dict(sorted(message.items())) for message in conversation], default=str)


def transcript(conversation: Conversation) -> str:
    return " | ".join(f"{message['role']}: {message_text(message['content'])}" for message in conversation)
