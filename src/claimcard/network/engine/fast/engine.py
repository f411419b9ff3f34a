"""Choosing a fast path for some edits, and checking it against plain hooks.

A fast path assumes things about a model that no inspection can prove. So before its result is used, a few rows are run
again with plain hooks. A path that disagrees is dropped, and the card says why.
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
from claimcard.network.engine.editing import Binding, by_form
from claimcard.network.engine.fast.kernels import Kernels
from claimcard.network.engine.fast.packed import Packed
from claimcard.network.engine.fast.partial_layers import OneToken, read_at_one_token
from claimcard.network.engine.fast.prefix import WITH_PREFIX, OwnCache, SharedPrefix
from claimcard.network.engine.fast.resume import FromStates, Resume
from claimcard.network.engine.plain import run_plain
from claimcard.network.precision import HALVES
from claimcard.network.state_guard import overriding
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import Trace

# MERGED: Whether a fast path's result is that of plain hooks.
# MERGED: Two ways of computing one number differ by rounding, so some difference must be allowed. But a path that drops its edit
# MERGED: differs by the edit's effect, which may be smaller than that. So a result counts as checked only where the effect stands
# MERGED: well clear of the difference, and otherwise a loud edit at the same sites is checked in its place.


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


PLAIN = "plain hooks"
CHECKED_ROWS = 2
LEAST_WORK = 4


class _Mismatch(Exception):
    """A fast path's result is not that of plain hooks."""


