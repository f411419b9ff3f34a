"""Telling what kind of input each row is, from any of the forms that users pass."""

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
from claimcard.core.constants import LONGEST_TEXT, MOST_ROWS, check_characters, check_rows
from claimcard.core.errors import InputError
from claimcard.data.datasets import DatasetInputs, is_dataset, is_stream, rows_of, streamed
from claimcard.data.images import SUFFIXES, check_depth, check_image, may_be_underfilled
from claimcard.data.tables import check_unmasked

Kind = Literal["tensor", "table", "dict", "text", "image", "text pair", "conversation", "image and text"]


def as_rows(value: Any) -> Any:
    """An array, a tensor, a list or a `DatasetInputs`, with at least one row."""
    if isinstance(value, str | PathLike | Image.Image) or not hasattr(value, "__len__"):
        if not is_stream(value):
            raise InputError(f"inputs is a single {type(value).__name__}. Pass a list with one for each example.")
        # A stream may be endless, so it is read only until it is over the limit.
        value = streamed(list(islice(value, MOST_ROWS + 1)))
    check_rows(len(value), "the inputs")

    if isinstance(value, Mapping):
        value = rows_of(value)
    elif is_stream(value):
        value = streamed(list(value))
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
    """The rows, with names of image files as paths. In a row of an image and a text, the image comes first."""
    if not all(_has_text(item) and len(item) == 2 for item in items):
        return _named_images(items)
    firsts, seconds = zip(*items, strict=True)
    rows = []
    for first, second in zip(_named_images(firsts), _named_images(seconds), strict=True):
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
    """What the card should say of 16-bit images that do not fill their range."""
    if kind not in ("image", "image and text"):
        return []
    # A `Dataset` makes its images on demand, so the first says whether the rest are worth making now.
    if not isinstance(items, list) and isinstance(items[0], Image.Image) and not may_be_underfilled(items[0]):
        return []
    rows = (items[row] for row in range(len(items)))
    if kind == "image":
        return check_depth(rows)
    return check_depth(image for image, _ in rows)


def _has_text(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(part, str) for part in item)


def _named_images(items: Sequence[Any]) -> Sequence[Any]:
    """Texts that all name image files are those files."""
    named = all(isinstance(item, str) and item.lower().endswith(SUFFIXES) for item in items)
    return list(map(Path, items)) if named and os.path.isfile(items[0]) else items  # noqa: PTH113 (a text may be too long for Path)


def kind_of(item: Any, row: int) -> Kind:
    if isinstance(item, str):
        if not item.strip():
            raise InputError(f"Input {row} is an empty text. Fill it in, or remove the example.")
        if len(item) > LONGEST_TEXT:
            raise InputError(
                f"Input {row} has {len(item):,} characters, and the limit is {LONGEST_TEXT:,}. Shorten it."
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
    """A tensor as it is, and anything else as a new NumPy array."""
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
    """The same bytes for an array as for a tensor with its dtype and values."""
    if is_tensor(value):
        return value.detach().cpu().contiguous().reshape(-1).view(optional.torch().uint8).numpy()
    return as_numbers(value).ravel().view(np.uint8)


def content(item: Any) -> bytes:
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
        return b"".join(hashlib.sha256(content(part)).digest() for part in item)
    if isinstance(item, Mapping):
        return b"".join(content(item[key]) for key in sorted(item))
    return as_bytes(item).tobytes()


# MERGED: Conversations: lists of messages, each with a role and a content, as chat templates take them.


Conversation: TypeAlias = list[dict[str, Any]]
FORM = "Write each as {'role': 'user', 'content': 'Hello'}."


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "content"} & value.keys())


def is_conversation(value: Any) -> bool:
    is_a_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_a_list and len(value) > 0 and is_message(value[0])


def checked_conversation(messages: Any, where: str) -> Conversation:
    """A copy, with every role and content as it was given. `where` names the conversation in an error."""
    conversation = []
    for number, message in enumerate(messages):
        name = f"Message {number} (counted from 0) of {where}"
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and message["role"].strip()):
            raise InputError(f"{name} has no role. {FORM}")
        # Parquet gives every message the keys of all the others, with nothing in them. transformers drops those too.
        given = {key: _without_arrays(value) for key, value in message.items() if value is not None}
        given.setdefault("content", None)
        if not (_is_text(given["content"]) or (given["content"] is None and "tool_calls" in given)):
            raise InputError(f"{name} has a content that is not text. {FORM} For an image, pass (image, text).")
        conversation.append(given)
    characters = sum(len(text_of(message["content"]).strip()) for message in conversation)
    if not 0 < characters <= LONGEST_TEXT:
        raise InputError(f"The messages of {where} have {characters:,} characters. Give from 1 to {LONGEST_TEXT:,}.")
    return conversation


def _without_arrays(value: Any) -> Any:
    """pandas reads Parquet's lists as arrays, which a template cannot test or print."""
    if isinstance(value, Mapping):
        return {key: _without_arrays(part) for key, part in value.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(map(_without_arrays, value)) if isinstance(value, list | tuple) else value


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def texts_of(content: Any) -> list[str]:
    """A message's content is a text, a list of parts such as `{"type": "text", "text": ...}`, or None."""
    return [content] if isinstance(content, str) else [part["text"] for part in content or ()]


def text_of(content: Any) -> str:
    """The characters that a span counts, and that a report shows."""
    return "".join(texts_of(content))


def as_json(conversation: Conversation) -> str:
    """Keys inside a message keep their order, since a template prints a tool call's arguments in it."""
    return json.dumps([dict(sorted(message.items())) for message in conversation], default=str)


def transcript(conversation: Conversation) -> str:
    return " | ".join(f"{message['role']}: {text_of(message['content'])}" for message in conversation)
