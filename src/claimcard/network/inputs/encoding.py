"""Grouping prepared inputs into batches, and building the arguments of each forward pass.

Rows of the same shape can always share a batch. Texts of different lengths share one only if the caller has verified
that padding is safe, and a separate pass would cost more than the padding. A causal model is padded on the left, so
that every row ends at the last position. Other models are padded on the right.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from claimcard.core.arrays import Ids, Indices, is_array
from claimcard.core.errors import InputError
from claimcard.data.datasets import TOKEN_TYPES, JoinedRow, collate_rows
from claimcard.data.rows import Rows
from claimcard.model.cache import key_of
from claimcard.network import huggingface
from claimcard.network.forward import Call, answer_tails, map_tensors
from claimcard.network.inputs.prepared import Prepared
from claimcard.network.tensors import first_tensor

HASH_CHUNK_ROWS = 4096

# The overhead of an extra pass, in tokens. A CPU rereads every weight, and an accelerator is left underused.
PASS_COST = {"cpu": 32}
DEFAULT_PASS_COST = 2048
FULL_BATCH_ROWS = 32  # To fill a batch up to this many rows, a text may be padded to twice its length.


def scoring_calls(encoded: Prepared, rows: Indices, untokenized: Call | None) -> list[Call]:
    """Build the calls for tokenized rows, or add answers to `untokenized`, the call for any other rows."""
    answers = [encoded.answers_of(row) for row in rows]

    def followed_by(tails: Indices) -> Call:
        if not encoded.decoder:
            if untokenized:
                return replace(untokenized, read_at_per_row=_answer_positions(encoded, untokenized))
            return _token_call(encoded, rows, tails)
        # An encoder-decoder's answer follows the decoder prompt rather than the input.
        call = untokenized or _token_call(encoded, rows, tails[:, :0])
        decoder_ids = np.hstack([np.tile(encoded.decoder, (len(rows), 1)), tails])
        kwargs = call.kwargs | {"decoder_input_ids": torch.tensor(decoder_ids, device=encoded.device)}
        return replace(call, kwargs=kwargs | {"use_cache": False}, read_at=-1 - tails.shape[1])

    if not encoded.has_long_answers:
        ids = np.array(answers, dtype=np.intp).reshape(len(rows), -1)  # [rows, answers]
        return [replace(followed_by(ids[:, :0]), answers=ids if ids.size else None)]
    if untokenized and not encoded.decoder:
        raise InputError("With a custom preprocess function, each answer must be one token. Shorten the answers.")

    # Teacher forcing: the model is given all but an answer's last token, and predicts each from those before.
    calls = []
    for answer_per_row in zip(*answers, strict=True):
        ids = _padded_answers(answer_per_row)
        calls.append(replace(followed_by(answer_tails(ids)), answers=ids, by_log_probability=True))
    return calls


def _answer_positions(encoded: Prepared, call: Call) -> Indices:
    """Return each row's answer position, counted from the end, in a batch that `preprocess` may have padded."""
    mask = call.kwargs.get("attention_mask")
    if encoded.is_masked_lm:
        ids = call.kwargs.get("input_ids", first_tensor(call.args))
        mask = None if ids is None else ids == encoded.interface.load_tokenizer().mask_token_id
        if not isinstance(mask, Tensor) or (mask.sum(1) != 1).any():
            raise InputError("Each input needs exactly one mask token, where the answers go. Check the preprocess.")
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return np.full(call.size, -1)
    return -1 - mask.bool().flip(1).int().argmax(1).cpu().numpy()


def _padded_answers(answers: tuple[Ids, ...]) -> Indices:
    longest = max(map(len, answers))
    return np.array([ids + (-1,) * (longest - len(ids)) for ids in answers], dtype=np.intp)


def token_values(encoded: Prepared, rows: Indices, tails: Indices) -> dict[str, Any]:
    """Return the model's arguments for these texts, with each text followed by its row of `tails`."""
    assert encoded.tokens is not None
    row_tokens = [encoded.tokens[row] for row in rows]
    lengths = encoded.lengths[rows]
    keys = [key for key in row_tokens[0].extras if not encoded.inputs.is_text or key in encoded.parameters]
    row_values = []
    for tokens in row_tokens:
        values = {key: torch.as_tensor(tokens.extras[key]) for key in keys}
        row_values.append({"input_ids": torch.tensor(tokens.ids)} | values)
    if np.ptp(lengths):
        row_values = [_pad_row(encoded, values, int(lengths.max())) for values in row_values]

    # Image patches are concatenated for a Hugging Face model, and otherwise keep the user's layout.
    was_joined = encoded.inputs.kind == "dict" and isinstance(encoded.inputs.items[rows[0]], JoinedRow)
    values = collate_rows(row_values, join_patches=was_joined or encoded.config is not None)
    for key, value in values.items():
        if key == "input_ids":
            values[key] = torch.cat([value, torch.from_numpy(tails)], 1)
        elif tails.size and value.shape == (len(rows), lengths.max()):
            # The tail repeats the last token's value, except that its token type is text even after an image.
            following = value[:, -1:] * 0 if key == TOKEN_TYPES else value[:, -1:]
            values[key] = torch.cat([value, following.expand(-1, tails.shape[1])], 1)
    if encoded.inputs.kind == "image and text":
        return encoded.images_with_texts.batch(encoded.inputs.batch(rows)) | values
    return values


