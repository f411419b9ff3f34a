"""Verification of a fast path against plain hooks.

A fast path makes assumptions about the model that inspection cannot prove. So before its result is used, a few rows are
rerun with plain hooks. A path that disagrees is dropped, and the card reports why.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from claimcard.core.errors import ModelError, first_line
from claimcard.core.site import Site
from claimcard.network.edits import Patch, Run
from claimcard.network.precision import HALF_DTYPES
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import Trace

FLOAT32_TOLERANCE = 2e-5
STATE_TOLERANCE_FACTOR = 4
NOISE_ROWS = 8
NOISE_FACTOR = 6
EFFECT_TOLERANCE = 0.05  # A fraction of the effect. In 16 bits, a large edit changes how later activations round.
EFFECT_FACTOR = 4  # To confirm an edit, its effect must be this many times the difference between the paths.
LARGE_DOSE = 3.0


class Mismatch(Exception):
    """A fast path's result differs, or may differ, from that of plain hooks."""

    def __init__(self, reason: str = "its result differs from that of plain hooks") -> None:
        super().__init__(reason)


def require_numbers(has_nan: Tensor | bool) -> None:
    """Reject a pass over a tree that gave NaN. An attention mask does not stop NaN from spreading to other texts."""
    if has_nan:
        raise Mismatch("an activation is NaN")


def reason_for(error: Exception) -> str:
    """Return why a fast path was dropped, for the card."""
    if isinstance(error, ModelError) and error.__cause__:
        return first_line(error.__cause__)
    return str(error) if isinstance(error, Mismatch) else first_line(error)


class Agreement:
    """Compares a fast path's result with that of plain hooks.

    Two ways of computing a value differ by rounding, so the comparison needs a tolerance. But a path that silently
    drops its edit differs only by the edit's effect, which may be within that tolerance. So a result counts as verified
    only if the effect is well above the difference. Otherwise the engine checks a large edit at the same sites instead.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._dtype = trace.encoded.dtype or torch.float32

    def check(
        self,
        actual: Tensor,
        run: Run,
        points: Mapping[Site, HookPoint],
        plain: Callable[[Run], Tensor],
        fast: Callable[[Run], Tensor],
    ) -> None:
        """Raise `Mismatch` unless `actual` is the result of `run`. `plain` and `fast` compute the same rows again."""
        with torch.no_grad():
            unedited = plain(())
            expected = plain(run) if run else unedited
            actual = actual.detach()
            if not self.is_close(actual, expected, unedited):
                raise Mismatch
            if not run or self.confirms_edit(actual, expected, unedited):
                return
            large_run = _large_edits(run, points)
            expected = plain(large_run)
            if expected.isfinite().all() and not self.is_negligible(expected, unedited):
                actual = fast(large_run)
                if self.distance(actual, expected) > self.distance(actual, unedited):
                    raise Mismatch("its result is nearer to the unedited one than to that of plain hooks")

    def is_close(self, actual: Tensor, expected: Tensor, unedited: Tensor | None = None) -> bool:
        """Return whether two results are equal up to rounding. `unedited` is the result without the edit, if any."""
        if actual.shape != expected.shape:
            return False
        # The few checked rows may be near zero by chance, so the traced rows also contribute to the scale.
        traced = expected if self._trace.result is None else self._trace.result
        scale = float(max(expected.abs().max(), traced.abs().mean()))
        if not (actual - expected).abs().max() <= max(FLOAT32_TOLERANCE, 4 * torch.finfo(self._dtype).eps) * scale:
            return False
        if self._noise is None:
            return True
        effect = 0.0 if unedited is None else self.distance(expected, unedited)
        allowed = max(NOISE_FACTOR * self._noise, FLOAT32_TOLERANCE * scale) + EFFECT_TOLERANCE * effect
        return self.distance(actual, expected) <= allowed

    def are_same_states(self, actual: Tensor, expected: Tensor) -> bool:
        """Return whether two activations are equal up to rounding, which accumulates over the layers."""
        tolerance = STATE_TOLERANCE_FACTOR * max(FLOAT32_TOLERANCE, 4 * torch.finfo(self._dtype).eps)
        return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())

    def confirms_edit(self, actual: Tensor, expected: Tensor, unedited: Tensor) -> bool:
        """Return whether the comparison would have detected a path that dropped the edit."""
        effect = self.distance(expected, unedited)
        return effect > EFFECT_FACTOR * self.distance(actual, expected) and not self.is_negligible(expected, unedited)

    def is_negligible(self, expected: Tensor, unedited: Tensor) -> bool:
        """Return whether an edit's effect is undetectable, as at a site that cannot influence the output."""
        resolution = max(FLOAT32_TOLERANCE / 10 * float(unedited.abs().max()), self._noise or 0.0)
        return not self.distance(expected, unedited) > resolution

    def distance(self, first: Tensor, second: Tensor) -> float:
        """Return the largest absolute difference, ignoring a constant shift of a language model's logits."""
        difference = first - second
        if self._trace.encoded.continued and difference.shape[-1] > 1:
            difference = difference - difference.mean(-1, keepdim=True)
        return float(difference.abs().max())

    @cached_property
    def _noise(self) -> float | None:
        """The distance between a 16-bit model's outputs on a few rows and the same outputs computed in float32."""
        trace = self._trace
        encoded = trace.encoded
        if self._dtype not in HALF_DTYPES:
            return None
        same_shape = np.flatnonzero(encoded.shapes == encoded.shapes[trace.rows[0]])
        calls = encoded.calls(same_shape[: 1 if encoded.one_at_a_time else NOISE_ROWS])
        exact = [trace.in_float32(call) for call in calls]
        if any(scores is None for scores in exact):
            return None
        with torch.no_grad(), trace.precise():
            rounded = [call.scores(call.forward(trace.module), encoded.interface.score) for call in calls]
        return self.distance(torch.cat(rounded, 1), torch.cat([scores for scores in exact if scores is not None], 1))


def _large_edits(run: Run, points: Mapping[Site, HookPoint]) -> Run:
    """Return edits that multiply the activation by −2 at each of the run's sites."""
    sites = dict.fromkeys(edit.site for edit in run)
    return tuple(Patch(site, torch.zeros(points[site].width), dose=LARGE_DOSE) for site in sites)
