"""Applying a chat template exactly once, with the same tokens as `apply_chat_template`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from claimcard.core.errors import InputError, first_line
from claimcard.data.annotations import Span
from claimcard.data.items import Conversation, message_text, message_texts

# A placeholder message, which reveals what the template adds around a message.
PLACEHOLDER = "CLAIMCARDMESSAGE"
# The arguments of `apply_chat_template` that claimcard derives from the inputs and other settings.
RESERVED_KWARGS = re.compile(
    r"conversation|messages|add_generation_prompt|continue_final_message|tokenize|padding|truncation|max_length"
    r"|return_\w+|(tokenizer|processor)_kwargs"
)


def validate_template_kwargs(kwargs: Any) -> dict[str, Any]:
    """Validate and copy `chat_template_kwargs`, replacing each tool given as a function by its JSON schema."""
    if kwargs is None:
        return {}
    if not (isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)):
        raise InputError(f"chat_template_kwargs is {kwargs!r:.60}. Pass a dict, such as {{'enable_thinking': False}}.")
    for name in filter(RESERVED_KWARGS.fullmatch, kwargs):
        raise InputError(
            f"chat_template_kwargs cannot set {name!r}. To truncate texts, pass truncate=. To continue a reply, end "
            "the conversation with an assistant message."
        )
    tools = kwargs.get("tools")
    if not (isinstance(tools, list | tuple) and any(map(callable, tools))):
        return dict(kwargs)
    from transformers.utils import get_json_schema

    try:
        return {**kwargs, "tools": [get_json_schema(tool) if callable(tool) else tool for tool in tools]}
    except Exception as error:
        raise InputError(f"A tool has no JSON schema ({first_line(error)}). Pass its schema as a dict.") from error


class _Landmarks(NamedTuple):
    """The text that a template adds around a user message."""

    start_token: str
    openings: tuple[str, ...]
    user_end: str
    assistant_start: str
    markers: list[str]


class ChatTemplate:
    """The chat template of a tokenizer, or of an image-and-text processor.

    An item is a conversation, one text (the user's turn), or two texts (system, user). A text counts as already
    templated if it begins like a conversation and contains the start of the assistant's turn.
    """

    def __init__(self, owner: Any, kwargs: Mapping[str, Any]) -> None:
        self._owner = owner
        self._kwargs = kwargs
        self._accepts_images = hasattr(owner, "image_processor")
        self._image_marker = str(getattr(owner, "image_token", ""))
        templates = [owner.chat_template, kwargs.get("chat_template")]
        if not any(templates):
            name = "processor" if self._accepts_images else "tokenizer"
            raise InputError(
                f"This model's {name} has no chat template. Pass plain texts, and leave out chat=True (--chat)."
            )
        # Jinja ignores variables that the template does not use, so a misspelled option would go unnoticed.
        for name in sorted(kwargs.keys() - {"chat_template", "sanitize_control_tokens"}):
            if not re.search(rf"\b{re.escape(name)}\b", str(templates).replace("\\n", " ")):
                raise InputError(
                    f"This model's chat template does not use {name!r}. Check its spelling, or leave it out of "
                    "chat_template_kwargs."
                )

    def apply(self, item: Any) -> str:
        """Return the item's templated text."""
        messages = self._messages(item)
        if messages is None:
            start = self._landmarks.start_token
            return item if item.lstrip().startswith(start) else start + item
        text: str = self._render(messages, tokenize=False)
        if isinstance(item, list):
            _check_nothing_is_dropped(messages, text)
        return text

    def encode(self, item: Any, **truncation: Any) -> Any:
        """Tokenize the templated item without adding further special tokens. The owner must be a tokenizer."""
        messages = self._messages(item)
        if messages is None:
            return self._owner(self.apply(item), add_special_tokens=False, verbose=False, **truncation)
        return self._render(
            messages, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}, **truncation
        )

    def place(self, item: Any, span: Span) -> Span:
        """Locate a span of the item in its templated text. A placeholder is used, since the template may trim text."""
        if isinstance(item, list):
            parts = [message["content"] for message in item]
        else:
            parts = [item] if isinstance(item, str) else list(item)
        span_text = message_text(parts[span.part])[span.start : span.stop]
        parts[span.part] = _with_placeholder(parts[span.part], span)
        if isinstance(item, list):
            altered: Any = [message | {"content": part} for message, part in zip(item, parts, strict=True)]
        else:
            altered = parts[0] if isinstance(item, str) else tuple(parts)
        before, *after = self.apply(altered).split(PLACEHOLDER)
        if len(after) != 1 or not self.apply(item).startswith(before + span_text):
            raise InputError(
                f"The chat template drops, repeats or rewrites the span {span_text[:40]!r}, so it cannot be located. "
                "Choose another span."
            )
        return Span(0, len(before), len(before) + len(span_text))

    def _messages(self, item: Any) -> Conversation | None:
        """Return the item as a conversation, or None for a text that is already templated."""
        if isinstance(item, str):
            return None if self._is_templated(item) else self._turns(item)
        if isinstance(item, list):
            return _drop_empty_reply(item)
        system, user = item
        if self._is_templated(system) or self._is_templated(user):
            raise InputError(
                f"One of the texts {system[:40]!r} and {user[:40]!r} is already in the chat template. "
                "Pass the system's message and the user's as plain texts, or the whole conversation as one text."
            )
        return self._turns(user, system)

    def _render(self, messages: Conversation, for_reply: bool = True, **options: Any) -> Any:
        """Apply the template. A final assistant message is a partial reply, which the model continues."""
        has_partial_reply = _is_assistant_message(messages[-1])
        try:
            return self._owner.apply_chat_template(
                [{key: value for key, value in message.items() if value is not None} for message in messages],
                add_generation_prompt=for_reply and not has_partial_reply,
                continue_final_message=has_partial_reply,
                **options,
                **self._kwargs,
            )
        except (TemplateError, ValueError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The chat template rejected a conversation with the roles {roles} ({error}). Check the roles' names "
                "and order, the form of each content (most templates expect a string), and any chat_template_kwargs."
            ) from error

    @cached_property
    def _landmarks(self) -> _Landmarks:
        tokenizer = self._owner.tokenizer if self._accepts_images else self._owner
        prompt = self._render(self._turns(PLACEHOLDER), tokenize=False)
        user_turn = self._render(self._turns(PLACEHOLDER), for_reply=False, tokenize=False)
        tokens = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens} - {self._image_marker}
        markers = [token for token in tokens if token.strip() and token in prompt]

        conversations = [prompt]
        with suppress(InputError):  # Some templates do not accept a system message.
            conversations.append(self._render(self._turns(PLACEHOLDER, PLACEHOLDER), tokenize=False))
        openings = [conversation.partition(PLACEHOLDER)[0] for conversation in conversations]
        if self._image_marker:  # The text may come before the image.
            openings = [opening.partition(self._image_marker)[0] for opening in openings]
        # Users who apply a template themselves often leave the start token for the tokenizer to add.
        start_token = tokenizer.bos_token if tokenizer.bos_token and prompt.startswith(tokenizer.bos_token) else ""
        openings += [opening.removeprefix(start_token) for opening in openings]
        # The text after the first marker can vary, as when the system message contains the date.
        openings += [marker for marker in markers if any(opening.startswith(marker) for opening in openings)]
        return _Landmarks(
            start_token,
            tuple(opening.strip() for opening in openings if opening.strip()),
            user_end=user_turn.rpartition(PLACEHOLDER)[2],
            assistant_start=prompt.rpartition(PLACEHOLDER)[2].strip(),
            markers=markers,
        )

    def _is_templated(self, text: str) -> bool:
        """Whether the text is already templated. A partly templated text is ambiguous, and raises an error."""
        landmarks = self._landmarks
        has_markers = any(marker in text for marker in landmarks.markers)
        has_opening = text.lstrip().startswith(landmarks.openings)
        has_reply_prompt = landmarks.assistant_start in text
        if has_reply_prompt and (has_opening if landmarks.openings else has_markers):
            return True
        ends_turn = bool(landmarks.user_end) and text.endswith(landmarks.user_end)
        if (has_markers and (has_opening or has_reply_prompt)) or (has_opening and ends_turn):
            raise InputError(
                f"The text {text[:60]!r} has part of the model's chat template. To use it as it is, leave out "
                "chat=True (--chat). Otherwise pass only the user's words, or a conversation that was templated "
                "with add_generation_prompt=True."
            )
        return False

    def _turns(self, user: str, system: str | None = None) -> Conversation:
        turns = [] if system is None else [{"role": "system", "content": self._content(system)}]
        content = self._content(user)
        has_image = bool(self._image_marker) and self._image_marker in user
        if self._accepts_images and not has_image:
            content = [{"type": "image"}, *content]
        return [*turns, {"role": "user", "content": content}]

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._accepts_images else text


