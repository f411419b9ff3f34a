"""Selection of a fast path for a set of edits, and its verification against plain hooks.

A fast path makes assumptions about the model that inspection cannot prove. So before its result is used, a few rows are
rerun with plain hooks. A path that disagrees is dropped, and the card reports why.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, ModelError, first_line
from claimcard.core.site import Site
from claimcard.core.user_code import out_of_memory
from claimcard.network.edits import Patch, Run
from claimcard.network.engine.editing import Binding, group_by_signature
from claimcard.network.engine.fast.kernels import Kernels
from claimcard.network.engine.fast.packed import Packed
from claimcard.network.engine.fast.partial_layers import OneToken, find_one_token_calls
from claimcard.network.engine.fast.prefix import WITH_PREFIX, OwnCache, SharedPrefix
from claimcard.network.engine.fast.resume import FromStates, Resume
from claimcard.network.engine.plain import run_plain
from claimcard.network.precision import HALF_DTYPES
from claimcard.network.state_guard import override_forward
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import Trace

PLAIN = "plain hooks"
CHECKED_ROWS = 2
MIN_WORK = 4  # In runs, or in runs × rows. Less work does not repay the set-up of a fast path.

FLOAT32_TOLERANCE = 2e-5
NOISE_ROWS = 8
NOISE_FACTOR = 6
EFFECT_TOLERANCE = 0.05  # A fraction of the effect. In 16 bits, a large edit changes how later activations round.
EFFECT_FACTOR = 4  # To confirm an edit, its effect must be this many times the difference between the paths.
LARGE_DOSE = 3.0


class Agreement:
    """Compares a fast path's result with that of plain hooks.

    Two ways of computing a value differ by rounding, so the comparison needs a tolerance. But a path that silently
    drops its edit differs only by the edit's effect, which may be within that tolerance. So a result counts as verified
    only if the effect is well above the difference. Otherwise the engine checks a large edit at the same sites instead.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._dtype = trace.encoded.dtype or torch.float32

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


class _Mismatch(Exception):
    """A fast path's result differs from that of plain hooks."""


