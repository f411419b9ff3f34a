"""Inputs made ready for one model, and cut into batches.

A batch holds rows of one length or shape, so nothing is ever padded. No padding side, mask or position id can then
change a result, and a model needs no support for padding.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from claimcard.core.arrays import Ids, Indices
from claimcard.core.errors import InputError
from claimcard.core.journal import key_of
from claimcard.data.dicts import TOKEN_TYPES, batch_of
from claimcard.data.images import open_image
from claimcard.data.inputs import Inputs
from claimcard.data.tabular import is_frame
from claimcard.models import huggingface
from claimcard.models.borrowing import placement, quantises_by_batch
from claimcard.models.calling import Call, Interface, blamed_on_the_user, map_tensors
from claimcard.models.inputs import images as pictures, non_text
from claimcard.models.inputs.accepting import check_tokens, interface_for
from claimcard.models.inputs.chat import ChatTemplate
from claimcard.models.inputs.tokens import Tokens, answers_after, differing_spans, special_ids, tokenize, unpadded
from claimcard.models.inputs.whole_numbers import Casts, cast, choose_casts

ROWS_HASHED_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of the inputs. `items` are their places among the rows that were asked for."""

    items: Indices
    rows: Indices
    calls: list[Call]


class Encoded:
    """Inputs as one model takes them.

    Attributes:
        continued: Whether the model is scored on what it would write next.
        decoder: The tokens that an encoder-decoder's answers follow.
        interface: The subject's, or a copy of it with the `preprocess` that these inputs need.
        non_text_paths: The modules whose positions are never the text's tokens.
        virtual: The number of tokens that a PEFT adapter puts before the text.
    """

    def __init__(self, interface: Interface, inputs: Inputs, pair: Indices | None = None) -> None:
        self.interface = interface_for(interface, inputs)
        self.inputs = inputs
        self.pair = pair
        module = interface.module
        self.device, self.dtype = placement(module)
        self._parameters = huggingface.parameters_of(module)
        self._config = huggingface.config_of(module)

        # What kind of model this is decides where its answers are read.
        self._is_masked_lm = huggingface.is_masked_lm(module)
        self._matches_texts = huggingface.matches_images_to_texts(module)
        self.decoder = huggingface.decoder_prompt(module)
        self.decoder_paths = huggingface.decoder_paths(module) if self.decoder else set()
        writes = bool(interface.answers or self.decoder or huggingface.is_causal_lm(module))
        self.continued = writes and not (self._is_masked_lm or self._matches_texts)
        self.virtual = non_text.virtual_tokens(module)
        self.non_text_paths = non_text.non_text_paths(module)

        # A decoder's classification head refuses batches when it has no padding id.
        classifies = type(huggingface.pretrained_part(module)).__name__.endswith("ForSequenceClassification")
        refuses_batches = classifies and getattr(self._config, "pad_token_id", 0) is None
        self._scales_by_batch = quantises_by_batch(module)
        self.one_at_a_time = interface.batch_size == 1 or self._scales_by_batch or refuses_batches

        self._casts: Casts = {}
        self._find_casts()
        self.tokens = self._tokenize()
        self.longest = 1
        if self.tokens is not None:
            tokenizer = None if inputs.kind in ("tensor", "dict") else self.tokenizer
            check_tokens(module, tokenizer, inputs, self.tokens)
            self.longest = max(len(tokens.ids) for tokens in self.tokens)
        self.shapes = self._number_shapes()

    def __len__(self) -> int:
        return len(self.inputs)

    def length(self, row: int) -> int:
        """A row's number of tokens, or 1 if it is no text."""
        return len(self.tokens[row].ids) if self.tokens else 1

    def batches(self, rows: Indices, tokens_per_batch: int) -> Iterator[Batch]:
        return (self.batch(rows, items) for items in self.batched(rows, tokens_per_batch))

    def batch(self, rows: Indices, items: Indices) -> Batch:
        return Batch(items, rows[items], self.calls(rows[items]))

    def batched(self, rows: Indices, tokens_per_batch: int) -> Iterator[Indices]:
        """Each batch's places among the rows, the longest texts first. A row that is no text counts as one token."""
        order = np.argsort(self.shapes[rows], kind="stable")
        shape_changes = np.flatnonzero(np.diff(self.shapes[rows][order])) + 1
        groups = np.split(order, shape_changes)
        for items in sorted(groups, key=lambda items: -self.length(rows[items[0]])):
            if self.one_at_a_time:
                size = 1
            else:
                size = self.interface.batch_size or max(tokens_per_batch // self.length(rows[items[0]]), 1)
            yield from np.array_split(items, math.ceil(len(items) / size))

    def calls(self, rows: Indices) -> list[Call]:
        """The passes that score these rows: one, or one for each answer if some answer has several tokens."""
        untokenized = None
        if self.tokens is None:
            # A model like CLIP takes its answers as inputs, and has an output for each already.
            answers = () if self._matches_texts else self._lone_answers
            untokenized = Call(len(rows), *self._arguments(self._prepare(rows)), answers=answers)
            if not self.decoder:
                return [untokenized]
        else:
            answers = self.tokens[rows[0]].answers

        def followed_by(tail: Ids) -> Call:
            if not self.decoder:
                return self._token_call(rows, tail)
            # An encoder-decoder's answer follows the decoder's prompt, and not the input.
            call = untokenized or self._token_call(rows, ())
            decoder_ids = torch.tensor([self.decoder + tail] * len(rows), device=self.device)
            kwargs = call.kwargs | {"decoder_input_ids": decoder_ids, "use_cache": False}
            return replace(call, kwargs=kwargs, read_at=-1 - len(tail))

        if all(len(ids) <= 1 for ids in answers):
            return [replace(followed_by(()), answers=answers)]
        # Teacher forcing: the model is given all but an answer's last token, and predicts each from those before.
        return [replace(followed_by(ids[:-1]), answers=(ids,), by_log_probability=True) for ids in answers]

    def digests(self, rows: Indices) -> list[Hashable]:
        """A hash of what the model is fed for each row: after the tokenizer, any preprocessing, and the cast."""
        is_plain_tensor = isinstance(self.inputs.items, Tensor) and not (self.interface.preprocess or self.tokens)
        if is_plain_tensor and len(rows):
            return list(Inputs("tensor", self._place(self._prepare(rows))).digests())
        if self.inputs.kind == "frame" and len(rows):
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
                return list(self.inputs.subset(rows).digests())
            digests += zip(*(Inputs("tensor", leaf).digests() for leaf in leaves), strict=True)
        return [b"".join(each) if isinstance(each, tuple) else each for each in digests]

    @cached_property
    def spans(self) -> Indices:
        """`[rows, 2]`: where each row's tokens differ from its partners'."""
        if self.tokens is None or self.pair is None:
            raise InputError("The position 'diff' needs pairs of texts. Pass Examples with pair ids (--pair).")
        members = defaultdict(list)
        for row, pair in enumerate(self.pair):
            members[pair].append(row)
        spans = np.empty((len(self), 2), dtype=np.intp)
        for rows in members.values():
            spans[rows] = differing_spans([self.tokens[row].ids for row in rows])
        return spans

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the model has none. It is the same whether or not an earlier call loaded it."""
        with suppress(InputError):  # Token ids can be run without one.
            return self.interface.load_tokenizer()
        return None

    @cached_property
    def special_ids(self) -> set[int | None]:
        """The tokens that a mean over a text leaves out. Those that stand for an image count."""
        holders = (self.interface.preprocess, self._config)
        image_tokens = {getattr(holder, "image_token_id", None) for holder in holders}
        return special_ids(self.tokenizer) - image_tokens

    def prompt(self, row: int) -> dict[str, Any]:
        """One row, as the arguments of a language model's `generate`."""
        values = self._token_values(np.array([row]), ())
        values["attention_mask"] = torch.ones_like(values["input_ids"])
        return map_tensors(self._place, values)

    def mask_at(self, row: int) -> int:
        """The index of a row's mask token."""
        mask = getattr(self.interface.load_tokenizer(), "mask_token_id", None)
        if self.tokens is None or self.tokens[row].ids.count(mask) != 1:
            raise InputError(f"Input {row} needs exactly one mask token. Add it, or choose another position.")
        return self.tokens[row].ids.index(mask)

    def _find_casts(self) -> None:
        """Find whether whole numbers are measurements, which go in as floats, or ids, which stay integers."""
        if self.inputs.kind not in ("tensor", "frame", "dict") or self.decoder:
            return
        batch = self._prepare(np.zeros(1 if self.one_at_a_time else 2, dtype=np.intp))
        if _token_ids(batch) is not None and self._config and "input_ids" in self._parameters:
            return

        def run(values: Any) -> Any:
            return Call(1, *self._arguments(values)).forward(self.interface.module)

        self._casts = choose_casts(batch, run, self.dtype or torch.get_default_dtype())

    @cached_property
    def _lone_answers(self) -> tuple[Ids, ...]:
        """The answers, where there is no text for them to follow."""
        answers = self.interface.answers
        spelled = any(isinstance(answer, str) for answer in answers)
        return answers_after(self.interface.load_tokenizer() if spelled else None, "", answers)

    def _tokenize(self) -> list[Tokens] | None:
        """Each row's tokens, or None if the inputs have none that we can know."""
        inputs = self.inputs
        preprocess = self.interface.preprocess
        if inputs.kind == "image and text" and pictures.is_processor(preprocess):
            return [self._images_with_texts.tokens(inputs.items[row]) for row in range(len(inputs))]
        if preprocess is not None or inputs.kind == "image":
            return None
        if inputs.is_text:
            return self._tokenize_texts()
        # Tensors may be token ids already.
        ids = _token_ids(self._prepare(np.arange(1)))
        if ids is None or ids.ndim != 2:
            return None
        return [unpadded(cast(inputs.items[row], self._casts), self._lone_answers) for row in range(len(inputs))]

    def _tokenize_texts(self) -> list[Tokens]:
        tokenizer = self.interface.load_tokenizer()
        texts = self.inputs.take(np.arange(len(self)))
        if self.interface.chat:
            texts = list(map(ChatTemplate(tokenizer).apply, texts))
        if not self.decoder:
            return tokenize(tokenizer, texts, self.interface.answers, self.continued)
        # The answers go to the decoder, so the text does not affect how they are spelled.
        rows = tokenize(tokenizer, texts, answers=(), continued=False)
        return [replace(row, answers=self._lone_answers) for row in rows]

    def _number_shapes(self) -> Indices:
        """`[rows]`: a number for each row, the same for rows that can share a batch."""
        # One tensor's rows are alike, and a user's `preprocess` makes its own batches.
        if self.tokens is None and (isinstance(self.inputs.items, Tensor) or self.interface.preprocess is not None):
            return np.zeros(len(self), dtype=np.intp)
        numbers: dict[Hashable, int] = {}
        shapes = np.empty(len(self), dtype=np.intp)
        for row in range(len(self)):
            shapes[row] = numbers.setdefault(self._shape_of(row), len(numbers))
        return shapes

    def _shape_of(self, row: int) -> Hashable:
        if self.tokens is None:
            return str(map_tensors(lambda tensor: tensor.shape, self._prepare(np.array([row]))))
        tokens = self.tokens[row]
        # A batch is scored at one position, so a masked model's rows must have their masks in one place.
        mask_at = self._is_masked_lm and tokens.answers and self.mask_at(row)
        extra_shapes = [value.shape for value in tokens.extras.values() if isinstance(value, Tensor)]
        return len(tokens.ids), tokens.answers, mask_at, tokens.image_shape, *extra_shapes

    @cached_property
    def _prepare_images(self) -> Callable[[Any], Any]:
        return pictures.image_preparer(self.interface)

    @cached_property
    def _images_with_texts(self) -> pictures.ImagesWithTexts:
        return pictures.ImagesWithTexts(self.interface)

    def _prepare(self, rows: Indices) -> Any:
        taken, preprocess = self.inputs.take(rows), self.interface.preprocess
        if self.inputs.kind == "image and text":
            taken = [(open_image(image), text) for image, text in taken]
        given = f"It gets a batch of {self.inputs.kind} inputs, whose sizes may differ, and returns the model's input."
        with blamed_on_the_user("preprocess failed", given):
            if self.inputs.kind == "image":
                return self._prepare_images(taken)
            prepared = preprocess(taken) if preprocess else taken
            return cast(_as_tensor(prepared) if self.inputs.kind == "frame" else prepared, self._casts)

    def _token_values(self, rows: Indices, tail: Ids) -> dict[str, Any]:
        """The texts, followed by `tail`, and the model's other arguments for them."""
        assert self.tokens is not None
        taken = [self.tokens[row] for row in rows]
        values = {"input_ids": torch.tensor([tokens.ids + tail for tokens in taken])}
        keys = [key for key in taken[0].extras if not self.inputs.is_text or key in self._parameters]
        extras = []
        for tokens in taken:
            extras.append({key: torch.as_tensor(tokens.extras[key]) for key in keys})
        for key, value in batch_of(extras).items():
            if tail and value.shape == (len(rows), len(taken[0].ids)):
                # The tail is like the last token, except that it is text even after an image.
                following = value[:, -1:] * 0 if key == TOKEN_TYPES else value[:, -1:]
                value = torch.cat([value, following.expand(-1, len(tail))], 1)
            values[key] = value
        if self.inputs.kind == "image and text":
            values = self._images_with_texts.batch(self.inputs.take(rows)) | values
        return values

    def _token_call(self, rows: Indices, tail: Ids) -> Call:
        """The texts, followed by all but the last token of an answer."""
        assert self.tokens is not None
        values = self._token_values(rows, tail)
        length = values["input_ids"].shape[1]
        if self.inputs.kind in ("dict", "image and text") or "input_ids" in self._parameters:
            args, kwargs = self._arguments(values)
        else:  # A custom model may call its first argument anything.
            args = (values.pop("input_ids").to(self.device),)
            kwargs = map_tensors(self._place, values)

        read_at = None
        if self._is_masked_lm and self.tokens[rows[0]].answers:
            read_at = self.mask_at(rows[0]) - length
        elif self.continued:
            read_at = -1 - len(tail)

        if self._config and "use_cache" in self._parameters:
            kwargs["use_cache"] = False
        # Logits that nobody reads are skipped, unless that would change the scale of a quantised unembedding's input.
        reads_only_the_end = self.continued and not (self.decoder or self._scales_by_batch)
        if self._config and reads_only_the_end and "logits_to_keep" in self._parameters:
            kwargs["logits_to_keep"] = 1 + len(tail)
        return Call(len(rows), args, kwargs, length, read_at=read_at)

    def _arguments(self, value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A dict goes in by keyword if the model takes its keys, and anything else as the first argument."""
        if not isinstance(value, Mapping):
            return (map_tensors(self._place, value),), {}
        placed = map_tensors(self._place, dict(value))
        any_key = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in self._parameters.values())
        by_keyword = any_key or len(self._parameters) > 1 or placed.keys() <= self._parameters.keys()
        return ((), placed) if by_keyword else ((placed,), {})

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)


def _token_ids(batch: Any) -> Tensor | None:
    """The batch, or its `input_ids`, if that is a tensor of the types that token ids have."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    if isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32):
        return ids
    return None


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def _as_tensor(prepared: Any) -> Any:
    """scikit-learn's transformers return arrays, sparse matrices or frames, and may be a `preprocess` as they are."""
    if hasattr(prepared, "toarray"):
        prepared = prepared.toarray()
    elif is_frame(prepared):
        prepared = prepared.to_numpy(dtype=float)
    return torch.tensor(prepared) if isinstance(prepared, np.ndarray) else prepared
