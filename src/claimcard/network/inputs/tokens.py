"""Tokenizing texts, conversations and answers, and aligning the tokens of two texts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Ids, Indices
from claimcard.core.errors import InputError
from claimcard.data.annotations import Marks, Span, answers_for_text, members_of
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface
from claimcard.network.inputs.chat import ChatTemplate
from claimcard.network.inputs.truncation import Truncation, encode_with_truncation, truncation_of


@dataclass(frozen=True)
class Tokens:
    """One input's tokens, without padding.

    Attributes:
        extras: The model's other arguments for that row.
        image_shape: The shape of the row's pixels, or empty without an image.
        spans: The start and exclusive end token of each named span.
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
    """Build `Tokens` from the encoding of a text or text pair. If `continued`, drop trailing special tokens."""
    # Answers that do not continue the text replace its mask token.
    mask = None if continued else getattr(tokenizer, "mask_token", None)
    text = next((part for part in parts if mask and mask in part), parts[-1])
    is_special = encoding.pop("special_tokens_mask", [0] * len(encoding["input_ids"]))
    if all(is_special):
        raise InputError(f"The text {text[:60]!r} has no tokens for this model. Add text, or remove the example.")
    if answers and not continued and (not mask or text.count(mask) != 1):
        raise InputError(f"The text {text[:60]!r} needs exactly one {mask}, where the answers go. Add it.")
    if answers and is_cut and mask and tokenizer.mask_token_id not in encoding["input_ids"]:
        raise InputError(f"Truncation removes the {mask} of the text {text[:60]!r}. Shorten the text.")

    end = len(is_special)
    if continued:
        end -= is_special[::-1].index(0)  # Drop the special tokens after the text's last token.
    ids = tuple(encoding.pop("input_ids")[:end])
    extras = {key: value[:end] for key, value in encoding.items()}
    token_spans = {name: _token_range(encoding, span, parts, is_cut) for name, span in spans.items()}
    return Tokens(ids, tokenize_answers(tokenizer, text, answers, mask), extras, spans=token_spans, is_cut=is_cut)


def _token_range(encoding: Any, span: Span, parts: Sequence[str], is_cut: bool) -> tuple[int, int]:
    """Return the range of tokens that overlap a span's characters."""
    if not getattr(encoding, "encodings", None):
        raise InputError(
            "This tokenizer does not report token offsets, so spans cannot be located. Load a fast tokenizer."
        )
    (fast_encoding,) = encoding.encodings
    inside = []
    for index, (part, (start, stop)) in enumerate(zip(fast_encoding.sequence_ids, fast_encoding.offsets, strict=True)):
        if part == span.part and start < span.stop and stop > span.start:
            inside.append(index)
    if not inside:
        span_text = parts[span.part][span.start : span.stop]
        if is_cut:
            raise InputError(
                f"Truncation removes the span {span_text[:40]!r}. Shorten the text, or remove the example."
            )
        raise InputError(f"The span {span_text[:40]!r} has no tokens for this model. Choose a longer span.")
    return inside[0], inside[-1] + 1


def special_ids(tokenizer: Any) -> set[int | None]:
    """Return the ids of the special tokens that mean pooling excludes."""
    special = set(getattr(tokenizer, "all_special_ids", ())) - {getattr(tokenizer, "unk_token_id", None)}
    return special | {getattr(tokenizer, "bos_token_id", None)}


def tokenize_answers(
    tokenizer: Any, text: str, answers: Sequence[str | int], mask: str | None = None
) -> tuple[Ids, ...]:
    """Tokenize each answer in the context of `text`. If `text` is empty, the answer is tokenized alone."""
    texts = [answer for answer in answers if isinstance(answer, str)]
    ids = dict(zip(texts, _answer_ids(tokenizer, text, texts, mask) if texts else (), strict=True))
    return tuple((answer,) if isinstance(answer, int) else ids[answer] for answer in answers)


def strip_padding(item: Any, answers: tuple[Ids, ...]) -> Tokens:
    """Build `Tokens` from an already tokenized row, removing the padding that its attention mask marks."""
    if not isinstance(item, Mapping):
        return Tokens(tuple(torch.as_tensor(item).tolist()), answers)
    extras = {key: torch.as_tensor(value) for key, value in item.items()}
    ids = extras.pop("input_ids")
    if "attention_mask" in extras:
        is_real = extras["attention_mask"].bool()
        for key, value in extras.items():
            if value.shape == ids.shape:  # One entry per token.
                extras[key] = value[is_real]
        ids = ids[is_real]
    image_shape = tuple(extras["pixel_values"].shape) if "pixel_values" in extras else ()
    return Tokens(tuple(ids.tolist()), answers, dict(extras), image_shape)


