"""For causal models whose endings cannot lie side by side: hybrids with recurrent or convolutional layers, and any
under FlashAttention.

The prefix is run into the model's own cache, as generation would run it. Each edit then gets a copy of that cache, and
a row of the batch for its ending.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from claimcard.models.calling import blamed_on_the_model
from claimcard.models.running.fast.lanes import Lanes
from claimcard.models.running.fast.prefix import SharedPrefix, has_a_prefix_to_share, takes_any_mask
from claimcard.models.running.fast.replay import Recording
from claimcard.models.running.fast.resume import Resume
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall

CACHES_TIMES = 8  # A token in a cache takes less room than one in a pass.


class OwnCache(SharedPrefix):
    name = "a copied cache"

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        has_a_prefix = all(point.site.position not in (None, "all", "first", 0) for point in points)
        has_attention = "position_ids" in trace.encoded.parameters  # Without it, a mask covers only the new tokens.
        return has_a_prefix and has_attention and has_a_prefix_to_share(trace, points) and not takes_any_mask(trace)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        self._caches: dict[int, Any] = {}  # By the length of the prefix.
        return Resume.record(self, module_calls)

    def _layout(self, edits_left: int, token_budget: int, prefix_length: int, ending_length: int) -> Lanes:
        rows = self.call.size
        tokens_each = rows * max(ending_length, prefix_length // CACHES_TIMES)
        return Lanes(min(max(token_budget // tokens_each, 1), edits_left), 1, rows, prefix_length, ending_length)

    def _arguments(self, layout: Lanes) -> dict[str, Any]:
        given = {name: value for name, value in self.call.kwargs.items() if isinstance(value, Tensor)}
        arguments: dict[str, Any] = {name: layout.copy_for_each_edit(value) for name, value in given.items()}
        if not layout.prefix_length:
            return arguments | {"use_cache": False}
        arguments.pop("attention_mask", None)
        if "attention_mask" in given and not given["attention_mask"].all():
            arguments["attention_mask"] = given["attention_mask"].repeat(layout.lanes, 1)  # It covers the prefix too.

        if layout.prefix_length not in self._caches:
            self._caches[layout.prefix_length] = self._prefix_cache(given, layout.prefix_length)
        cache = copy.deepcopy(self._caches[layout.prefix_length])
        cache.reorder_cache(torch.arange(layout.rows, device=self.trace.encoded.device).repeat(layout.lanes))
        return arguments | {self._cache_name: cache, "use_cache": True}

    def _prefix_cache(self, given: dict[str, Tensor], length: int) -> Any:
        arguments: dict[str, Any] = {name: value[:, :length] for name, value in given.items()}
        if "logits_to_keep" in self.trace.encoded.parameters:
            arguments["logits_to_keep"] = 1
        with blamed_on_the_model():
            result = self.trace.module(**arguments, use_cache=True)
        (cache,) = [value for value in result.values() if hasattr(value, "reorder_cache")]
        return cache
