"""Prepared inputs, cut into batches and passes. Texts are padded only where the caller allows it, having checked."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from claimcard.core.arrays import Ids, Indices, is_array
from claimcard.core.errors import InputError
from claimcard.data.datasets import TOKEN_TYPES, JoinedRow, batch_of
from claimcard.data.rows import Rows
from claimcard.model.cache import key_of
from claimcard.network import huggingface
from claimcard.network.forward import Call, map_tensors
from claimcard.network.inputs.prepared import Prepared
from claimcard.network.tensors import first_tensor

# MERGED: The arguments of a pass over some rows of tokens.
# MERGED: Shorter rows are padded: in front for a causal model, so that every row ends at the last position, and otherwise behind.


def scoring_calls(encoded: Prepared, rows: Indices, untokenized: Call | None) -> list[Call]:
    """One pass, or one for each answer if some answer has several tokens."""
    answers = [encoded.answers_of(row) for row in rows]

    def followed_by(tails: Indices) -> Call:
        if not encoded.decoder:
            if untokenized:
                return replace(untokenized, read_each=_answer_positions(encoded, untokenized))
            return _token_call(encoded, rows, tails)
        # An encoder-decoder's answer follows the decoder's prompt, and not the input.
        call = untokenized or _token_call(encoded, rows, tails[:, :0])
        decoder_ids = np.hstack([np.tile(encoded.decoder, (len(rows), 1)), tails])
        kwargs = call.kwargs | {"decoder_input_ids": torch.tensor(decoder_ids, device=encoded.device)}
        return replace(call, kwargs=kwargs | {"use_cache": False}, read_at=-1 - tails.shape[1])

    if not encoded.has_long_answers:
        ids = np.array(answers, dtype=np.intp).reshape(len(rows), -1)  # [rows, answers]
        return [replace(followed_by(ids[:, :0]), answers=ids if ids.size else None)]
    if untokenized and not encoded.decoder:
        raise InputError("With a preprocess function of your own, each answer must be one token. Shorten them.")

    # Teacher forcing: the model is given all but an answer's last token, and predicts each from those before.
    calls = []
    for each_rows in zip(*answers, strict=True):
        ids = _padded_answers(each_rows)
        # What follows a shorter answer is never read, so any token will do there.
        tails = np.where(ids < 0, ids[:, :1], ids)[:, :-1]
        calls.append(replace(followed_by(tails), answers=ids, by_log_probability=True))
    return calls


def _answer_positions(encoded: Prepared, call: Call) -> Indices:
    """Where the answers go, counted from the end, in a batch that the user's `preprocess` made and may have padded."""
    marked = call.kwargs.get("attention_mask")
    if encoded.is_masked_lm:
        ids = call.kwargs.get("input_ids", first_tensor(call.args))
        marked = None if ids is None else ids == encoded.interface.load_tokenizer().mask_token_id
        if not isinstance(marked, Tensor) or (marked.sum(1) != 1).any():
            raise InputError("Each input needs exactly one mask token, where the answers go. Check the preprocess.")
    if not (isinstance(marked, Tensor) and marked.ndim == 2):
        return np.full(call.size, -1)
    return -1 - marked.bool().flip(1).int().argmax(1).cpu().numpy()


def _padded_answers(answers: tuple[Ids, ...]) -> Indices:
    longest = max(map(len, answers))
    return np.array([ids + (-1,) * (longest - len(ids)) for ids in answers], dtype=np.intp)


