"""Putting texts in a chat template, once, with the tokens that `apply_chat_template` gives."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from claimcard.core.errors import InputError, first_line
from claimcard.data.annotations import Span
from claimcard.data.items import Conversation, text_of, texts_of

# Stands for a message, to show what the template writes around it.
MESSAGE = "CLAIMCARDMESSAGE"
# The arguments of `apply_chat_template` that follow from the inputs and from other settings.
RESERVED = re.compile(
    r"conversation|messages|add_generation_prompt|continue_final_message|tokenize|padding|truncation|max_length"
    r"|return_\w+|(tokenizer|processor)_kwargs"
)


def checked_template_kwargs(given: Any) -> dict[str, Any]:
    """A copy, in which a tool that was given as a function is its JSON schema."""
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InputError(f"chat_template_kwargs is {given!r:.60}. Pass a dict, such as {{'enable_thinking': False}}.")
    for name in filter(RESERVED.fullmatch, given):
        raise InputError(
            f"chat_template_kwargs cannot set {name!r}. To cut texts, pass truncate=. To continue a reply, end the "
            "conversation with the assistant's message."
        )
    tools = given.get("tools")
    if not (isinstance(tools, list | tuple) and any(map(callable, tools))):
        return dict(given)
    from transformers.utils import get_json_schema

    try:
        return {**given, "tools": [get_json_schema(tool) if callable(tool) else tool for tool in tools]}
    except Exception as error:
        raise InputError(f"A tool has no JSON schema ({first_line(error)}). Pass its schema as a dict.") from error


class _Landmarks(NamedTuple):
    """What a template writes around a user's message."""

    start_token: str
    openings: tuple[str, ...]
    user_end: str
    assistant_start: str
    markers: list[str]