def _is_assistant_message(message: Mapping[str, Any]) -> bool:
    return message["role"].strip().lower() == "assistant"


def _drop_empty_reply(messages: Conversation) -> Conversation:
    """Drop empty trailing assistant messages, which only request a reply."""
    last = messages[-1]
    if not _is_assistant_message(last) or message_text(last["content"]).strip():
        return messages
    if any(value for key, value in last.items() if key not in ("role", "content", "name")):
        raise InputError(
            "A conversation ends with an assistant message that has a tool call or reasoning, and no text to "
            "continue. Add the tool's result, or remove that message."
        )
    return _drop_empty_reply(messages[:-1])


def _check_nothing_is_dropped(messages: Conversation, templated: str) -> None:
    for message in messages:
        # Some templates leave out the reasoning of earlier replies on purpose.
        if message["role"] in ("assistant", "tool"):
            continue
        for text in message_texts(message["content"]):
            if text.strip() not in templated:
                raise InputError(
                    f"The chat template leaves out or rewrites the message of {message['role']!r}, {text[:40]!r}. "
                    "Use roles that it supports, such as system, user and assistant, in lower case."
                )


def _with_placeholder(content: Any, span: Span) -> Any:
    """Replace the span in a message's content by `PLACEHOLDER`. Offsets run across the parts of a list."""
    if isinstance(content, str):
        return content[: span.start] + PLACEHOLDER + content[span.stop :]
    parts = []
    for part in content:
        length = len(part["text"])
        parts.append(part | {"text": _with_placeholder(part["text"], span)} if 0 <= span.start < length else part)
        span = Span(span.part, span.start - length, span.stop - length)
    return parts
