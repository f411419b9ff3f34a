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
    """A copy in which each content is one text. `where` names the conversation in an error."""
    conversation = []
    for number, message in enumerate(messages):
        name = f"Message {number} (counted from 0) of {where}"
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and message["role"].strip()):
            raise InputError(f"{name} has no role. {FORM}")
        # Parquet gives every message the keys of all the others, with nothing in them.
        given = {key: value for key, value in message.items() if value is not None}
        content = _text_of(given.get("content", "" if "tool_calls" in given else None), name)
        # Templates compare roles exactly, and some drop a message whose role they do not know.
        conversation.append(given | {"role": given["role"].strip().lower(), "content": content})
    characters = sum(len(message["content"].strip()) for message in conversation)
    if not 0 < characters <= LONGEST_TEXT:
        raise InputError(f"The messages of {where} have {characters:,} characters. Give from 1 to {LONGEST_TEXT:,}.")
    return conversation


def _text_of(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple | np.ndarray):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "".join(map(str, texts))
    raise InputError(f"{name} has a content that is not text. {FORM} For an image, pass (image, text).")


def as_json(conversation: Conversation) -> str:
    return json.dumps(conversation, sort_keys=True, default=str)


def transcript(conversation: Conversation) -> str:
    return " | ".join(f"{message['role']}: {message['content']}" for message in conversation)