class ChatTemplate:
    """The template of a tokenizer, or of a processor of images and texts.

    An item is a conversation, a text as the user's turn, or two texts as (system, user). A text is already in the
    template if it begins as a conversation does, and has the start of the assistant's turn.
    """

    def __init__(self, owner: Any, kwargs: Mapping[str, Any]) -> None:
        self._owner = owner
        self._kwargs = kwargs
        self._takes_images = hasattr(owner, "image_processor")
        self._image_marker = str(getattr(owner, "image_token", ""))
        templates = [owner.chat_template, kwargs.get("chat_template")]
        if not any(templates):
            name = "processor" if self._takes_images else "tokenizer"
            raise InputError(
                f"This model's {name} has no chat template. Pass plain texts, and leave out chat=True (--chat)."
            )
        # Jinja ignores a variable that the template does not read, so a misspelled option would pass in silence.
        for name in sorted(kwargs.keys() - {"chat_template", "sanitize_control_tokens"}):
            if not re.search(rf"\b{re.escape(name)}\b", str(templates).replace("\\n", " ")):
                raise InputError(
                    f"This model's chat template does not use {name!r}. Check its spelling, or leave it out of "
                    "chat_template_kwargs."
                )

    def apply(self, item: Any) -> str:
        """The item's text in the template."""
        messages = self._messages(item)
        if messages is None:
            start = self._landmarks.start_token
            return item if item.lstrip().startswith(start) else start + item
        text: str = self._applied(messages, tokenize=False)
        if isinstance(item, list):
            _check_nothing_is_dropped(messages, text)
        return text

    def encode(self, item: Any, **truncation: Any) -> Any:
        """The item's tokens, from a tokenizer. None is added to those that the template writes."""
        messages = self._messages(item)
        if messages is None:
            return self._owner(self.apply(item), add_special_tokens=False, verbose=False, **truncation)
        return self._applied(
            messages, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}, **truncation
        )

    def place(self, item: Any, span: Span) -> Span:
        """Where a piece of the item lies in its templated text. A stand-in shows that, whatever the template trims."""
        if isinstance(item, list):
            parts = [message["content"] for message in item]
        else:
            parts = [item] if isinstance(item, str) else list(item)
        piece = text_of(parts[span.part])[span.start : span.stop]
        parts[span.part] = _with_stand_in(parts[span.part], span)
        if isinstance(item, list):
            altered: Any = [message | {"content": part} for message, part in zip(item, parts, strict=True)]
        else:
            altered = parts[0] if isinstance(item, str) else tuple(parts)
        before, *after = self.apply(altered).split(MESSAGE)
        if len(after) != 1 or not self.apply(item).startswith(before + piece):
            raise InputError(
                f"The chat template drops, repeats or rewrites the piece {piece[:40]!r}, so it has no one place. "
                "Choose another span."
            )
        return Span(0, len(before), len(before) + len(piece))

    def _messages(self, item: Any) -> Conversation | None:
        """The item as a conversation, or None for a text that is in the template already."""
        if isinstance(item, str):
            return None if self._holds(item) else self._turns(item)
        if isinstance(item, list):
            return _up_to_the_reply(item)
        system, user = item
        if self._holds(system) or self._holds(user):
            raise InputError(
                f"One of the texts {system[:40]!r} and {user[:40]!r} is already in the chat template. "
                "Pass the system's message and the user's as plain texts, or the whole conversation as one text."
            )
        return self._turns(user, system)

    def _applied(self, messages: Conversation, for_reply: bool = True, **options: Any) -> Any:
        """A conversation that ends with the assistant's message has a reply under way, which the model continues."""
        is_started = _is_the_assistants(messages[-1])
        try:
            return self._owner.apply_chat_template(
                [{key: value for key, value in message.items() if value is not None} for message in messages],
                add_generation_prompt=for_reply and not is_started,
                continue_final_message=is_started,
                **options,
                **self._kwargs,
            )
        except (TemplateError, ValueError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The chat template refused a conversation with the roles {roles} ({error}). Check their names and "
                "order, that each content has the form that the template takes (most take one text), and any "
                "chat_template_kwargs."
            ) from error

    @cached_property
    def _landmarks(self) -> _Landmarks:
        tokenizer = self._owner.tokenizer if self._takes_images else self._owner
        prompt = self._applied(self._turns(MESSAGE), tokenize=False)
        user_turn = self._applied(self._turns(MESSAGE), for_reply=False, tokenize=False)
        tokens = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens} - {self._image_marker}
        markers = [token for token in tokens if token.strip() and token in prompt]

        conversations = [prompt]
        with suppress(InputError):  # Some templates take no system message.
            conversations.append(self._applied(self._turns(MESSAGE, MESSAGE), tokenize=False))
        openings = [conversation.partition(MESSAGE)[0] for conversation in conversations]
        if self._image_marker:  # The text may come before the image.
            openings = [opening.partition(self._image_marker)[0] for opening in openings]
        # Users who apply a template themselves often leave the start token for the tokenizer to add.
        start_token = tokenizer.bos_token if tokenizer.bos_token and prompt.startswith(tokenizer.bos_token) else ""
        openings += [opening.removeprefix(start_token) for opening in openings]
        # What follows the first marker can vary, as a date in the system message does.
        openings += [marker for marker in markers if any(opening.startswith(marker) for opening in openings)]
        return _Landmarks(
            start_token,
            tuple(opening.strip() for opening in openings if opening.strip()),
            user_end=user_turn.rpartition(MESSAGE)[2],
            assistant_start=prompt.rpartition(MESSAGE)[2].strip(),
            markers=markers,
        )

    def _holds(self, text: str) -> bool:
        """Whether the text is in the template. One that has only part of it could be meant either way."""
        known = self._landmarks
        has_markers = any(marker in text for marker in known.markers)
        opens = text.lstrip().startswith(known.openings)
        asks_for_reply = known.assistant_start in text
        if asks_for_reply and (opens if known.openings else has_markers):
            return True
        ends_turn = bool(known.user_end) and text.endswith(known.user_end)
        if (has_markers and (opens or asks_for_reply)) or (opens and ends_turn):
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
        if self._takes_images and not has_image:
            content = [{"type": "image"}, *content]
        return [*turns, {"role": "user", "content": content}]

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._takes_images else text


def _is_the_assistants(message: Mapping[str, Any]) -> bool:
    return message["role"].strip().lower() == "assistant"


def _up_to_the_reply(messages: Conversation) -> Conversation:
    """An empty last message of the assistant's only asks for its reply."""
    last = messages[-1]
    if not _is_the_assistants(last) or text_of(last["content"]).strip():
        return messages
    if any(value for key, value in last.items() if key not in ("role", "content", "name")):
        raise InputError(
            "A conversation ends with an assistant's message that has a tool call or reasoning, and no text to "
            "continue. Add the tool's result, or remove that message."
        )
    return _up_to_the_reply(messages[:-1])


def _check_nothing_is_dropped(messages: Conversation, templated: str) -> None:
    for message in messages:
        # Some templates leave out the reasoning of earlier replies on purpose.
        if message["role"] in ("assistant", "tool"):
            continue
        for text in texts_of(message["content"]):
            if text.strip() not in templated:
                raise InputError(
                    f"The chat template leaves out or rewrites the message of {message['role']!r}, {text[:40]!r}. "
                    "Use the roles that it knows, such as system, user and assistant, in lower case."
                )


def _with_stand_in(content: Any, span: Span) -> Any:
    """A message's content with `MESSAGE` in place of the span, whose characters count on through a list of parts."""
    if isinstance(content, str):
        return content[: span.start] + MESSAGE + content[span.stop :]
    parts = []
    for part in content:
        length = len(part["text"])
        parts.append(part | {"text": _with_stand_in(part["text"], span)} if 0 <= span.start < length else part)
        span = Span(span.part, span.start - length, span.stop - length)
    return parts
