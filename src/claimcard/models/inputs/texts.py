"""From texts and conversations to tokens, with each row's answers and spans."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from claimcard.core.errors import InputError
from claimcard.data.marks import Marks, answers_to
from claimcard.data.rows import Rows
from claimcard.models.inputs.chat import ChatTemplate
from claimcard.models.inputs.tokens import Tokens, answers_after, tokenize
from claimcard.models.inputs.truncation import Truncation, truncated, truncation_of
from claimcard.models.interface import Interface


def tokens_of_texts(interface: Interface, inputs: Rows, continued: bool, has_decoder: bool) -> list[Tokens]:
    tokenizer = interface.load_tokenizer()
    truncation = truncation_of(interface)
    template = None
    if interface.chat or inputs.kind == "conversation":
        template = ChatTemplate(tokenizer, interface.chat_template_kwargs)
    elif inputs.kind == "text pair" and continued and not has_decoder:
        raise InputError(
            "A causal language model reads one text, and two texts could be two prompts or one, with any separator "
            "between them. Join each row's two texts into one, as your deployment does. Or use chat=True (--chat), "
            "which reads them as the system's message and the user's. To generate from two prompts, pass a list."
        )

    rows = []
    for row, marks in enumerate(inputs.marks or [Marks()] * len(inputs)):
        spans = marks.spans
        if template:
            item = inputs.items[row]
            parts = [template.apply(item)]
            spans = {name: template.place(item, span) for name, span in spans.items()}
            encode = partial(template.encode, item)
        else:
            parts = inputs.parts(row)
            encode = partial(_encode, tokenizer, parts)
        encoding, is_cut = truncated(encode, truncation, is_pair=len(parts) == 2)

        if has_decoder:  # The answers go to the decoder, so the text does not affect how they are spelled.
            answers = answers_after(tokenizer, "", marks.answers or interface.answers)
            tokens = tokenize(tokenizer, encoding, is_cut, parts, (), spans, continued=False)
            rows.append(replace(tokens, answers=answers))
        else:
            own = answers_to(parts[-1], marks) if continued else marks.answers
            rows.append(tokenize(tokenizer, encoding, is_cut, parts, own or interface.answers, spans, continued))
    if truncation:
        _check_one_length(truncation, rows)
    return rows


def _encode(tokenizer: Any, parts: Sequence[str], **truncation: Any) -> Any:
    start_marker = getattr(tokenizer, "bos_token", None) or getattr(tokenizer, "cls_token", None)
    has_start = bool(start_marker and parts[0].startswith(start_marker))  # The user has applied a template.
    return tokenizer(
        *parts, return_special_tokens_mask=True, add_special_tokens=not has_start, verbose=False, **truncation
    )


def _check_one_length(truncation: Truncation, rows: Sequence[Tokens]) -> None:
    """No deployment cuts its longest texts to the saved length, and leaves others of more than that whole."""
    saved, limit = truncation.max_length, truncation.longest_whole
    if any(tokens.is_cut for tokens in rows) and any(len(tokens.ids) > saved for tokens in rows):
        raise InputError(
            f"Some texts are too long. The tokenizer was saved to truncate at {saved} tokens, and the model takes "
            f"{limit}. Say where your deployment cuts: truncate={saved} or truncate={limit} (--truncate)."
        )
