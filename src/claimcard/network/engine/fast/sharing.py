"""Whether a session can share its texts' prefixes, which prefixes it keeps, and how it batches the rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.network import huggingface
from claimcard.network.engine.fast.agreement import Agreement, Mismatch, reason_for
from claimcard.network.engine.fast.partial_layers import has_token_axis
from claimcard.network.engine.fast.token_tree import CommonPrefixes, KeptPrefixes, Texts, common_length, prefix_order
from claimcard.network.engine.fast.tree_passes import Tree, TreePass, cache_argument, scores_at, unembedding_of
from claimcard.network.inputs.positions import select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import FLOAT_BYTES, Trace

ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# Fractions of the memory budget, for the keys and values of the kept prefixes and of one batch.
KEPT_FRACTION = 1 / 4
BATCH_FRACTION = 1 / 8
MIN_TEXTS_TO_KEEP = 16  # A prefix of fewer texts is shared within their batch instead.
MIN_SAVED_TOKENS = 256
CHECKED_TEXTS = 5  # The approximate cost of verifying unedited passes, in texts.
MAX_ROWS = {"cpu": 128}
DEFAULT_MAX_ROWS = 1024
LOGIT_BUDGET_FACTOR = 8
MIN_LONG_TOKENS = 512
MASKED_ATTENTION_COST = 2  # Relative to causal attention without a mask, which skips half of the keys.
MASK_BUDGET_FACTOR = 4  # One text's hooked tokens cannot be split, so their mask may exceed the budget.


def has_causal_cache(trace: Trace) -> bool:
    """Return whether the model is a causal language model with a cache, and reads only text."""
    module = trace.module
    encoded = trace.encoded
    if not (encoded.tokens and huggingface.is_causal_lm(module) and cache_argument(trace)):
        return False
    has_images = trace.joined or any(tokens.image_shape for tokens in encoded.tokens)
    if has_images or encoded.virtual or encoded.interface.score or encoded.one_at_a_time:
        return False
    # A user's hook may index positions, which would be wrong in a pass that contains only suffixes.
    return not any(map(huggingface.has_user_hooks, module.modules()))


def are_per_token(trace: Trace, points: Sequence[HookPoint]) -> bool:
    """Return whether every site has one activation per token, before the unembedding."""
    unembedding = next(iter(trace.calls_of(unembedding_of(trace))), None)
    for point in points:
        is_per_token = has_token_axis(point.info, trace.tokens) and point.is_sequence and point.site.part != "pattern"
        if point.layout.joined or not (unembedding and point.time < unembedding.start and is_per_token):
            return False
    return unembedding is not None


def _accepts_any_mask(trace: Trace) -> bool:
    """Return whether tokens interact only through attention that accepts any mask. FlashAttention does not."""
    inner = huggingface.pretrained_part(trace.module)
    config = inner.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()
    is_recurrent = getattr(inner, "_is_stateful", False) or not set(layer_types) <= set(ATTENTION_LAYERS)
    is_flash = "flash" in str(config._attn_implementation)
    return "position_ids" in trace.encoded.parameters and not (is_recurrent or is_flash)


class Sharing:
    """Prefix sharing for one session. `memory` is the session's budget in bytes.

    The kept prefixes depend only on the session's rows, and never on earlier calls. So a resumed run, and a worker
    process, repeat the same arithmetic.

    Attributes:
        min_texts: The number of texts that must share a prefix for it to be kept.
        refusal: Why the model failed verification, if it did.
    """

    def __init__(self, trace: Trace, agreement: Agreement, memory: float) -> None:
        self.trace = trace
        self.min_texts = MIN_TEXTS_TO_KEEP
        self.refusal: str | None = None
        self._agreement = agreement
        self._memory = memory
        self._kept_for: int | None = None

    @cached_property
    def _constants(self) -> dict[str, int] | None:
        """The model's other per-token arguments, or None unless each has one value for all the tokens."""
        encoded = self.trace.encoded
        values: dict[str, set[int]] = {}
        for tokens in encoded.tokens or ():
            for name, value in tokens.extras.items():
                if name in self.trace.sample.kwargs:
                    if np.shape(value) != (len(tokens.ids),):
                        return None
                    values.setdefault(name, set()).update(value if isinstance(value, list) else value.tolist())
        if "position_ids" in values or any(len(distinct) > 1 for distinct in values.values()):
            return None
        return {name: distinct.pop() for name, distinct in values.items()}

    @cached_property
    def is_possible(self) -> bool:
        """Whether nothing that inspection can find rules sharing out. `is_exact` decides."""
        encoded = self.trace.encoded
        is_wanted = encoded.interface.engine != "plain" and not encoded.interface.is_noisy
        if not (is_wanted and encoded.continued and has_causal_cache(self.trace)):
            return False
        return _accepts_any_mask(self.trace) and are_per_token(self.trace, ()) and self._constants is not None

    @cached_property
    def sequences(self) -> list[Indices]:
        return [np.array(tokens.ids) for tokens in self.trace.encoded.tokens or ()]

    @cached_property
    def _prefixes(self) -> CommonPrefixes:
        return CommonPrefixes(self.sequences)

    @cached_property
    def saves_work(self) -> bool:
        """Whether the session's texts have enough in common to repay the verification of unedited passes."""
        encoded = self.trace.encoded
        saved = encoded.lengths.sum() - self._prefixes.distinct
        repays_check = saved >= max(MIN_SAVED_TOKENS, CHECKED_TEXTS * encoded.longest)
        return bool(repays_check and self._is_cheaper(self._prefixes.distinct))

    def _is_cheaper(self, tokens: int) -> bool:
        """Return whether this many tokens in a tree cost no more than all the tokens in ordinary passes."""
        encoded = self.trace.encoded
        if encoded.longest < MIN_LONG_TOKENS:
            return True
        # For each token, a block's products take 24 d² operations, and causal attention 2 d × the text's length.
        width = getattr(huggingface.config_of(self.trace.module).get_text_config(), "hidden_size", encoded.longest)
        attention = np.average(encoded.lengths, weights=encoded.lengths) / (12 * width)
        return bool(tokens * (1 + MASKED_ATTENTION_COST * attention) <= encoded.lengths.sum() * (1 + attention))

    def suits(self, points: Sequence[HookPoint]) -> bool:
        """Return whether to hook these sites in a tree. A long suffix needs a large mask, and slows attention."""
        encoded = self.trace.encoded
        if encoded.longest < MIN_LONG_TOKENS:
            return True
        suffixes = encoded.lengths
        with suppress(InputError):  # Some rows may lack the position.
            suffixes = suffixes - self.first_positions(np.arange(len(encoded)), points)
        fits = (suffixes * encoded.lengths).max() <= MASK_BUDGET_FACTOR * self.trace.budget
        return bool(fits) and (self.saves_work or self._is_cheaper(suffixes.sum()))

    @property
    def computed_tokens(self) -> int:
        """The number of tokens that a pass over all the texts computes."""
        return self._prefixes.distinct if self.saves_work else int(self.trace.encoded.lengths.sum())

    @property
    def kept_fraction(self) -> float:
        return len(self.tree.kept.growth) / self._prefixes.distinct if self.is_exact() else 0.0

    def is_exact(self, new_tokens: int = 0) -> bool:
        """Return whether a tree gives the results of plain passes, for texts that grow by up to `new_tokens`."""
        length = self.trace.encoded.longest + new_tokens
        if self.is_possible and not self.refusal and length > self.trace.findings.get("tree length", 0):
            try:
                self.trace.findings |= {"node bytes": self._verify(length), "tree length": length}
            except Exception as error:  # The other paths raise the error again if the model caused it.
                self.refusal = reason_for(error)
        return self.is_possible and not self.refusal

    def _verify(self, length: int) -> int:
        """Compare a short text and one of this length in one tree with each alone. Return the bytes of a node.

        This detects a model that counts positions by column, as GPT-Neo's local attention does, or by the longest text
        in the pass, as dynamic rotary embeddings do. So the keys are spread further apart than in any later pass.
        """
        trace = self.trace
        call = trace.sample.take(np.arange(1))
        steps = -(call.read_at or -1)
        longest = self.sequences[trace.encoded.lengths.argmax()]
        sequences = [np.resize(longest[::-1], min(2, length) + steps - 1), np.resize(longest, length + steps - 1)]
        tree = Tree(trace, self._constants or {}, length)
        tree.spreads_keys = True
        with torch.no_grad(), trace.precise():
            texts = Texts.of(sequences)
            starts = texts.lengths - steps
            growth = tree.grow(tree.start(texts, starts), starts, texts.lengths)
            actual = TreePass(tree, growth).scores(call.repeated(len(sequences)))
            expected = []
            for sequence in sequences:
                ids = torch.from_numpy(sequence)[None].to(trace.encoded.device)
                plain: dict[str, Any] = {"input_ids": ids, "use_cache": False}
                arguments = {name: torch.full_like(ids, value) for name, value in tree.constants.items()}
                expected.append(scores_at(trace, call, lambda states: states[:, -steps:], arguments | plain))
        if not self._agreement.is_close(actual, torch.cat(expected)):
            raise Mismatch
        return tree.node_bytes

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self.trace, self._constants or {}, self.trace.encoded.longest)

    @property
    def tree(self) -> Tree:
        """The session's tree, which is valid once `is_exact` holds."""
        if self._kept_for != self.min_texts:
            self._tree.kept = KeptPrefixes(self._prefixes.choose(self.min_texts, self.capacity(KEPT_FRACTION)))
            self._kept_for = self.min_texts
        return self._tree

    def capacity(self, fraction: float = BATCH_FRACTION) -> int:
        """Return the number of nodes whose keys and values fit in this fraction of the memory budget."""
        return max(int(fraction * self._memory / self.trace.findings["node bytes"]), self.trace.encoded.longest)

    def release(self) -> None:
        """Free the cache after running out of memory, and use half as much from now on."""
        self._memory /= 2
        self._kept_for = None
        vars(self).pop("_tree", None)

    def first_positions(self, rows: Indices, points: Sequence[HookPoint]) -> Indices:
        """Return each row's first position that is hooked at these sites, or scored."""
        encoded = self.trace.encoded
        starts = encoded.lengths[rows] - 1
        width = int(encoded.lengths[rows].max())
        for site in {point.site.position: point.site for point in points}.values():
            selection = select(site, encoded, rows, width, width)
            starts = np.minimum(starts, selection.start - selection.origin)
        return starts

    @property
    def max_rows(self) -> int:
        trace = self.trace
        logit_bytes = FLOAT_BYTES * (huggingface.vocabulary_size(trace.module) or 1)
        by_device = MAX_ROWS.get(trace.encoded.device.type, DEFAULT_MAX_ROWS)
        return trace.encoded.max_rows or max(min(by_device, LOGIT_BUDGET_FACTOR * trace.budget // logit_bytes), 1)

    def batched(self, rows: Indices, points: Sequence[HookPoint], max_rows: int | None = None) -> Iterator[Indices]:
        """Yield each batch's indices into `rows`. Texts with a common prefix share a batch, whatever their lengths."""
        sequences = [self.sequences[row] for row in rows.tolist()]
        order = prefix_order(sequences)
        lengths = self.trace.encoded.lengths[rows][order]
        kept = self.tree.kept
        shared = [len(kept.nodes_of(sequences[item])) for item in order]
        shared[1:] = np.maximum(shared[1:], [common_length(sequences[a], sequences[b]) for a, b in pairwise(order)])

        # Each row takes a share of a batch: of its rows, of its cache, or of the tokens in one pass with hooks.
        hooked = lengths - self.first_positions(rows, points)[order]
        tokens = self.tree.max_queries()
        shares = np.maximum((lengths - shared) / self.capacity(), hooked / tokens)
        shares = np.clip(shares, 1 / (max_rows or self.max_rows), 1)
        filled = shares.cumsum()
        batch = ((filled - shares / 2) * math.ceil(filled[-1] - 1e-9) / filled[-1]).astype(int)
        return iter(np.split(order, np.flatnonzero(np.diff(batch)) + 1))