def _answer_ids(tokenizer: Any, text: str, answers: list[str], mask: str | None) -> Iterator[Ids]:
    """Yield each answer's token ids when it follows the text, or replaces the text's mask."""
    if mask:
        before = text[: text.index(mask)]
        # The space before the mask belongs to the answer's token.
        text = before.rstrip()
        answers = [before[len(text) :] + answer.strip() for answer in answers]
    encode = partial(tokenizer, add_special_tokens=False, verbose=False)
    prompt, *continued = encode([text, *(text + answer for answer in answers)])["input_ids"]
    for answer, combined in zip(answers, continued, strict=True):
        ids = tuple(combined[len(prompt) :]) if combined[: len(prompt)] == prompt else ()
        if not ids and text[-1:].isdigit() and answer[0].isdigit():
            # A number may be tokenized differently as a whole, but the model can only add to the prompt's tokens.
            alone = encode(answer)["input_ids"]
            ids = tuple(alone) if tokenizer.decode(prompt + alone) == tokenizer.decode(combined) else ()
        if not ids:
            raise InputError(
                f"The answer {answer!r} merges with the end of the text {text[-40:]!r}, so it has no tokens of its "
                f"own. Begin the answer with a space, as in {' ' + answer.strip()!r}, and end the text without one."
            )
        if tokenizer.unk_token_id in ids and tokenizer.unk_token not in answer:
            raise InputError(f"The answer {answer!r} is not in the model's vocabulary. Choose another.")
        if mask and len(ids) > 1:
            raise InputError(
                f"The answer {answer!r} is {len(ids)} tokens, and a mask holds one. Choose a shorter word."
            )
        yield ids


def common_affixes(members: Sequence[Ids]) -> tuple[int, int]:
    """Return the length of the members' common prefix, and of the common suffix of what remains."""

    def prefix_length(rows: Sequence[Ids]) -> int:
        columns = list(zip(*rows, strict=False))
        return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))

    start = prefix_length(members)
    return start, prefix_length([ids[start:][::-1] for ids in members])


def differing_spans(members: Sequence[Ids]) -> list[tuple[int, int]]:
    """Return each pair member's range from its first differing token to its last.

    If a member's range is empty, as with an inserted word, all ranges are extended by the next token, or by the
    previous one at the end of the text.
    """
    start, end = common_affixes(members)
    if any(len(ids) == start + end for ids in members):
        if end:
            end -= 1
        else:
            start -= 1
    return [(start, len(ids) - end) for ids in members]


def align(own: Ids, donor: Ids) -> Indices:
    """Return the index of the donor token that corresponds to each of a row's tokens.

    The common prefix is matched one to one. The rest is aligned from the end, and the donor's first differing token is
    repeated if the donor is shorter.
    """
    start, end = common_affixes([own, donor])
    start = min(start, len(own) - 1)
    index = np.arange(len(own))
    from_end = np.maximum(index + len(donor) - len(own), min(start, len(donor) - max(end, 1)))
    return np.where(index < start, index, from_end)


def tokenize_texts(interface: Interface, inputs: Rows, continued: bool, has_decoder: bool) -> list[Tokens]:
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
        encoding, is_cut = encode_with_truncation(encode, truncation, is_pair=len(parts) == 2)

        if has_decoder:  # The answers go to the decoder, so the text does not affect their tokenization.
            answers = tokenize_answers(tokenizer, "", members_of(marks.answers) or interface.answers)
            tokens = tokenize(tokenizer, encoding, is_cut, parts, (), spans, continued=False)
            rows.append(replace(tokens, answers=answers))
        else:
            row_answers = answers_for_text(parts[-1], marks) if continued else members_of(marks.answers)
            rows.append(
                tokenize(tokenizer, encoding, is_cut, parts, row_answers or interface.answers, spans, continued)
            )
    if truncation:
        _check_consistent_truncation(truncation, rows)
    return rows


def _encode(tokenizer: Any, parts: Sequence[str], **truncation: Any) -> Any:
    start_marker = getattr(tokenizer, "bos_token", None) or getattr(tokenizer, "cls_token", None)
    has_start = bool(start_marker and parts[0].startswith(start_marker))  # The user has applied a template.
    return tokenizer(
        *parts, return_special_tokens_mask=True, add_special_tokens=not has_start, verbose=False, **truncation
    )


def _check_consistent_truncation(truncation: Truncation, rows: Sequence[Tokens]) -> None:
    """Reject a mix of texts truncated to the saved length and longer intact texts, which no deployment produces."""
    saved, limit = truncation.max_length, truncation.max_untruncated
    if any(tokens.is_cut for tokens in rows) and any(len(tokens.ids) > saved for tokens in rows):
        raise InputError(
            f"Some texts are too long. The tokenizer was saved to truncate at {saved} tokens, and the model accepts "
            f"{limit}. Specify your deployment's limit: truncate={saved} or truncate={limit} (--truncate)."
        )
