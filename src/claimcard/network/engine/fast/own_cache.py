"""A fast path for causal models whose texts cannot share a tree: recurrent hybrids, and FlashAttention.

The prefix before an edit is run into the model's own cache, as in generation. Each edit then gets a copy of that cache,
and its own batch row for its suffix.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.errors import InputError
from claimcard.network.edits import Edit, Run
from claimcard.network.engine.fast.agreement import Agreement
from claimcard.network.engine.fast.partial_layers import has_token_axis
from claimcard.network.engine.fast.resume import Resume, first_edit_time
from claimcard.network.engine.fast.sharing import are_per_token, has_causal_cache
from claimcard.network.engine.fast.tree_passes import cache_argument, scores_at
from claimcard.network.forward import wrap_model_errors
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import hook_sites
from claimcard.network.tracing.trace import ModuleCall, Trace

PROBED_TOKENS = 4
CACHE_TOKEN_RATIO = 8  # A cached token takes about this many times less memory than a token in a pass.
# Offsets in a layout's size for the harder kinds of layout. Each exceeds the length of any text.
LONG_SUFFIX = 2**20
WITH_PREFIX = 2 * LONG_SUFFIX


def _prefixes_ignore_length(trace: Trace) -> bool:
    """Return whether the start of the longest text has the same logits alone. Dynamic rotary embeddings change them."""
    encoded = trace.encoded
    if trace.findings.get("prefix length", 0) < encoded.longest:
        (call, *_) = encoded.calls(encoded.lengths.argmax(0, keepdims=True))
        call = replace(call, answers=None, by_log_probability=False, read_at=-1)
        whole = {name: value for name, value in call.kwargs.items() if isinstance(value, Tensor)}
        start = {name: value[:, :PROBED_TOKENS] for name, value in whole.items()}

        def logits(arguments: dict[str, Any]) -> Tensor:
            arguments = arguments | {"use_cache": False}
            return scores_at(trace, call, lambda states: states[:, :PROBED_TOKENS][:, -1:], arguments)

        try:
            with torch.no_grad():
                if not Agreement(trace).are_same_states(logits(start), logits(whole)):
                    return False
        except InputError:  # The other paths raise the error again if the inputs caused it.
            return False
        trace.findings["prefix length"] = encoded.longest
    return True


class OwnCache(Resume):
    """Skips the layers before the edit, as `Resume` does, and also the tokens before it."""

    name = "a copied cache"
    keeps_token_order = False

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        has_a_prefix = all(point.site.position not in (None, "all", "first", 0) for point in points)
        has_attention = "position_ids" in trace.encoded.parameters  # Without it, a mask covers only the new tokens.
        is_possible = has_a_prefix and has_attention and has_causal_cache(trace) and are_per_token(trace, points)
        return is_possible and _prefixes_ignore_length(trace)

    def replayable(self, module_call: ModuleCall) -> bool:
        return has_token_axis(module_call.output, self.trace.tokens)

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        call = self.call
        binding = self.binding
        tokens = call.tokens or 0
        # Runs with the same signature edit the same sites, so the first is representative.
        selections = [select(edit.site, binding.encoded, binding.batch.rows, tokens, tokens) for edit in runs[0]]

        # The suffix begins at the first token that is edited or scored.
        prefix = tokens + (call.read_at or -1)
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            prefix = min(prefix, *(int(binding.first_changed(edit, selection).min()) for edit in edits))

        budget = self.trace.tokens_per_batch(after=first_edit_time(self.points, runs[0]))
        runs_per_pass = max(budget // (call.size * max(tokens - prefix, prefix // CACHE_TOKEN_RATIO)), 1)
        size = tokens + LONG_SUFFIX * (tokens - prefix > 1) + WITH_PREFIX * (prefix > 0)
        for start in range(0, len(runs), runs_per_pass):
            yield self._one_pass(runs[start : start + runs_per_pass], selections, prefix), size

    def _one_pass(self, runs: Sequence[Run], selections: Sequence[Selection], prefix: int) -> Tensor:
        """Return the `[runs, rows, outputs]` scores of one pass."""
        call = self.call

        def suffixes(tensor: Tensor) -> Tensor:
            has_tokens = tensor.shape[:2] == (call.size, call.tokens)
            return torch.cat([tensor[:, prefix:]] * len(runs)) if has_tokens else tensor.clone()

        arguments: dict[str, Any] = {name: suffixes(value) for name, value in self._tensors.items()}
        arguments["use_cache"] = bool(prefix)
        if prefix:
            mask = self._tensors.get("attention_mask")
            arguments.pop("attention_mask", None)
            if mask is not None and self.binding.encoded.front(self.binding.batch.rows).any():
                arguments["attention_mask"] = mask.repeat(len(runs), 1)  # It covers the prefix too.
            cache = copy.deepcopy(self._prefix_cache(prefix))
            cache.reorder_cache(torch.arange(call.size, device=self.trace.encoded.device).repeat(len(runs)))
            arguments[cache_argument(self.trace) or ""] = cache

        visits = []
        for edits, selection in zip(zip(*runs, strict=True), selections, strict=True):
            visits.append((self.points[edits[0].site], partial(self._apply, prefix, edits, selection)))
        skipped = self.skipped[first_edit_time(self.points, runs[0])]
        with self.recording.replaying(skipped, suffixes), hook_sites(self.trace.module, visits):
            scored = slice(call.read_at or -1, None)
            scores = scores_at(self.trace, call.repeated(len(runs)), lambda states: states[:, scored], arguments)
        return scores.unflatten(0, (len(runs), -1))

    def _apply(self, prefix: int, edits: Sequence[Edit], selection: Selection, activation: Tensor) -> Tensor:
        point = self.points[edits[0].site]
        states = point.layout.read(activation).unflatten(0, (len(edits), -1)).clone()  # [edits, rows, suffix, d]

        # The selection is indexed from the start of the text, and `states` from the start of the suffix. The edits
        # change nothing at a selected position in the prefix, so those activations can be filled with zeros.
        in_prefix = max(prefix - selection.window.start, 0)
        window = slice(max(selection.window.start - prefix, 0), selection.window.stop - prefix)
        covered = nn.functional.pad(states[:, :, window], (0, 0, in_prefix, 0)).clone()
        states[:, :, window] = self.binding.apply(edits, point, selection, covered)[:, :, in_prefix:]
        return point.layout.write(activation, slice(None), states.flatten(0, 1))

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.call.kwargs.items() if isinstance(value, Tensor)}

    @cached_property
    def _caches(self) -> dict[int, Any]:
        return {}

    def _prefix_cache(self, length: int) -> Any:
        if length not in self._caches:
            arguments: dict[str, Any] = {name: value[:, :length] for name, value in self._tensors.items()}
            if "logits_to_keep" in self.trace.encoded.parameters:
                arguments["logits_to_keep"] = 1
            with wrap_model_errors():
                result = self.trace.module(**arguments, use_cache=True)
            (self._caches[length],) = [value for value in result.values() if hasattr(value, "reorder_cache")]
        return self._caches[length]
