"""The arguments of a pass over some rows of tokens.

Shorter rows are padded: in front for a causal model, so that every row ends at the last position, and otherwise behind.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Ids, Indices
from claimcard.core.errors import InputError
from claimcard.core.layout import first_tensor
from claimcard.data.dicts import TOKEN_TYPES, JoinedRow, batch_of
from claimcard.models import huggingface
from claimcard.models.calling import Call, map_tensors
from claimcard.models.inputs.prepared import Prepared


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
