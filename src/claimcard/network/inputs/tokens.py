"""Texts and answers as tokens, and which tokens correspond between two texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Ids, Indices
from claimcard.core.errors import InputError
from claimcard.data.annotations import Marks, Span, answers_to
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface
from claimcard.network.inputs.chat import ChatTemplate
from claimcard.network.inputs.truncation import Truncation, truncated, truncation_of


@dataclass(frozen=True)
class Tokens:
    """One input's tokens, without padding.

    Attributes:
        extras: The model's other arguments for that row.
        image_shape: The shape of the row's pixels, or empty without an image.
        spans: The first token of each named piece, and the one after its last.
        is_cut: Whether the text was truncated.
    """

    ids: Ids
    answers: tuple[Ids, ...] = ()
    extras: dict[str, Tensor | list[int]] = field(default_factory=dict)
    image_shape: tuple[int, ...] = ()
    spans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    is_cut: bool = False


def tokenize(
    tokenizer: Any,
    encoding: Any,
    is_cut: bool,
    parts: Sequence[str],
    answers: Sequence[str | int],
    spans: Mapping[str, Span],
    continued: bool,
) -> Tokens:
    """From a text's or a pair's encoding. If the answers will follow (`continued`), an end marker is left off."""
    # Answers that do not follow the text stand in for its mask token.
    mask = None if continued else getattr(tokenizer, "mask_token", None)
    answered = next((part for part in parts if mask and mask in part), parts[-1])
    is_added = encoding.pop("special_tokens_mask", [0] * len(encoding["input_ids"]))
    if all(is_added):
        raise InputError(f"The text {answered[:60]!r} has no tokens for this model. Fill it in, or remove the example.")
    if answers and not continued and (not mask or answered.count(mask) != 1):
        raise InputError(f"The text {answered[:60]!r} needs exactly one {mask}, where the answers go. Add it.")
    if answers and is_cut and mask and tokenizer.mask_token_id not in encoding["input_ids"]:
        raise InputError(f"Truncation removes the {mask} of the text {answered[:60]!r}. Shorten the text.")

    end = len(is_added)
    if continued:
        end -= is_added[::-1].index(0)  # The markers after the text's own last token.
    ids = tuple(encoding.pop("input_ids")[:end])
    extras = {key: value[:end] for key, value in encoding.items()}
    token_spans = {name: _tokens_in(encoding, span, parts, is_cut) for name, span in spans.items()}
    return Tokens(ids, answers_after(tokenizer, answered, answers, mask), extras, spans=token_spans, is_cut=is_cut)


def _tokens_in(encoding: Any, span: Span, parts: Sequence[str], is_cut: bool) -> tuple[int, int]:
    """The range of the tokens that have any of a span's characters."""
    if not getattr(encoding, "encodings", None):
        raise InputError("This tokenizer does not tell where its tokens lie, so it has no spans. Load a fast one.")
    (made,) = encoding.encodings
    inside = []
    for index, (part, (start, stop)) in enumerate(zip(made.sequence_ids, made.offsets, strict=True)):
        if part == span.part and start < span.stop and stop > span.start:
            inside.append(index)
    if not inside:
        piece = parts[span.part][span.start : span.stop]
        if is_cut:
            raise InputError(f"Truncation removes the span {piece[:40]!r}. Shorten the text, or remove the example.")
        raise InputError(f"The span {piece[:40]!r} has no tokens for this model. Choose a longer piece.")
    return inside[0], inside[-1] + 1


def special_ids(tokenizer: Any) -> set[int | None]:
    """The markers that a mean over a text leaves out."""
    special = set(getattr(tokenizer, "all_special_ids", ())) - {getattr(tokenizer, "unk_token_id", None)}
    return special | {getattr(tokenizer, "bos_token_id", None)}


def answers_after(tokenizer: Any, text: str, answers: Sequence[str | int], mask: str | None = None) -> tuple[Ids, ...]:
    """Each answer's tokens. After an empty text, they are those of the answer alone."""
    return tuple(
        (answer,) if isinstance(answer, int) else _answer_ids(tokenizer, text, answer, mask) for answer in answers
    )


def unpadded(item: Any, answers: tuple[Ids, ...]) -> Tokens:
    """A row that came already tokenized, less the padding that its attention mask marks."""
    if not isinstance(item, Mapping):
        return Tokens(tuple(torch.as_tensor(item).tolist()), answers)
    extras = {key: torch.as_tensor(value) for key, value in item.items()}
    ids = extras.pop("input_ids")
    if "attention_mask" in extras:
        is_real = extras["attention_mask"].bool()
        for key, value in extras.items():
            if value.shape == ids.shape:  # It has an entry for each token.
                extras[key] = value[is_real]
        ids = ids[is_real]
    image_shape = tuple(extras["pixel_values"].shape) if "pixel_values" in extras else ()
    return Tokens(tuple(ids.tolist()), answers, dict(extras), image_shape)


def _answer_ids(tokenizer: Any, text: str, answer: str, mask: str | None) -> Ids:
    """The answer's tokens as they come out after this text, or in place of its mask."""
    if mask:
        before = text[: text.index(mask)]
        # The space before the mask belongs to the answer's token.
        text = before.rstrip()
        answer = before[len(text) :] + answer.strip()
    prompt, whole = tokenizer([text, text + answer], add_special_tokens=False, verbose=False)["input_ids"]
    ids = tuple(whole[len(prompt) :])
    if whole[: len(prompt)] != prompt or not ids:
        raise InputError(
            f"The answer {answer!r} merges with the end of the text {text[-40:]!r}, so it has no tokens of its own. "
            f"Begin the answer with a space, as in {' ' + answer.strip()!r}, and end the text without one."
        )
    if tokenizer.unk_token_id in ids and tokenizer.unk_token not in answer:
        raise InputError(f"The answer {answer!r} is not in the model's vocabulary. Choose another.")
    if mask and len(ids) > 1:
        raise InputError(f"The answer {answer!r} is {len(ids)} tokens, and a mask holds one. Choose a shorter word.")
    return ids


def shared_ends(members: Sequence[Ids]) -> tuple[int, int]:
    """How many tokens all the members share at the start, and then how many of the rest at the end."""

    def shared(rows: Sequence[Ids]) -> int:
        columns = list(zip(*rows, strict=False))
        return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))

    start = shared(members)
    return start, shared([ids[start:][::-1] for ids in members])


def differing_spans(members: Sequence[Ids]) -> list[tuple[int, int]]:
    """For each member of a pair, its own range from the first differing token to the last.

    Where one member has nothing in that range, as with an inserted word, all take in the next token, or the previous
    one at the end of the text.
    """
    start, end = shared_ends(members)
    if any(len(ids) == start + end for ids in members):
        if end:
            end -= 1
        else:
            start -= 1
    return [(start, len(ids) - end) for ids in members]


def align(own: Ids, donor: Ids) -> Indices:
    """For each of a row's tokens, the donor's token that stands for it.

    The shared start matches one to one. The rest matches from the end, and the donor's first differing token is
    repeated if it runs short.
    """
    start, end = shared_ends([own, donor])
    start = min(start, len(own) - 1)
    index = np.arange(len(own))
    from_end = np.maximum(index + len(donor) - len(own), min(start, len(donor) - max(end, 1)))
    return np.where(index < start, index, from_end)


# MERGED: From texts and conversations to tokens, with each row's answers and spans.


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