def token_values(encoded: Prepared, rows: Indices, tails: Indices) -> dict[str, Any]:
    """The texts, each followed by its row of `tails`, and the model's other arguments for them."""
    assert encoded.tokens is not None
    taken = [encoded.tokens[row] for row in rows]
    lengths = encoded.lengths[rows]
    keys = [key for key in taken[0].extras if not encoded.inputs.is_text or key in encoded.parameters]
    each_row = []
    for tokens in taken:
        values = {key: torch.as_tensor(tokens.extras[key]) for key in keys}
        each_row.append({"input_ids": torch.tensor(tokens.ids)} | values)
    if np.ptp(lengths):
        each_row = [_padded(encoded, values, int(lengths.max())) for values in each_row]

    # Images' patches are joined for a Hugging Face model, and otherwise stay as the user gave them.
    came_joined = encoded.inputs.kind == "dict" and isinstance(encoded.inputs.items[rows[0]], JoinedRow)
    values = batch_of(each_row, join_patches=came_joined or encoded.config is not None)
    for key, value in values.items():
        if key == "input_ids":
            values[key] = torch.cat([value, torch.from_numpy(tails)], 1)
        elif tails.size and value.shape == (len(rows), lengths.max()):
            # The tail is like the last token, except that it is text even after an image.
            following = value[:, -1:] * 0 if key == TOKEN_TYPES else value[:, -1:]
            values[key] = torch.cat([value, following.expand(-1, tails.shape[1])], 1)
    if encoded.inputs.kind == "image and text":
        return encoded.images_with_texts.batch(encoded.inputs.batch(rows)) | values
    return values