def _pad_row(encoded: Prepared, values: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    ids = values["input_ids"]
    sides = (width - len(ids), 0) if encoded.pads_left else (0, width - len(ids))
    # Left padding repeats the row's first token, so that it does not affect a repetition penalty.
    filler = int(ids[0]) if encoded.pads_left else getattr(encoded.config, "pad_token_id", None) or 0
    padded = {}
    for key, value in ({"attention_mask": torch.ones_like(ids)} | values).items():
        padded[key] = torch.nn.functional.pad(value, sides, value=filler if key == "input_ids" else 0)
    return padded


def _token_call(encoded: Prepared, rows: Indices, tails: Indices) -> Call:
    values = token_values(encoded, rows, tails)
    length = values["input_ids"].shape[1]
    parameters = encoded.parameters
    if encoded.front(rows).any() and "position_ids" in parameters:
        values.setdefault("position_ids", (values["attention_mask"].cumsum(1) - 1).clamp_min(0))
    if encoded.inputs.kind in ("dict", "image and text") or "input_ids" in parameters:
        args, kwargs = encoded.arguments(values)
    else:  # A custom model's first argument may have any name.
        args = (values.pop("input_ids").to(encoded.device),)
        kwargs = map_tensors(encoded.place, values)

    read_at = None
    if encoded.is_masked_lm and encoded.has_answers:
        read_at = encoded.mask_at(rows[0]) - length
    elif encoded.continued:
        read_at = -1 - tails.shape[1]

    if encoded.config and "use_cache" in parameters:
        kwargs["use_cache"] = False
    # Skip unused logits, unless that would change the input scale of a quantised unembedding.
    reads_only_the_end = encoded.continued and not (encoded.decoder or encoded.scales_by_batch)
    head = None
    if encoded.config and reads_only_the_end and "logits_to_keep" in parameters:
        module = encoded.interface.module
        if huggingface.shares_keys_between_layers(module):
            # With `logits_to_keep`, such a model drops the other tokens from its last layers, which are sites too.
            head = huggingface.pretrained_part(module).get_output_embeddings()
        else:
            kwargs["logits_to_keep"] = 1 + tails.shape[1]
    return Call(len(rows), args, kwargs, length, read_at=read_at, head=head)


@dataclass(frozen=True, eq=False)
class Batch:
    """A batch of input rows. `items` are their indices within the requested rows."""

    items: Indices
    rows: Indices
    encoded: "Encoded"

    @cached_property
    def calls(self) -> list[Call]:
        return self.encoded.calls(self.rows)


class Encoded(Prepared):
    """Prepared inputs, with methods that group them into batches and calls."""

    def without_answers(self, inputs: Rows | None = None, pair: Indices | None = None) -> "Encoded":
        """Encode these or other inputs so that a language model's outputs are its logits for every token."""
        interface = replace(self.interface, answers=(), score=None, generate=None, judge=None)
        inputs = self.inputs if inputs is None else inputs
        marks = inputs.marks and [replace(row_marks, answers=()) for row_marks in inputs.marks]
        return Encoded(interface, replace(inputs, marks=marks), pair, reads_vocabulary=self.has_answers)

    def batches(self, rows: Indices, tokens_per_batch: int) -> Iterator[Batch]:
        return (self.batch(rows, items) for items in self.batched(rows, tokens_per_batch))

    def batch(self, rows: Indices, items: Indices) -> Batch:
        return Batch(items, rows[items], self)

    def batched(self, rows: Indices, tokens_per_batch: int, padded_tokens: int = 0) -> Iterator[Indices]:
        """Yield each batch's indices into `rows`, longest texts first. A non-text row counts as one token.

        With `padded_tokens`, small groups of different lengths share a padded batch of at most that many tokens.
        """
        lengths = self.lengths[rows]

        def max_batch_rows(length: int, tokens: int = tokens_per_batch) -> int:
            return 1 if self.one_at_a_time else self.max_rows or max(tokens // length, 1)

        def max_padded_rows(width: int) -> int:
            return max(max_batch_rows(width), min(max_batch_rows(width, padded_tokens), FULL_BATCH_ROWS))

        groups = _group_by_shape(self.shapes[rows], lengths)
        if padded_tokens:
            kinds = np.array([self.mask_position(row) for row in rows]) if self.is_masked_lm else 0 * lengths
            groups = _merge_groups(groups, lengths, kinds, max_padded_rows, self.device.type)
        for items in groups:
            is_padded = np.ptp(lengths[items]) > 0
            yield from split_into_batches(items, len(items) if is_padded else max_batch_rows(lengths[items[0]]))

    def calls(self, rows: Indices) -> list[Call]:
        """Build the calls that score these rows: one, or one per answer if any answer has several tokens."""
        untokenized = None if self.tokens else Call(len(rows), *self.arguments(self.prepare(rows)))
        if untokenized and not (self.has_answers or self.decoder):
            return [untokenized]
        return scoring_calls(self, rows, untokenized)

    def digests(self, rows: Indices) -> list[Hashable]:
        """Hash each row as the model receives it, after tokenization, preprocessing and casting."""
        is_plain_tensor = is_array(self.inputs.items) and not (self.interface.preprocess or self.tokens)
        if is_plain_tensor and len(rows):
            return list(Rows("tensor", self.place(self.prepare(rows))).digests())
        if self.inputs.kind == "table" and len(rows):
            return self._frame_digests(rows)
        digests: list[Hashable] = []
        for row in rows:
            call = self.calls(np.array([row]))[0]
            fed = map_tensors(_as_bytes, (call.args, call.kwargs))
            digests.append(key_of(tree_leaves(fed)))
        return digests

    def _frame_digests(self, rows: Indices) -> list[Hashable]:
        """Hash table rows in batches, since each `preprocess` call takes milliseconds however few rows it has."""
        digests: list[Hashable] = []
        for chunk in np.array_split(rows, math.ceil(len(rows) / (self.interface.batch_size or HASH_CHUNK_ROWS))):
            call = self.calls(chunk)[0]
            leaves = tree_leaves((call.args, call.kwargs))
            if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (len(chunk),) for leaf in leaves):
                return list(self.inputs.take(rows).digests())
            digests += zip(*(Rows("tensor", leaf).digests() for leaf in leaves), strict=True)
        return [b"".join(digest) if isinstance(digest, tuple) else digest for digest in digests]

    def prompts(self, rows: Indices) -> dict[str, Any]:
        """Return these rows as arguments for a language model's `generate`."""
        values = token_values(self, rows, np.zeros((len(rows), 0), dtype=np.intp))
        values.setdefault("attention_mask", torch.ones_like(values["input_ids"]))
        return map_tensors(self.place, values)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def _group_by_shape(shapes: Indices, lengths: Indices) -> list[Indices]:
    """Group row indices by shape, longest rows first."""
    order = np.argsort(shapes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
    return sorted(groups, key=lambda items: -lengths[items[0]])


def _merge_groups(
    groups: list[Indices], lengths: Indices, kinds: Indices, max_batch_rows: Callable[[int], int], device: str
) -> list[Indices]:
    """Merge small groups of similar length and equal `kinds`. `max_batch_rows` gives the batch size for a length."""
    pass_cost = PASS_COST.get(device, DEFAULT_PASS_COST)
    joined: list[Indices] = []
    latest_batch: dict[int, int] = {}  # For each kind, the index in `joined` of its latest batch.
    for items in groups:
        kind = int(kinds[items[0]])
        if kind in latest_batch:
            batch = joined[latest_batch[kind]]
            width = int(lengths[batch[0]])
            padding = width - lengths[items[0]]
            fits = len(batch) + len(items) <= max_batch_rows(width)
            is_cheap = padding * len(items) <= pass_cost
            fills_up = len(batch) + len(items) <= FULL_BATCH_ROWS and padding <= width / 2
            # Groups of equal length differ in some other shape, so they cannot be merged.
            if padding and fits and (is_cheap or fills_up):
                joined[latest_batch[kind]] = np.append(batch, items)
                continue
        latest_batch[kind] = len(joined)
        joined.append(items)
    return joined


def split_into_batches(items: Indices, max_size: int) -> Iterator[Indices]:
    yield from np.array_split(items, math.ceil(len(items) / max_size))
