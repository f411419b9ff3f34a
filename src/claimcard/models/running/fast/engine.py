"""Choosing a way to run edits, and checking it against plain hooks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.edits import Run
from claimcard.core.errors import InputError, ModelError, first_line
from claimcard.core.site import Site
from claimcard.models.calling import out_of_memory
from claimcard.models.running.editing import Binding, by_form
from claimcard.models.running.fast.kernels import Kernels
from claimcard.models.running.fast.overrides import overriding
from claimcard.models.running.fast.packed import Packed
from claimcard.models.running.fast.prefix import SharedPrefix
from claimcard.models.running.fast.resume import Resume
from claimcard.models.running.plain import run_plain
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.trace import Trace

PLAIN = "plain hooks"
CHECKED_ROWS = 2
LEAST_WORK = 4


class _Mismatch(Exception):
    """A fast path's result is not that of plain hooks."""


class Engine:
    """Runs edits by the fastest way that applies, and that has been seen to agree with plain hooks.

    Attributes:
        used: The ways in which edits were run.
        refusals: For each way that was tried and dropped, the reason.
    """

    def __init__(self, trace: Trace, points: Mapping[Site, HookPoint]) -> None:
        self.trace, self.points = trace, points
        self.ways: tuple[type[Resume], ...] = (
            () if trace.encoded.interface.engine == "plain" else (SharedPrefix, Resume)
        )
        self.used: set[str] = set()
        self.refusals: dict[str, str] = {}
        self._allowed: dict[Hashable, bool] = {}
        self._checked: dict[Hashable, int] = defaultdict(int)

    @property
    def description(self) -> str:
        return " and ".join(sorted(self.used))

    @property
    def history(self) -> tuple[list[str], dict[str, str]]:
        """What a card says of the engine, to be kept beside a result."""
        return sorted(self.used), dict(self.refusals)

    def adopt(self, history: tuple[list[str], dict[str, str]]) -> None:
        self.used.update(history[0])
        self.refusals |= history[1]

    def tuned(self) -> AbstractContextManager[None]:
        """Within this block, standard layers use the quicker kernels."""
        return overriding(self._kernels)

    @cached_property
    def _kernels(self) -> Mapping[nn.Module, Callable[..., Any]]:
        trace = self.trace
        forwards = Kernels(trace.module).forwards if self.ways and torch.backends.mkldnn.is_available() else {}
        if not forwards or trace.result is None:
            return {}
        try:
            with torch.no_grad(), overriding(forwards):
                result = trace.gist(trace.sample, trace.sample.forward(trace.module))
        except Exception:  # The model may view its feature maps in their usual order, or this PyTorch lack a routine.
            return {}
        return forwards if result is not None and self._agree(result, trace.result, trace.result) else {}

    def run(self, binding: Binding, runs: Sequence[Run]) -> Iterator[tuple[list[int], Tensor]]:
        """For each group of runs of one form: their places in `runs`, and `[runs, rows, outputs]`."""
        groups = by_form(runs)
        started: dict[type[Resume], list[Resume]] = {}

        def attempt(way: type[Resume], group: Sequence[Run]) -> Tensor:
            if way not in started:
                takers = [runs[first] for first, *_ in groups if self._may(way, runs[first])]
                with self.tuned():
                    started[way] = [way(self.trace, self.points, binding, call, takers) for call in binding.batch.calls]
            return self._checked_run(started[way], binding, group)

        for places in groups:
            group = [runs[index] for index in places]
            worthwhile = len(group) * len(binding.items) >= LEAST_WORK or len(self.trace.encoded) >= LEAST_WORK
            found = (self._try(way, group, attempt) for way in self.ways if worthwhile and self._may(way, group[0]))
            scores = next((scores for scores in found if scores is not None), None)
            yield places, self._whole_passes(binding, group) if scores is None else scores

    def together(self, bindings: Sequence[Binding], runs: Sequence[Run]) -> Tensor | None:
        """`[runs, rows, outputs]` from one pass over all the batches, or None where that way does not suit."""
        points = [self.points[site] for site in {edit.site for run in runs for edit in run}]
        if (
            not (self.ways and points)
            or Packed.name in self.refusals
            or not Packed.applies(self.trace, points, bindings)
        ):
            return None
        packed, key = Packed(self.trace, self.points, bindings, runs), frozenset(points)
        try:
            with self.tuned():
                scores = packed.run()
            if packed.size > self._checked[key]:
                self._check(scores[-1, bindings[-1].items], bindings[-1], runs[-1], scores)
                self._checked[key] = packed.size
        except Exception as error:  # The other ways take over, and raise it again if it was the model's own.
            self.refusals[Packed.name] = _reason(error)
            return None
        self.used.add(Packed.name)
        return scores

    def _check(self, found: Tensor, binding: Binding, run: Run, every: Tensor) -> None:
        with torch.no_grad():
            expected = run_plain(binding.part(slice(CHECKED_ROWS)), run, self.points)
        if not self._agree(found[:CHECKED_ROWS], expected, every):
            raise _Mismatch("its result differs from that of plain hooks")

    def _may(self, way: type[Resume], run: Run) -> bool:
        if (key := _key(way, run)) not in self._allowed:
            self._allowed[key] = bool(run) and way.applies(self.trace, [self.points[edit.site] for edit in run])
        return self._allowed[key]

    def _whole_passes(self, binding: Binding, group: Sequence[Run]) -> Tensor:
        if not group[0]:
            with self.tuned():
                return run_plain(binding, (), self.points).expand(len(group), -1, -1)
        self.used.add(PLAIN)
        return torch.stack([run_plain(binding, run, self.points) for run in group])

    def _try(self, way: type[Resume], group: Sequence[Run], attempt: Callable[..., Tensor]) -> Tensor | None:
        """A way that fails twice does not suit the model. A failure that does not repeat was the model's own."""
        failures: list[Exception] = []
        while len(failures) < 2:
            try:
                scores = attempt(way, group)
            except Exception as error:
                if isinstance(error, InputError) and not isinstance(error, ModelError):
                    return None
                if out_of_memory(error):
                    raise
                failures += [error] * (2 if isinstance(error, _Mismatch) else 1)
            else:
                if failures:
                    raise failures[0]
                self.used.add(way.name)
                return scores
        self._allowed[_key(way, group[0])] = False
        self.refusals[way.name] = _reason(failures[0])
        return None

    def _checked_run(self, calls: Sequence[Resume], binding: Binding, group: Sequence[Run]) -> Tensor:
        """Any layout larger than one already checked is checked too, at the last edit of its pass."""
        with self.tuned():
            passes = [list(call.run(group)) for call in calls]
        scores = torch.cat([torch.cat([part for part, _ in found]) for found in passes], 2)
        key, done = _key(type(calls[0]), group[0]), 0
        for part, layout in passes[0]:
            done += len(part)
            if layout > self._checked[key]:
                self._check(scores[done - 1], binding, group[done - 1], scores)
                self._checked[key] = layout
        return scores

    def _agree(self, found: Tensor, expected: Tensor, every: Tensor) -> bool:
        """Equal up to rounding, which grows with the size of the outputs."""
        rounding = max(2e-5, 4 * torch.finfo(self.trace.encoded.dtype or torch.float32).eps)
        allowed = rounding * torch.maximum(expected.abs().max(), every.detach().abs().mean())
        return found.shape == expected.shape and bool((found.detach() - expected).abs().max() <= allowed)


def _key(way: type[Resume], run: Run) -> Hashable:
    return way, *(edit.site for edit in run)


def _reason(error: Exception) -> str:
    if isinstance(error, ModelError) and error.__cause__:
        return first_line(error.__cause__)
    return str(error) if isinstance(error, _Mismatch) else first_line(error)