class Engine:
    """Runs edits on the fastest path that applies and that agrees with plain hooks.

    Attributes:
        fast_paths: The paths to try, fastest first.
        used: The names of the paths on which edits were run.
        refusals: The reason why each dropped path was dropped.
    """

    def __init__(self, trace: Trace, points: Mapping[Site, HookPoint]) -> None:
        self.trace = trace
        self.points = points
        self.fast_paths: tuple[type[Resume], ...] = ()
        if trace.encoded.interface.engine != "plain":
            self.fast_paths = (SharedPrefix, OwnCache, Resume)
        self.used: set[str] = set()
        self.refusals: dict[str, str] = {}
        # Both are keyed by a path and the sites that it edits.
        self._is_usable: dict[Hashable, bool] = {}
        self._largest_checked: dict[Hashable, int] = defaultdict(int)
        self._unedited: dict[bytes, Tensor] = {}  # Unedited outputs of the rows used in checks.
        self.agreement = Agreement(trace)

    @property
    def description(self) -> str:
        return " and ".join(sorted(self.used))

    @property
    def history(self) -> tuple[list[str], dict[str, str]]:
        """The used and dropped paths. The card reports them, so they are cached with each result."""
        return sorted(self.used), dict(self.refusals)

    def adopt(self, history: tuple[list[str], dict[str, str]]) -> None:
        """Merge the history of a cached result into this engine's."""
        used, refusals = history
        self.used.update(used)
        self.refusals |= refusals

    @contextmanager
    def tuned(self, visited: Iterable[Site] | None = None) -> Iterator[None]:
        """Use the faster kernels for standard layers inside this block.

        If `visited` lists the sites that an ordinary pass hooks, also skip the tokens whose results are never used.
        """
        one_token_forwards = {}
        if visited is not None and self._one_token:
            one_token_forwards = self._one_token.forwards([self.points[site] for site in visited])
        with override_forward(self._kernels), override_forward(one_token_forwards):
            yield

    @cached_property
    def _kernels(self) -> Mapping[nn.Module, Callable[..., Any]]:
        if not (self.fast_paths and torch.backends.mkldnn.is_available()):
            return {}
        forwards = Kernels(self.trace.module, self.trace.float32_overrides).forwards
        return forwards if forwards and self._reproduces_the_trace(forwards) else {}

    @cached_property
    def _one_token(self) -> OneToken | None:
        try:
            with override_forward(self._kernels):
                one_token = find_one_token_calls(self.trace) if self.fast_paths else None
        except Exception:  # The model may have no gradients, or no scores.
            return None
        with override_forward(self._kernels):
            return one_token if one_token and self._reproduces_the_trace(one_token.forwards([])) else None

    def _reproduces_the_trace(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> bool:
        trace = self.trace
        try:
            with torch.no_grad(), trace.precise(), override_forward(forwards):
                result = trace.comparable(trace.sample, trace.sample.forward(trace.module))
        except Exception:  # The model may rely on the usual memory layout, or this PyTorch may lack a routine.
            return False
        return result is not None and trace.result is not None and self.agreement.is_close(result, trace.result)

    def run(self, binding: Binding, runs: Sequence[Run]) -> Iterator[tuple[list[int], Tensor]]:
        """For each group of runs with the same signature, yield their indices and `[runs, rows, outputs]` scores."""
        groups = group_by_signature(runs)
        recorded: dict[type[Resume], list[Resume]] = {}

        def attempt(path: type[Resume], group: Sequence[Run]) -> Tensor:
            if path not in recorded:
                # One unedited pass is recorded for all the groups that can use this path.
                path_runs = [runs[first] for first, *_ in groups if self._allows(path, runs[first])]
                sites = {edit.site for edit in chain(*path_runs)}
                path_class = FromStates if path is Resume and self._can_resume_from_states(binding, sites) else path
                with self.tuned(sites):
                    recorded[path] = [
                        path_class(self.trace, self.points, binding, call, path_runs) for call in binding.batch.calls
                    ]
            return self._checked_run(recorded[path], binding, group)

        def is_suitable(path: type[Resume]) -> bool:
            # Filling the model's own cache costs an extra pass, which does not pay off for a few runs. The cache is
            # also updated in place, so gradients cannot flow through it.
            return path is not OwnCache or (len(runs) >= MIN_WORK and not torch.is_grad_enabled())

        for indices in groups:
            group = [runs[index] for index in indices]
            yield indices, self._run_group(binding, group, filter(is_suitable, self.fast_paths), attempt)

    def _can_resume_from_states(self, binding: Binding, sites: set[Site]) -> bool:
        site, *others = sites
        is_stored = not others and site in binding.donors and binding.donors[site].holds(binding.batch.rows)
        return is_stored and self._one_token is not None and self._one_token.determines_output(self.points[site])

    def together(self, bindings: Sequence[Binding], runs: Sequence[Run]) -> Tensor | None:
        """Return `[runs, rows, outputs]` from one packed pass over all batches, or None if that path is unusable."""
        points = [self.points[site] for site in {edit.site for edit in chain(*runs)}]
        if not (self.fast_paths and points) or Packed.name in self.refusals:
            return None
        if not Packed.applies(self.trace, points):
            return None
        packed = Packed(self.trace, self.points, bindings, runs)
        key = frozenset(points)
        try:
            with self.tuned():
                scores = packed.run()
            if packed.size > self._largest_checked[key]:
                last = bindings[-1]

                def run_single(run: Run) -> Tensor:
                    return Packed(self.trace, self.points, bindings, [run]).run()[0, last.items]

                self._check(scores[-1, last.items], last, runs[-1], run_single)
                self._largest_checked[key] = packed.size
        except Exception as error:  # Fall back to the other paths, which raise the error again if the model caused it.
            self.refusals[Packed.name] = _reason(error)
            return None
        self.used.add(Packed.name)
        return scores

    def _run_group(
        self, binding: Binding, group: Sequence[Run], paths: Iterable[type[Resume]], attempt: Callable[..., Tensor]
    ) -> Tensor:
        # For very little work, recording and checking would cost more than they save.
        if len(group) * len(binding.items) >= MIN_WORK or len(self.trace.encoded) >= MIN_WORK:
            for path in paths:
                if self._allows(path, group[0]) and (scores := self._try(path, group, attempt)) is not None:
                    return scores
        if not group[0]:  # All runs without edits have the same result.
            with self.tuned(()):
                return run_plain(binding, (), self.points).expand(len(group), -1, -1)
        self.used.add(PLAIN)
        return torch.stack([run_plain(binding, run, self.points) for run in group])

    def _allows(self, path: type[Resume], run: Run) -> bool:
        key = _key(path, run)
        if key not in self._is_usable:
            points = [self.points[edit.site] for edit in run]
            self._is_usable[key] = bool(run) and path.applies(self.trace, points)
        return self._is_usable[key]

    def _try(self, path: type[Resume], group: Sequence[Run], attempt: Callable[..., Tensor]) -> Tensor | None:
        """Try a path, and drop it if it fails twice.

        An error that does not recur on the second attempt came from the model, and is raised.
        """
        failures: list[Exception] = []
        for _ in range(2):
            try:
                scores = attempt(path, group)
            except Exception as error:
                if isinstance(error, InputError) and not isinstance(error, ModelError):
                    return None  # If the input is invalid, plain hooks will raise the error.
                if out_of_memory(error):
                    raise
                failures.append(error)
                if isinstance(error, _Mismatch):  # One wrong result is enough to drop the path.
                    break
            else:
                if failures:
                    raise failures[0]
                self.used.add(path.name)
                return scores
        self._is_usable[_key(path, group[0])] = False
        self.refusals[path.name] = _reason(failures[0])
        return None

    def _checked_run(self, calls: Sequence[Resume], binding: Binding, group: Sequence[Run]) -> Tensor:
        """Run a group. If a pass has a larger layout than any verified so far, verify its last run."""
        visited = [edit.site for edit in group[0]] if calls[0].keeps_token_order else None

        def run_single(run: Run) -> Tensor:
            with self.tuned(visited):
                return torch.cat([scores[0] for call in calls for scores, _ in call.run([run])], 1)

        with self.tuned(visited):
            passes_by_call = [list(call.run(group)) for call in calls]
        # The runs are split over passes, and the answers over calls.
        scores_by_call = []
        for passes in passes_by_call:
            scores_by_call.append(torch.cat([pass_scores for pass_scores, _ in passes]))
        scores = torch.cat(scores_by_call, 2)  # [runs, rows, outputs]

        is_padded = bool(np.ptp(binding.encoded.lengths[binding.batch.rows]))
        last_run = -1
        for pass_scores, layout_size in passes_by_call[0]:
            last_run += len(pass_scores)
            # Passes with and without a prefix are verified separately.
            key = _key(type(calls[0]), group[0]), is_padded, layout_size >= WITH_PREFIX
            if layout_size > self._largest_checked[key]:
                self._check(scores[last_run], binding, group[last_run], run_single)
                self._largest_checked[key] = layout_size
        return scores

    def _check(self, actual: Tensor, binding: Binding, run: Run, run_on_path: Callable[[Run], Tensor]) -> None:
        lengths = binding.encoded.lengths[binding.batch.rows]
        checked = [np.arange(len(lengths))[:CHECKED_ROWS]]
        if np.ptp(lengths):
            # The shortest row has the most padding, and the longest has the longest prefix. Each is run alone.
            checked = [lengths.argmin(0, keepdims=True), lengths.argmax(0, keepdims=True)]
        for items in checked:
            self._check_rows(actual, binding, items, run, run_on_path)

    def _check_rows(
        self, actual: Tensor, binding: Binding, items: Indices, run: Run, run_on_path: Callable[[Run], Tensor]
    ) -> None:
        subset = binding.part(items)
        agreement = self.agreement
        with torch.no_grad():
            if (key := subset.batch.rows.tobytes()) not in self._unedited:
                self._unedited[key] = run_plain(subset, (), self.points)
            unedited = self._unedited[key]
            expected = run_plain(subset, run, self.points)
            actual = actual[items].detach()
            if not agreement.is_close(actual, expected, unedited):
                raise _Mismatch("its result differs from that of plain hooks")
            if agreement.confirms_edit(actual, expected, unedited) or not run:
                return
            large_run = _large_edits(run, self.points)
            expected = run_plain(subset, large_run, self.points)
            if expected.isfinite().all() and not agreement.is_negligible(expected, unedited):
                actual = run_on_path(large_run)[items]
                if agreement.distance(actual, expected) > agreement.distance(actual, unedited):
                    raise _Mismatch("its result differs from that of plain hooks, and is nearer to the unedited one")


def _key(path: type[Resume], run: Run) -> Hashable:
    return path, *(edit.site for edit in run)


def _reason(error: Exception) -> str:
    if isinstance(error, ModelError) and error.__cause__:
        return first_line(error.__cause__)
    return str(error) if isinstance(error, _Mismatch) else first_line(error)
