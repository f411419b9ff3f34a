"""Whether a fast path's result is that of plain hooks.

Two ways of computing one number differ by rounding, so some difference must be allowed. But a path that drops its edit
differs by the edit's effect, which may be smaller than that. So a result counts as checked only where the effect stands
well clear of the difference, and otherwise a loud edit at the same sites is checked in its place.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from claimcard.core.edits import Patch, Run
from claimcard.core.site import Site
from claimcard.models.rounding import HALVES
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.trace import Trace

FLOAT32_ROUNDING = 2e-5
NOISE_ROWS = 8
NOISE_TIMES = 6
OF_THE_EFFECT = 0.05  # In 16 bits, a large edit leads to states that round otherwise.
CLEAR_TIMES = 4
LOUD_DOSE = 3.0


class Agreement:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._dtype = trace.encoded.dtype or torch.float32

    def is_close(self, found: Tensor, expected: Tensor, unedited: Tensor | None = None) -> bool:
        """Equal up to rounding. `unedited` is what these rows give without the edit, if there is one."""
        if found.shape != expected.shape:
            return False
        # The few checked rows may lie near zero by chance, so the traced ones help to set the scale.
        traced = expected if self._trace.result is None else self._trace.result
        scale = float(max(expected.abs().max(), traced.abs().mean()))
        if not (found - expected).abs().max() <= max(FLOAT32_ROUNDING, 4 * torch.finfo(self._dtype).eps) * scale:
            return False
        if self._noise is None:
            return True
        effect = 0.0 if unedited is None else self.distance(expected, unedited)
        allowed = max(NOISE_TIMES * self._noise, FLOAT32_ROUNDING * scale) + OF_THE_EFFECT * effect
        return self.distance(found, expected) <= allowed

    def shows_the_edit(self, found: Tensor, expected: Tensor, unedited: Tensor) -> bool:
        """Whether a path that had dropped this edit would have been told from this result."""
        effect = self.distance(expected, unedited)
        return effect > CLEAR_TIMES * self.distance(found, expected) and not self.is_nothing(expected, unedited)

    def is_nothing(self, expected: Tensor, unedited: Tensor) -> bool:
        """Whether an edit has no effect that any check could see, as at a site that cannot reach the output."""
        floor = max(FLOAT32_ROUNDING / 10 * float(unedited.abs().max()), self._noise or 0.0)
        return not self.distance(expected, unedited) > floor

    def distance(self, first: Tensor, second: Tensor) -> float:
        """The largest difference. What moves all of a language model's logits alike changes no probability."""
        difference = first - second
        if self._trace.encoded.continued and difference.shape[-1] > 1:
            difference = difference - difference.mean(-1, keepdim=True)
        return float(difference.abs().max())

    @cached_property
    def _noise(self) -> float | None:
        """For a 16-bit model, how far some of its outputs lie from those of the same weights in float32."""
        trace = self._trace
        encoded = trace.encoded
        if self._dtype not in HALVES:
            return None
        alike = np.flatnonzero(encoded.shapes == encoded.shapes[trace.rows[0]])
        calls = encoded.calls(alike[: 1 if encoded.one_at_a_time else NOISE_ROWS])
        exact = [trace.in_float32(call) for call in calls]
        if any(scores is None for scores in exact):
            return None
        with torch.no_grad(), trace.precise():
            rounded = [call.scores(call.forward(trace.module), encoded.interface.score) for call in calls]
        return self.distance(torch.cat(rounded, 1), torch.cat([scores for scores in exact if scores is not None], 1))


def loud(run: Run, points: Mapping[Site, HookPoint]) -> Run:
    """At each of the run's sites, turn the state round and double it."""
    sites = dict.fromkeys(edit.site for edit in run)
    return tuple(Patch(site, torch.zeros(points[site].width), dose=LOUD_DOSE) for site in sites)
