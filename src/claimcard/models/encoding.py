"""Inputs made ready for one model, and cut into batches.

A batch holds rows of one length or shape, so nothing is ever padded. No padding side, mask or position id can then
change a result, and a model needs no support for padding.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.data.images import open_image, to_tensor
from claimcard.data.inputs import Inputs
from claimcard.models import huggingface
from claimcard.models.calling import Call, Interface, map_tensors
from claimcard.models.care import placement
from claimcard.models.tokens import Ids, Tokens, differing_spans, tokenize


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of the inputs. `items` are their places among the rows that were asked for."""

    items: Indices
    rows: Indices
    calls: list[Call]


class Encoded:
    """Inputs as one model takes them."""

    def __init__(self, interface: Interface, inputs: Inputs, pair: Indices | None = None) -> None:
        self.interface, self.inputs, self.pair = interface, inputs, pair
        module = interface.module
        self.device, self.dtype = placement(module)
        self._parameters = huggingface.parameters_of(module)
        self._config = huggingface.config_of(module)
        self._masked = huggingface.is_masked_lm(module)
        self.continued = not self._masked and (bool(interface.answers) or huggingface.is_causal_lm(module))
        if self._config and inputs.kind in ("text", "image"):
            takes = "input_ids" if inputs.kind == "text" else "pixel_values"
            if takes not in self._parameters and interface.preprocess is None:
                raise InputError(f"This model takes no {inputs.kind}s. Check the model, and the input column.")
        if self._config and inputs.kind == "image" and interface.preprocess is None:
            interface.preprocess = huggingface.load_companion(module, "image processor", interface.trust_remote_code)
        # A decoder's classification head refuses batches when it has no padding id.
        classifies = type(huggingface.pretrained_part(module)).__name__.endswith("ForSequenceClassification")
        self.one_at_a_time = interface.batch_size == 1 or (
            classifies and getattr(self._config, "pad_token_id", 0) is None
        )
        self.tokens = self._tokenize()
        self._check_tokens()
        self.longest = max(len(tokens.ids) for tokens in self.tokens) if self.tokens else 1
        numbers: dict[Hashable, int] = {}
        self.shapes = np.array([numbers.setdefault(key, len(numbers)) for key in self._keys()], dtype=np.intp)

    def __len__(self) -> int:
        return len(self.inputs)

    def length(self, row: int) -> int:
        """A row's number of tokens, or 1 if it is no text."""
        return len(self.tokens[row].ids) if self.tokens else 1

    def batches(self, rows: Indices, tokens_per_batch: int) -> Iterator[Batch]:
        """The rows in batches, the longest texts first. A row that is no text counts as one token."""
        order = np.argsort(self.shapes[rows], kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(self.shapes[rows][order])) + 1)
        for items in sorted(alike, key=lambda items: -self.length(rows[items[0]])):
            size = self.interface.batch_size or max(tokens_per_batch // self.length(rows[items[0]]), 1)
            for part in np.array_split(items, len(items) if self.one_at_a_time else -(-len(items) // size)):
                yield Batch(part, rows[part], self.calls(rows[part]))

    def calls(self, rows: Indices) -> list[Call]:
        """The passes that score these rows: one, or one for each answer if some answer has several tokens."""
        if self.tokens is None:
            answers = self._answer_ids()
            return [Call(len(rows), *self._arguments(self._prepare(rows)), answers=answers)]
        answers = self.tokens[rows[0]].answers
        if any(len(ids) > 1 for ids in answers):
            return [self._token_call(rows, (ids,), whole=True) for ids in answers]
        return [self._token_call(rows, answers, whole=False)]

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

    def mask_at(self, row: int) -> int:
        """The index of a row's mask token."""
        mask = getattr(self.interface.load_tokenizer(), "mask_token_id", None)
        if self.tokens is None or self.tokens[row].ids.count(mask) != 1:
            raise InputError(f"Input {row} needs exactly one mask token. Add it, or choose another position.")
        return self.tokens[row].ids.index(mask)

    def _answer_ids(self) -> tuple[Ids, ...]:
        """The answers, where there is no text for them to follow."""
        return tuple(
            (answer,)
            if isinstance(answer, int)
            else tuple(self.interface.load_tokenizer().encode(answer, add_special_tokens=False))
            for answer in self.interface.answers
        )

    def _tokenize(self) -> list[Tokens] | None:
        inputs, interface = self.inputs, self.interface
        if interface.preprocess is not None or inputs.kind == "image":
            return None
        if inputs.kind == "text":
            tokenizer, texts = self.interface.load_tokenizer(), inputs.take(np.arange(len(inputs)))
            if interface.chat:
                if not tokenizer.chat_template:
                    raise InputError("This model's tokenizer has no chat template. Leave out chat=True (--chat).")
                turns = [[{"role": "user", "content": text}] for text in texts]
                texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            return tokenize(tokenizer, texts, interface.answers, self.continued)
        first = inputs.take(np.arange(1))
        ids = first.get("input_ids") if isinstance(first, Mapping) else first
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int64, torch.int32):
            return None
        answers, special = self._answer_ids(), set(getattr(interface.tokenizer, "all_special_ids", ()))
        return [_unpadded(inputs.items[row], answers, special) for row in range(len(inputs))]

    def _check_tokens(self) -> None:
        if self.tokens is None:
            return
        limit = huggingface.longest_text(self.interface.module, self.interface.tokenizer)
        vocabulary = getattr(self._config, "vocab_size", None)
        for row, tokens in enumerate(self.tokens):
            name = f"The text {text[:50]!r}" if (text := self.inputs.describe(row)) else f"Input {row}"
            length = len(tokens.ids) + max(map(len, tokens.answers), default=1) - 1
            if not tokens.ids:
                raise InputError(f"{name} is all padding. Check its attention mask.")
            if limit and length > limit:
                raise InputError(f"{name} is too long: {length} tokens, and the model takes {limit}. Shorten it.")
            if vocabulary and max(max(ids) for ids in (tokens.ids, *tokens.answers)) >= vocabulary:
                raise InputError(f"{name} or an answer has a token past the model's {vocabulary}. Check the tokenizer.")
            if len(set(tokens.answers)) < len(tokens.answers):
                raise InputError("Two of the answers are the same tokens for this model. Give different answers.")

    def _keys(self) -> list[Hashable]:
        """Rows with the same key can share a batch."""
        rows = range(len(self))
        if self.tokens is not None:
            return [
                (len(tokens.ids), tokens.answers, self._masked and tokens.answers and self.mask_at(row))
                for row, tokens in zip(rows, self.tokens, strict=True)
            ]
        if isinstance(self.inputs.items, Tensor) or self.interface.preprocess is not None:
            return [None] * len(self)
        items = (self._prepare(np.array([row])) for row in rows)
        return [str(map_tensors(lambda tensor: tensor.shape, item)) for item in items]

    def _prepare(self, rows: Indices) -> Any:
        preprocess = self.interface.preprocess
        if self.inputs.kind != "image":
            taken = self.inputs.take(rows)
            return preprocess(taken) if preprocess else taken
        images = [open_image(item) for item in self.inputs.take(rows)]
        if hasattr(preprocess, "image_processor_type") or hasattr(preprocess, "do_resize"):
            grey = getattr(self._config, "num_channels", 3) == 1
            return preprocess([image.convert("L" if grey else "RGB") for image in images], return_tensors="pt")  # type: ignore[misc, call-arg]
        if preprocess:
            return preprocess(images)
        first = next((part for part in self.interface.module.modules() if hasattr(part, "in_channels")), None)
        mode = {1: "L", 3: "RGB"}.get(getattr(first, "in_channels", 0))
        return torch.stack([to_tensor(image.convert(mode) if mode else image) for image in images])

    def _token_call(self, rows: Indices, answers: tuple[Ids, ...], whole: bool) -> Call:
        assert self.tokens is not None
        taken = [self.tokens[row] for row in rows]
        tail = answers[0][:-1] if whole else ()
        ids = torch.tensor([tokens.ids + tail for tokens in taken])
        values = {"input_ids": ids}
        for key in taken[0].extras:
            if self.inputs.kind != "text" or key in self._parameters:
                value = torch.stack([torch.as_tensor(tokens.extras[key]) for tokens in taken])
                per_token = tail and value.shape[1:] == (len(taken[0].ids),)
                values[key] = torch.cat([value, value[:, -1:].expand(-1, len(tail))], 1) if per_token else value
        if self.inputs.kind == "dict" or "input_ids" in self._parameters:
            args, kwargs = self._arguments(values)
        else:
            args, kwargs = (values.pop("input_ids").to(self.device),), map_tensors(self._place, values)
        read_at = -1 - len(tail) if self.continued else None
        if self._masked and answers:
            read_at = self.mask_at(rows[0]) - ids.shape[1]
        if self._config and "use_cache" in self._parameters:
            kwargs["use_cache"] = False
        if self._config and self.continued and "logits_to_keep" in self._parameters:
            kwargs["logits_to_keep"] = 1 + len(tail)
        return Call(len(rows), args, kwargs, ids.shape[1], answers, read_at, whole)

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


def _unpadded(item: Any, answers: tuple[Ids, ...], special: set[int]) -> Tokens:
    """A row that came already tokenized, less the padding that its attention mask marks."""
    row = {key: torch.as_tensor(value) for key, value in item.items()} if isinstance(item, Mapping) else {}
    ids = row.pop("input_ids") if row else torch.as_tensor(item)
    if "attention_mask" in row:
        real = row["attention_mask"].bool()
        row = {key: value[real] if value.shape == ids.shape else value for key, value in row.items()}
        ids = ids[real]
    listed = tuple(ids.tolist())
    return Tokens(listed, tuple(token in special for token in listed), answers, dict(row))
