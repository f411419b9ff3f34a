"""Conversations: lists of messages, each with a role and a content, as chat templates take them."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from claimcard.core.errors import InputError
from claimcard.data.limits import LONGEST_TEXT

Conversation: TypeAlias = list[dict[str, Any]]
FORM = "Write each as {'role': 'user', 'content': 'Hello'}."


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and bool({"role", "content"} & value.keys())


def is_conversation(value: Any) -> bool:
    is_a_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_a_list and len(value) > 0 and is_message(value[0])


def checked(messages: Any, where: str) -> Conversation:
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