class Engine:
    """Runs edits by the fastest path that applies, and that has been seen to agree with plain hooks.

    Attributes:
        fast_paths: Those that may be tried, the fastest first.
        used: The names of the paths on which edits were run.
        refusals: For each path that was tried and dropped, the reason.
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
        self._allowed: dict[Hashable, bool] = {}
        self._largest_checked: dict[Hashable, int] = defaultdict(int)
        self._unedited: dict[bytes, Tensor] = {}  # Of the rows that checks have used.
        self.agreement = Agreement(trace)

    @property
    def description(self) -> str:
        return " and ".join(sorted(self.used))

    @property
    def history(self) -> tuple[list[str], dict[str, str]]:
        """What a card says of the engine, to be kept beside a result."""
        return sorted(self.used), dict(self.refusals)

    def adopt(self, history: tuple[list[str], dict[str, str]]) -> None:
        """Take over the history of a result that came from the cache."""
        used, refusals = history
        self.used.update(used)
        self.refusals |= refusals

    @contextmanager
    def tuned(self, visited: Iterable[Site] | None = None) -> Iterator[None]:
        """Within this block, standard layers use the quicker kernels.

        Given the sites that an ordinary pass visits, it also spares the tokens that nothing reads.
        """
        spared = {}
        if visited is not None and self._one_token:
            spared = self._one_token.forwards([self.points[site] for site in visited])
        with overriding(self._kernels), overriding(spared):
            yield

    @cached_property
    def _kernels(self) -> Mapping[nn.Module, Callable[..., Any]]:
        if not (self.fast_paths and torch.backends.mkldnn.is_available()):
            return {}
        forwards = Kernels(self.trace.module, self.trace.precise_layers).forwards
        return forwards if forwards and self._reproduces_the_trace(forwards) else {}

    @cached_property
    def _one_token(self) -> OneToken | None:
        try:
            with overriding(self._kernels):
                found = read_at_one_token(self.trace) if self.fast_paths else None
        except Exception:  # The model may have no gradients, or no scores.
            return None
        with overriding(self._kernels):
            return found if found and self._reproduces_the_trace(found.forwards([])) else None

    def _reproduces_the_trace(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> bool:
        trace = self.trace
        try:
            with torch.no_grad(), trace.precise(), overriding(forwards):
                result = trace.comparable(trace.sample, trace.sample.forward(trace.module))
        except Exception:  # The model may view its tensors in their usual order, or this PyTorch lack a routine.
            return False
        return result is not None and trace.result is not None and self.agreement.is_close(result, trace.result)

    def run(self, binding: Binding, runs: Sequence[Run]) -> Iterator[tuple[list[int], Tensor]]:
        """For each group of runs of one form: their indices in `runs`, and `[runs, rows, outputs]`."""
        groups = by_form(runs)
        recorded: dict[type[Resume], list[Resume]] = {}

        def attempt(path: type[Resume], group: Sequence[Run]) -> Tensor:
            if path not in recorded:
                # One unedited pass is recorded for all the groups that can take this path.
                served = [runs[first] for first, *_ in groups if self._allows(path, runs[first])]
                sites = {edit.site for edit in chain(*served)}
                kind = FromStates if path is Resume and self._has_all_that_is_read(binding, sites) else path
                with self.tuned(sites):
                    recorded[path] = [
                        kind(self.trace, self.points, binding, call, served) for call in binding.batch.calls
                    ]
            return self._checked_run(recorded[path], binding, group)

        def suits(path: type[Resume]) -> bool:
            # Filling the model's own cache takes a pass more, which a few runs do not repay. It is updated in place,
            # so no gradient passes through it.
            return path is not OwnCache or (len(runs) >= LEAST_WORK and not torch.is_grad_enabled())

        for indices in groups:
            group = [runs[index] for index in indices]
            yield indices, self._run_group(binding, group, filter(suits, self.fast_paths), attempt)

    def _has_all_that_is_read(self, binding: Binding, sites: set[Site]) -> bool:
        site, *others = sites
        is_stored = not others and site in binding.donors and binding.donors[site].holds(binding.batch.rows)
        return is_stored and self._one_token is not None and self._one_token.is_all_that_is_read(self.points[site])

    def together(self, bindings: Sequence[Binding], runs: Sequence[Run]) -> Tensor | None:
        """`[runs, rows, outputs]` from one pass over all the batches, or None where that path does not suit."""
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

                def alone(run: Run) -> Tensor:
                    return Packed(self.trace, self.points, bindings, [run]).run()[0, last.items]

                self._check(scores[-1, last.items], last, runs[-1], alone)
                self._largest_checked[key] = packed.size
        except Exception as error:  # The other paths take over, and raise it again if it was the model's own.
            self.refusals[Packed.name] = _reason(error)
            return None
        self.used.add(Packed.name)
        return scores

    def _run_group(
        self, binding: Binding, group: Sequence[Run], paths: Iterable[type[Resume]], attempt: Callable[..., Tensor]
    ) -> Tensor:
        # For very little work, recording and checking would cost more than they save.
        if len(group) * len(binding.items) >= LEAST_WORK or len(self.trace.encoded) >= LEAST_WORK:
            for path in paths:
                if self._allows(path, group[0]) and (scores := self._try(path, group, attempt)) is not None:
                    return scores
        if not group[0]:  # Runs without edits all give the same.
            with self.tuned(()):
                return run_plain(binding, (), self.points).expand(len(group), -1, -1)
        self.used.add(PLAIN)
        return torch.stack([run_plain(binding, run, self.points) for run in group])

    def _allows(self, path: type[Resume], run: Run) -> bool:
        key = _key(path, run)
        if key not in self._allowed:
            points = [self.points[edit.site] for edit in run]
            self._allowed[key] = bool(run) and path.applies(self.trace, points)
        return self._allowed[key]

    def _try(self, path: type[Resume], group: Sequence[Run], attempt: Callable[..., Tensor]) -> Tensor | None:
        """A path that fails twice does not suit the model. A failure that does not repeat was the model's own."""
        failures: list[Exception] = []
        for _ in range(2):
            try:
                scores = attempt(path, group)
            except Exception as error:
                if isinstance(error, InputError) and not isinstance(error, ModelError):
                    return None  # If the input is at fault, plain hooks will say so.
                if out_of_memory(error):
                    raise
                failures.append(error)
                if isinstance(error, _Mismatch):  # One wrong answer is enough.
                    break
            else:
                if failures:
                    raise failures[0]
                self.used.add(path.name)
                return scores
        self._allowed[_key(path, group[0])] = False
        self.refusals[path.name] = _reason(failures[0])
        return None

    def _checked_run(self, calls: Sequence[Resume], binding: Binding, group: Sequence[Run]) -> Tensor:
        """Any layout larger than one already checked is checked too, at the last edit of its pass."""
        visited = [edit.site for edit in group[0]] if calls[0].keeps_token_order else None

        def alone(run: Run) -> Tensor:
            with self.tuned(visited):
                return torch.cat([scores[0] for call in calls for scores, _ in call.run([run])], 1)

        with self.tuned(visited):
            passes_by_call = [list(call.run(group)) for call in calls]
        # Passes divide the runs between them, and calls divide the answers.
        scores_by_call = []
        for passes in passes_by_call:
            scores_by_call.append(torch.cat([pass_scores for pass_scores, _ in passes]))
        scores = torch.cat(scores_by_call, 2)  # [runs, rows, outputs]

        is_padded = bool(np.ptp(binding.encoded.lengths[binding.batch.rows]))
        last_run = -1
        for pass_scores, layout_size in passes_by_call[0]:
            last_run += len(pass_scores)
            # A check with a prefix says nothing of a pass without one, nor the reverse.
            key = _key(type(calls[0]), group[0]), is_padded, layout_size >= WITH_PREFIX
            if layout_size > self._largest_checked[key]:
                self._check(scores[last_run], binding, group[last_run], alone)
                self._largest_checked[key] = layout_size
        return scores

    def _check(self, found: Tensor, binding: Binding, run: Run, on_this_path: Callable[[Run], Tensor]) -> None:
        lengths = binding.encoded.lengths[binding.batch.rows]
        checked = [np.arange(len(lengths))[:CHECKED_ROWS]]
        if np.ptp(lengths):
            # The shortest row has had the most padding, and the longest has the most prefix. Each is run alone.
            checked = [lengths.argmin(0, keepdims=True), lengths.argmax(0, keepdims=True)]
        for items in checked:
            self._check_rows(found, binding, items, run, on_this_path)

    def _check_rows(
        self, found: Tensor, binding: Binding, items: Indices, run: Run, on_this_path: Callable[[Run], Tensor]
    ) -> None:
        few = binding.part(items)
        agreement = self.agreement
        with torch.no_grad():
            if (key := few.batch.rows.tobytes()) not in self._unedited:
                self._unedited[key] = run_plain(few, (), self.points)
            unedited = self._unedited[key]
            expected = run_plain(few, run, self.points)
            found = found[items].detach()
            if not agreement.is_close(found, expected, unedited):
                raise _Mismatch("its result differs from that of plain hooks")
            if agreement.shows_the_edit(found, expected, unedited) or not run:
                return
            probe = loud(run, self.points)
            expected = run_plain(few, probe, self.points)
            if expected.isfinite().all() and not agreement.is_nothing(expected, unedited):
                found = on_this_path(probe)[items]
                if agreement.distance(found, expected) > agreement.distance(found, unedited):
                    raise _Mismatch("its result differs from that of plain hooks, and is nearer to the unedited one")


def _key(path: type[Resume], run: Run) -> Hashable:
    return path, *(edit.site for edit in run)


def _reason(error: Exception) -> str:
    if isinstance(error, ModelError) and error.__cause__:
        return first_line(error.__cause__)
    return str(error) if isinstance(error, _Mismatch) else first_line(error)
