"""Prepared inputs, cut into batches and passes. Texts are padded only where the caller allows it, having checked."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from claimcard.core.arrays import Indices, is_array
from claimcard.core.journal import key_of
from claimcard.data.rows import Rows
from claimcard.models.calling import Call, map_tensors
from claimcard.models.inputs import batching
from claimcard.models.inputs.prepared import Prepared
from claimcard.models.inputs.token_calls import scoring_calls, token_values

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
            return max(most_rows(width), min(most_rows(width, padded_tokens), batching.FULL_BATCH))

        groups = batching.by_shape(self.shapes[rows], lengths)
        if padded_tokens:
            kinds = np.array([self.mask_place(row) for row in rows]) if self.is_masked_lm else 0 * lengths
            groups = batching.merged(groups, lengths, kinds, most_padded, self.device.type)
        for items in groups:
            is_padded = np.ptp(lengths[items]) > 0
            yield from batching.in_equal_parts(items, len(items) if is_padded else most_rows(lengths[items[0]]))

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
