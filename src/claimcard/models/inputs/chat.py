"""Putting texts in a chat template, once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from claimcard.core.errors import InputError
from claimcard.data.conversations import Conversation
from claimcard.data.marks import Span

# Stands for a message, to show what the template writes around it.
MESSAGE = "CLAIMCARDMESSAGE"


class ChatTemplate:
    """The template of a tokenizer, or of a processor of images and texts.

    A text is already in the template if it begins as a conversation does, and has the start of the assistant's turn.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._takes_images = hasattr(owner, "image_processor")
        if not owner.chat_template:
            name = "processor" if self._takes_images else "tokenizer"
            raise InputError(
                f"This model's {name} has no chat template. Pass plain texts, and leave out chat=True (--chat)."
            )
        tokenizer = owner.tokenizer if self._takes_images else owner
        self._image_marker = str(getattr(owner, "image_token", ""))

        prompt = self._render(MESSAGE)
        self._assistant_start = prompt.rpartition(MESSAGE)[2].strip()
        self._user_end = self._render(MESSAGE, for_reply=False).rpartition(MESSAGE)[2]
        markers = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens} - {self._image_marker}
        self._markers = [marker for marker in markers if marker.strip() and marker in prompt]

        conversations = [prompt]
        with suppress(InputError):  # Some templates take no system message.
            conversations.append(self._render(MESSAGE, system=MESSAGE))
        openings = [conversation.partition(MESSAGE)[0] for conversation in conversations]
        if self._image_marker:  # The text may come before the image.
            openings = [opening.partition(self._image_marker)[0] for opening in openings]
        # The start token is often left for the tokenizer to add.
        openings += [opening.removeprefix(tokenizer.bos_token or "") for opening in openings]
        # What follows the first marker can vary, as a date in the system message does.
        openings += [marker for marker in self._markers if any(opening.startswith(marker) for opening in openings)]
        self._openings = tuple(opening.strip() for opening in openings if opening.strip())

    def apply(self, item: Any) -> str:
        """A conversation, or a text as the user's turn unless it is in the template already. Two are (system, user)."""
        if isinstance(item, list):
            return self._conversation(item)
        if isinstance(item, str):
            return item if self._holds(item) else self._render(item)
        system, user = item
        if self._holds(system) or self._holds(user):
            raise InputError(
                f"One of the texts {system[:40]!r} and {user[:40]!r} is already in the chat template. "
                "Pass the system's message and the user's as plain texts, or the whole conversation as one text."
            )
        return self._render(user, system=system)

    def place(self, item: Any, span: Span) -> Span:
        """Where a piece of the item lies in its templated text. A stand-in shows that, whatever the template trims."""
        parts = [message["content"] for message in item] if isinstance(item, list) else _as_parts(item)
        text = parts[span.part]
        piece = text[span.start : span.stop]
        parts[span.part] = text[: span.start] + MESSAGE + text[span.stop :]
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

    def _conversation(self, messages: Conversation) -> str:
        """One that ends with the assistant's message has a reply under way, which the model goes on with."""
        is_started = messages[-1]["role"] == "assistant"
        if is_started and not messages[-1]["content"].strip():
            return self._conversation(messages[:-1])
        turns = [message | {"content": self._content(message["content"])} for message in messages]
        try:
            text: str = self._owner.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not is_started, continue_final_message=is_started
            )
        except (TemplateError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The chat template refused a conversation with the roles {roles} ({error}). Check their names and "
                "their order."
            ) from error
        for message in messages:
            # Some templates leave out the reasoning of earlier replies on purpose.
            if message["role"] not in ("assistant", "tool") and message["content"].strip() not in text:
                raise InputError(
                    f"The chat template leaves out or rewrites the message of {message['role']!r}, "
                    f"{message['content'][:40]!r}. Use the roles that it knows, such as system, user and assistant."
                )
        return text

    def _holds(self, text: str) -> bool:
        """Whether the text is in the template. One that has only part of it could be meant either way."""
        has_markers = any(marker in text for marker in self._markers)
        opens = text.lstrip().startswith(self._openings)
        asks_for_reply = self._assistant_start in text
        if asks_for_reply and (opens if self._openings else has_markers):
            return True
        ends_turn = bool(self._user_end) and text.endswith(self._user_end)
        if (has_markers and (opens or asks_for_reply)) or (opens and ends_turn):
            raise InputError(
                f"The text {text[:60]!r} has part of the model's chat template. To use it as it is, leave out "
                "chat=True (--chat). Otherwise pass only the user's words, or a conversation that was templated "
                "with add_generation_prompt=True."
            )
        return False

    def _render(self, user: str, system: str | None = None, for_reply: bool = True) -> str:
        turns = [] if system is None else [{"role": "system", "content": self._content(system)}]
        content = self._content(user)
        has_image = bool(self._image_marker) and self._image_marker in user
        if self._takes_images and not has_image:
            content = [{"type": "image"}, *content]
        turns.append({"role": "user", "content": content})
        try:
            return self._owner.apply_chat_template(turns, tokenize=False, add_generation_prompt=for_reply)
        except TemplateError as error:
            raise InputError(
                f"The chat template refused these texts ({error}). Pass one text for each example."
            ) from error

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._takes_images else text


def _as_parts(item: str | Sequence[str]) -> list[str]:
    return [item] if isinstance(item, str) else list(item)