def _padded(encoded: Prepared, values: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    ids = values["input_ids"]
    sides = (width - len(ids), 0) if encoded.pads_in_front else (0, width - len(ids))
    # A causal model's padding repeats the row's first token, which a penalty on repetition has met already.
    filler = int(ids[0]) if encoded.pads_in_front else getattr(encoded.config, "pad_token_id", None) or 0
    padded = {}
    for key, value in ({"attention_mask": torch.ones_like(ids)} | values).items():
        padded[key] = torch.nn.functional.pad(value, sides, value=filler if key == "input_ids" else 0)
    return padded


def _token_call(encoded: Prepared, rows: Indices, tails: Indices) -> Call:
    values = token_values(encoded, rows, tails)
    length = values["input_ids"].shape[1]
    takes = encoded.parameters
    if encoded.front(rows).any() and "position_ids" in takes:
        values.setdefault("position_ids", (values["attention_mask"].cumsum(1) - 1).clamp_min(0))
    if encoded.inputs.kind in ("dict", "image and text") or "input_ids" in takes:
        args, kwargs = encoded.arguments(values)
    else:  # A custom model may call its first argument anything.
        args = (values.pop("input_ids").to(encoded.device),)
        kwargs = map_tensors(encoded.place, values)

    read_at = None
    if encoded.is_masked_lm and encoded.has_answers:
        read_at = encoded.mask_at(rows[0]) - length
    elif encoded.continued:
        read_at = -1 - tails.shape[1]

    if encoded.config and "use_cache" in takes:
        kwargs["use_cache"] = False
    # Logits that nobody reads are skipped, unless that would change the scale of a quantised unembedding's input.
    reads_only_the_end = encoded.continued and not (encoded.decoder or encoded.scales_by_batch)
    head = None
    if encoded.config and reads_only_the_end and "logits_to_keep" in takes:
        module = encoded.interface.module
        if huggingface.shares_keys_between_layers(module):
            # Told what to keep, such a model drops the other tokens from its last layers, and they are sites too.
            head = huggingface.pretrained_part(module).get_output_embeddings()
        else:
            kwargs["logits_to_keep"] = 1 + tails.shape[1]
    return Call(len(rows), args, kwargs, length, read_at=read_at, head=head)


ROWS_HASHED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of the inputs. `items` are their places among the rows that were asked for."""

    items: Indices
    rows: Indices
    calls: list[Call]


class Encoded(Prepared):
    """Adds how rows go into the model together."""

    def batches(self, rows: Indices, tokens_per_batch: int) -> Iterator[Batch]:
        return (self.batch(rows, items) for items in self.batched(rows, tokens_per_batch))

    def batch(self, rows: Indices, items: Indices) -> Batch:
        return Batch(items, rows[items], self.calls(rows[items]))

    def batched(self, rows: Indices, tokens_per_batch: int, padded_tokens: int = 0) -> Iterator[Indices]:
        """Each batch's places among the rows, the longest texts first. A row that is no text counts as one token.

        With `padded_tokens`, few texts of each length share a padded batch of at most so many tokens.
        """
        lengths = self.lengths[rows]

        def most_rows(length: int, tokens: int = tokens_per_batch) -> int:
            return 1 if self.one_at_a_time else self.most_rows or max(tokens // length, 1)

        def most_padded(width: int) -> int:
            return max(most_rows(width), min(most_rows(width, padded_tokens), FULL_BATCH))

        groups = by_shape(self.shapes[rows], lengths)
        if padded_tokens:
            kinds = np.array([self.mask_place(row) for row in rows]) if self.is_masked_lm else 0 * lengths
            groups = merged(groups, lengths, kinds, most_padded, self.device.type)
        for items in groups:
            is_padded = np.ptp(lengths[items]) > 0
            yield from in_equal_parts(items, len(items) if is_padded else most_rows(lengths[items[0]]))

    def calls(self, rows: Indices) -> list[Call]:
        """The passes that score these rows: one, or one for each answer if some answer has several tokens."""
        untokenized = None if self.tokens else Call(len(rows), *self.arguments(self.prepare(rows)))
        if untokenized and not (self.has_answers or self.decoder):
            return [untokenized]
        return scoring_calls(self, rows, untokenized)

    def digests(self, rows: Indices) -> list[Hashable]:
        """A hash of what the model is fed for each row: after the tokenizer, any preprocessing, and the cast."""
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
        """A call of `preprocess` on a frame takes milliseconds however short it is, so rows go through it together."""
        digests: list[Hashable] = []
        for part in np.array_split(rows, math.ceil(len(rows) / (self.interface.batch_size or ROWS_HASHED_AT_ONCE))):
            call = self.calls(part)[0]
            leaves = tree_leaves((call.args, call.kwargs))
            if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (len(part),) for leaf in leaves):
                return list(self.inputs.take(rows).digests())
            digests += zip(*(Rows("tensor", leaf).digests() for leaf in leaves), strict=True)
        return [b"".join(each) if isinstance(each, tuple) else each for each in digests]

    def prompts(self, rows: Indices) -> dict[str, Any]:
        """These rows, as the arguments of a language model's `generate`."""
        values = token_values(self, rows, np.zeros((len(rows), 0), dtype=np.intp))
        values.setdefault("attention_mask", torch.ones_like(values["input_ids"]))
        return map_tensors(self.place, values)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


# MERGED: Which rows share a pass.
# MERGED: Rows of one shape always may. Texts of different lengths may too where padding is allowed, and do wherever a pass of
# MERGED: their own would cost more than the padding.


# What one more pass costs, in tokens: on a CPU it reads every weight, and on an accelerator it leaves it idle.
PASS_COST = {"cpu": 32}
PASS_COST_ELSEWHERE = 2048
FULL_BATCH = 32  # Rows. Fewer than this are padded to up to twice their length.


def by_shape(shapes: Indices, lengths: Indices) -> list[Indices]:
    """The places of the rows of each shape, the longest first."""
    order = np.argsort(shapes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(shapes[order])) + 1)
    return sorted(groups, key=lambda items: -lengths[items[0]])


def merged(
    groups: list[Indices], lengths: Indices, kinds: Indices, most_rows: Callable[[int], int], device: str
) -> list[Indices]:
    """Join small groups of neighbouring lengths. `most_rows` is how many of a length fit, and `kinds` must agree."""
    pass_cost = PASS_COST.get(device, PASS_COST_ELSEWHERE)
    joined: list[Indices] = []
    filling: dict[int, int] = {}  # For each kind, the place in `joined` of its latest batch.
    for items in groups:
        kind = int(kinds[items[0]])
        if kind in filling:
            batch = joined[filling[kind]]
            width = int(lengths[batch[0]])
            padding = width - lengths[items[0]]
            fits = len(batch) + len(items) <= most_rows(width)
            is_cheap = padding * len(items) <= pass_cost
            fills_up = len(batch) + len(items) <= FULL_BATCH and padding <= width / 2
            if padding and fits and (is_cheap or fills_up):  # Without any, the two differ in some other shape.
                joined[filling[kind]] = np.append(batch, items)
                continue
        filling[kind] = len(joined)
        joined.append(items)
    return joined


def in_equal_parts(items: Indices, most: int) -> Iterator[Indices]:
    yield from np.array_split(items, math.ceil(len(items) / most))
