"""Inputs prepared for one model: each row's tokens, answers and shape. Rows are stored unpadded."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Ids, Indices, is_array
from claimcard.core.errors import InputError
from claimcard.core.site import Site, check_position
from claimcard.core.user_code import user_code_errors
from claimcard.data.annotations import members_of
from claimcard.data.datasets import with_joined_patches
from claimcard.data.images import open_image
from claimcard.data.rows import Rows
from claimcard.data.tables import is_frame
from claimcard.model.adapters.pipelines import settings_restored
from claimcard.model.interface import Interface, is_processor
from claimcard.network import huggingface
from claimcard.network.devices import upload
from claimcard.network.forward import Call, map_tensors
from claimcard.network.inputs import images, truncation
from claimcard.network.inputs.tokens import (
    Tokens,
    differing_spans,
    special_ids,
    strip_padding,
    tokenize_answers,
    tokenize_texts,
)
from claimcard.network.inputs.validation import Casts, cast, check_tokens, choose_casts, interface_for
from claimcard.network.state_guard import placement, quantises_by_batch
from claimcard.network.tensors import as_tensors


class Prepared:
    """Inputs prepared for one model.

    With `reads_vocabulary`, the outputs are the logits of every token, at the position where answers are scored.

    Attributes:
        continued: Whether the model is scored on its continuation of the text.
        decoder: The decoder tokens that precede an encoder-decoder's answers.
        interface: The subject's interface, or a copy with the `preprocess` that these inputs need.
        lengths: Each row's number of tokens, or 1 if the row is not a text.
        max_rows: The maximum batch size, if set by the user or after running out of memory.
        non_text_paths: The modules whose positions are never the text's tokens.
        virtual: The number of virtual tokens that a PEFT adapter prepends to the text.
    """

    def __init__(
        self, interface: Interface, inputs: Rows, pair: Indices | None = None, reads_vocabulary: bool = False
    ) -> None:
        self.interface = interface_for(interface, inputs)
        self.inputs = inputs
        self.pair = pair
        self.reads_vocabulary = reads_vocabulary
        module = interface.module
        self.device, self.dtype = placement(module)
        self.parameters = huggingface.forward_parameters(module)
        self.config = huggingface.config_of(module)

        # The kind of model determines where its answers are scored.
        self.is_masked_lm = huggingface.is_masked_lm(module)
        self._matches_texts = huggingface.matches_images_to_texts(module)
        self.decoder = huggingface.decoder_prompt(module)
        self.decoder_paths = huggingface.decoder_paths(module) if self.decoder else set()
        self.has_answers = inputs.has_answers or bool(interface.answers) or reads_vocabulary
        generates = bool(self.has_answers or self.decoder or huggingface.is_causal_lm(module))
        self.continued = generates and not (
            self.is_masked_lm or self._matches_texts or huggingface.is_classifier(module)
        )
        self.pads_left = self.continued and not self.decoder
        self.virtual = truncation.virtual_tokens(module)
        self.non_text_paths = truncation.non_text_paths(module)

        # A decoder's classification head rejects batches if it has no padding id.
        classifies = type(huggingface.pretrained_part(module)).__name__.endswith("ForSequenceClassification")
        rejects_batches = classifies and getattr(self.config, "pad_token_id", 0) is None
        self.scales_by_batch = quantises_by_batch(module)
        self.one_at_a_time = interface.batch_size == 1 or self.scales_by_batch or rejects_batches
        self.max_rows = interface.batch_size

        self._answer_cache: dict[tuple[str | int, ...], tuple[Ids, ...]] = {}
        self._casts: Casts = {}
        self._find_casts()
        self.tokens = self._tokenize()
        self.lengths = np.ones(len(inputs), dtype=np.intp)
        if self.tokens is not None:
            tokenizer = None if inputs.kind in ("tensor", "dict") else self.tokenizer
            check_tokens(self.interface, tokenizer, inputs, self.tokens)
            self.lengths = np.array([len(tokens.ids) for tokens in self.tokens])
        self.longest = int(self.lengths.max())
        self.shapes = self._shape_ids()

    def __len__(self) -> int:
        return len(self.inputs)

    def length(self, row: int) -> int:
        return int(self.lengths[row])

    def front(self, rows: Indices) -> Indices:
        """Return each row's amount of left padding when these rows form a batch."""
        lengths = self.lengths[rows]
        return (lengths.max() - lengths) * self.pads_left

    def answers_of(self, row: int) -> tuple[Ids, ...]:
        """Return the token ids of each of a row's answers, or of their members, padded as in `answer_sets`."""
        ids = self._member_ids(row)
        return ids if self.answer_sets is None else ids + ids[:1] * (self.answer_sets.shape[1] - len(ids))

    @cached_property
    def answer_sets(self) -> Indices | None:
        """`[rows, members]`: the answer that each member belongs to, or −1 as padding. None if no answer is a set."""
        marks = self.inputs.marks or ()
        if not any(isinstance(answer, tuple) for each in marks for answer in each.answers):
            return None
        sizes = [[len(members_of([answer])) for answer in each.answers] for each in marks]
        sets = np.full((len(marks), max(map(sum, sizes))), -1)
        for row, counts in enumerate(sizes):
            sets[row, : sum(counts)] = np.repeat(np.arange(len(counts)), counts)
            members = sorted(self._member_ids(row))
            if any(longer[: len(ids)] == ids for ids, longer in pairwise(members)):
                raise InputError(
                    f"In input {row}, one answer is the beginning of another, so their probabilities cannot be added. "
                    "Leave out the longer answer."
                )
        return sets

    def by_answer(self, scores: Tensor, rows: Indices) -> Tensor:
        """Add up the probabilities in each set, reducing `[..., rows, members]` scores to `[..., rows, answers]`."""
        if self.answer_sets is None:
            return scores
        sets = upload(self.answer_sets[rows], scores.device)
        answers = range(self.answer_sets[rows].max() + 1)
        totals = [scores.masked_fill(sets != answer, -torch.inf).logsumexp(-1) for answer in answers]
        return torch.stack(totals, -1)

    def _member_ids(self, row: int) -> tuple[Ids, ...]:
        if self.tokens:
            return self.tokens[row].answers
        # A model like CLIP receives its answers as inputs, and already has one output for each.
        return () if self._matches_texts else self._standalone_answer_ids(self._raw_answers(row))

    @cached_property
    def has_long_answers(self) -> bool:
        """Whether any answer has several tokens. If so, all rows are scored by log-probability, to share one scale."""
        rows = range(len(self) if self.tokens or self.inputs.has_answers else 1)
        return any(len(ids) > 1 for row in rows for ids in self.answers_of(row))

    @cached_property
    def spans(self) -> Indices:
        """`[rows, 2]`: the range of tokens in which each row differs from the rest of its pair."""
        if self.tokens is None or self.pair is None:
            raise InputError("The position 'diff' needs pairs of texts. Pass Examples with pair ids (--pair).")
        members = defaultdict(list)
        for row, pair in enumerate(self.pair):
            members[pair].append(row)
        spans = np.empty((len(self), 2), dtype=np.intp)
        for rows in members.values():
            spans[rows] = differing_spans([self.tokens[row].ids for row in rows])
        return spans

    def span(self, site: Site, rows: Indices) -> Indices:
        """Return `[rows, 2]`: the start and exclusive end token of a per-text position, such as a named span."""
        if site.position == "diff":
            return self.spans[rows]
        if site.position == "mask":
            return np.add.outer(list(map(self.mask_at, rows)), [0, 1])
        check_position(site, self.inputs.span_names)
        if self.tokens is None:
            raise InputError("A preprocess function hides the tokens, so spans cannot be located. Pass a tokenizer.")
        return np.array([self.tokens[row].spans[str(site.position)] for row in rows])

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, loaded if necessary, or None if it has none."""
        with suppress(InputError):  # Token ids can be run without one.
            return self.interface.load_tokenizer()
        return None

    @property
    def generation_config(self) -> Any:
        """The generation config of a generative Hugging Face model."""
        return huggingface.pretrained_part(self.interface.module).generation_config

    @cached_property
    def special_ids(self) -> set[int | None]:
        """The token ids that mean pooling excludes. Image tokens are not among them."""
        holders = (self.interface.preprocess, self.config)
        image_tokens = {getattr(holder, "image_token_id", None) for holder in holders}
        return special_ids(self.tokenizer) - image_tokens

    def mask_at(self, row: int) -> int:
        """Return the index of a row's mask token."""
        mask = getattr(self.interface.load_tokenizer(), "mask_token_id", None)
        if self.tokens is None or self.tokens[row].ids.count(mask) != 1:
            raise InputError(f"Input {row} needs exactly one mask token. Add it, or choose another position.")
        return self.tokens[row].ids.index(mask)

    def _find_casts(self) -> None:
        """Determine whether integer inputs are measurements, which are cast to floats, or ids, which stay integers."""
        if self.inputs.kind not in ("tensor", "table", "dict") or self.decoder:
            return
        batch = self.prepare(np.zeros(1 if self.one_at_a_time else 2, dtype=np.intp))
        if _token_ids(batch) is not None and self.config and "input_ids" in self.parameters:
            return

        def run(values: Any) -> Any:
            return Call(1, *self.arguments(values)).forward(self.interface.module)

        self._casts = choose_casts(batch, run, self.dtype or torch.get_default_dtype())

    def _raw_answers(self, row: int) -> tuple[str | int, ...]:
        marks = self.inputs.marks
        return (marks and members_of(marks[row].answers)) or self.interface.answers

    def _standalone_answer_ids(self, answers: tuple[str | int, ...]) -> tuple[Ids, ...]:
        """Tokenize answers that have no preceding text."""
        if answers not in self._answer_cache:
            has_texts = any(isinstance(answer, str) for answer in answers)
            tokenizer = self.interface.load_tokenizer() if has_texts else None
            with settings_restored(tokenizer):
                self._answer_cache[answers] = tokenize_answers(tokenizer, "", answers)
        return self._answer_cache[answers]

    def _tokenize(self) -> list[Tokens] | None:
        """Return each row's tokens, or None if the inputs have no tokens that claimcard can access."""
        inputs = self.inputs
        preprocess = self.interface.preprocess
        if inputs.kind == "image and text" and is_processor(preprocess):
            tokens_of = self.images_with_texts.tokens
            with settings_restored(self.interface.load_tokenizer()):
                return [tokens_of(inputs.items[row], self._raw_answers(row)) for row in range(len(inputs))]
        if preprocess is not None or inputs.kind == "image":
            return None
        if inputs.is_text:
            with settings_restored(self.interface.load_tokenizer()):
                return tokenize_texts(self.interface, inputs, self.continued, bool(self.decoder))
        # Tensors may be token ids already.
        ids = _token_ids(self.prepare(np.arange(1)))
        if ids is None or ids.ndim != 2:
            return None
        rows = range(len(inputs))
        return [
            strip_padding(
                cast(as_tensors(inputs.items[row]), self._casts), self._standalone_answer_ids(self._raw_answers(row))
            )
            for row in rows
        ]

    def _shape_ids(self) -> Indices:
        """Return a shape id for each row, `[rows]`. Rows with the same id can share a batch."""
        # The rows of one tensor have the same shape, and a user's `preprocess` builds its own batches.
        if self.tokens is None and (is_array(self.inputs.items) or self.interface.preprocess is not None):
            return np.zeros(len(self), dtype=np.intp)
        numbers: dict[Hashable, int] = {}
        shapes = np.empty(len(self), dtype=np.intp)
        for row in range(len(self)):
            shapes[row] = numbers.setdefault(self._shape_of(row), len(numbers))
        return shapes

    def _shape_of(self, row: int) -> Hashable:
        if self.tokens is None:
            return str(map_tensors(lambda tensor: tensor.shape, self.prepare(np.array([row]))))
        tokens = self.tokens[row]
        extra_shapes = [value.shape for value in tokens.extras.values() if isinstance(value, Tensor)]
        return len(tokens.ids), self.mask_position(row), tokens.image_shape, *extra_shapes

    def mask_position(self, row: int) -> int:
        """Return the mask's index if answers are scored there, else 0. It must be the same for all rows of a batch."""
        return self.mask_at(row) if self.is_masked_lm and self.has_answers and self.tokens else 0

    @cached_property
    def _prepare_images(self) -> Callable[[Any], Any]:
        return images.image_preparer(self.interface)

    @cached_property
    def images_with_texts(self) -> images.ImagesWithTexts:
        return images.ImagesWithTexts(self.interface)

    def prepare(self, rows: Indices) -> Any:
        batch, preprocess = self.inputs.batch(rows), self.interface.preprocess
        if self.inputs.kind in ("tensor", "dict"):
            batch = as_tensors(batch)
        elif self.inputs.kind == "image and text":
            batch = [(open_image(image), text) for image, text in batch]
        hint = (
            f"It is called with a batch of {self.inputs.kind} inputs, whose sizes may differ, and must return the "
            "model's input."
        )
        with user_code_errors("preprocess failed", hint):
            if self.inputs.kind == "image":
                return self._prepare_images(batch)
            prepared = preprocess(batch) if preprocess else batch
            return cast(_as_tensor(prepared) if self.inputs.kind == "table" else prepared, self._casts)

    def arguments(self, value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `(args, kwargs)`. A dict is unpacked if the model accepts its keys. Anything else is positional."""
        if not isinstance(value, Mapping):
            return (map_tensors(self.place, value),), {}
        placed = map_tensors(self.place, with_joined_patches(value) if self.config else dict(value))
        any_key = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in self.parameters.values())
        by_keyword = any_key or len(self.parameters) > 1 or placed.keys() <= self.parameters.keys()
        return ((), placed) if by_keyword else ((placed,), {})

    def place(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.device).to(dtype=self.dtype if tensor.is_floating_point() else None)


def _token_ids(batch: Any) -> Tensor | None:
    """Return the batch, or its `input_ids`, if that is an int32 or int64 tensor. Otherwise None."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    if isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32):
        return ids
    return None


def _as_tensor(prepared: Any) -> Any:
    """Convert an array, sparse matrix or frame to a tensor, so that a scikit-learn transform can be `preprocess`."""
    if hasattr(prepared, "toarray"):
        prepared = prepared.toarray()
    elif is_frame(prepared):
        prepared = prepared.to_numpy(dtype=float)
    elif hasattr(prepared, "collect_schema"):  # Polars.
        prepared = prepared.to_numpy()
    return torch.tensor(prepared) if isinstance(prepared, np.ndarray) else prepared
