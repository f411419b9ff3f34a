"""A fast path for any model: resume the forward pass at the edited site, with one copy of the batch per edit.

Everything before a site is the same under every edit there. So it is recorded once and replayed, and the edits share
the rest of the pass as one large batch.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.site import Site
from claimcard.network.edits import Run
from claimcard.network.engine.editing import Binding
from claimcard.network.engine.fast.partial_layers import first_readers, recompute_window
from claimcard.network.engine.plain import edit_visits
from claimcard.network.forward import Call, StopPass, map_tensors
from claimcard.network.inputs.positions import select
from claimcard.network.state_guard import override_forward
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import edit_activation, hook_sites
from claimcard.network.tracing.trace import ModuleCall, Trace


def skippable_calls(trace: Trace, time: int, replayable: Callable[[ModuleCall], bool]) -> list[ModuleCall]:
    """Return the outermost calls that have finished by `time` and whose results can be replayed.

    A module's calls are identified by counting them. So a call is not skipped if it contains a module that runs again
    later, since those later calls would be miscounted, or if it has side effects for later layers. Its inner calls are
    skipped instead.
    """
    skippable: list[ModuleCall] = []
    for module_call in trace.module_calls[1:]:
        outermost = not skippable or module_call.start > skippable[-1].end
        must_run = module_call.contains_shared_module or module_call.has_side_effects
        if module_call.end <= time and outermost and not must_run and replayable(module_call):
            skippable.append(module_call)
    return skippable


def is_replayable(module_call: ModuleCall) -> bool:
    return bool(module_call.output and module_call.output.batch_axis == 0)


def first_edit_time(points: Mapping[Site, HookPoint], run: Run) -> int:
    return min(points[edit.site].time for edit in run)


class Recording:
    """The outputs of selected calls in one unedited pass, keyed by module and call number."""

    def __init__(self, results: dict[tuple[nn.Module, int], Any] | None = None) -> None:
        self._results = results or {}

    @classmethod
    def of(cls, root: nn.Module, call: Call, module_calls: Sequence[ModuleCall]) -> "Recording":
        """Record a pass that stops after the last of these calls."""
        recording = cls()
        if module_calls:
            with torch.no_grad(), recording.recording(module_calls, stops=True), suppress(StopPass):
                call.forward(root)
        return recording

    def recording(self, module_calls: Iterable[ModuleCall], stops: bool = False) -> AbstractContextManager[None]:
        """Record these calls in the pass inside the block. With `stops`, raise `StopPass` after the last of them."""
        wanted = {(module_call.module, module_call.call) for module_call in module_calls}

        def record(key: tuple[nn.Module, int], compute: Callable[[], Any]) -> Any:
            result = compute()
            if key in wanted:
                self._results[key] = map_tensors(torch.clone, result)
                if stops and len(self._results) == len(wanted):
                    raise StopPass
            return result

        return _intercepting({module for module, _ in wanted}, record)

    def rewrite(self, change: Callable[[tuple[nn.Module, int], Any], Any]) -> None:
        self._results = {key: change(key, result) for key, result in self._results.items()}

    def result_of(self, module_call: ModuleCall) -> Any:
        return self._results[module_call.module, module_call.call]

    @contextmanager
    def replaying(self, module_calls: Sequence[ModuleCall], expand: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Make these calls return their recorded outputs for one pass. `expand` copies a tensor for each edit."""
        skipped = {(module_call.module, module_call.call) for module_call in module_calls} & self._results.keys()

        def replay(key: tuple[nn.Module, int], compute: Callable[[], Any]) -> Any:
            return map_tensors(expand, self._results[key]) if key in skipped else compute()

        with _intercepting({module for module, _ in skipped}, replay):
            yield


@contextmanager
def _intercepting(
    modules: set[nn.Module], handle: Callable[[tuple[nn.Module, int], Callable[[], Any]], Any]
) -> Iterator[None]:
    counts: Counter[nn.Module] = Counter()

    def counted(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counts[module] += 1
        return handle((module, counts[module] - 1), partial(forward, *args, **kwargs))

    with override_forward({module: partial(counted, module) for module in modules}):
        yield


class Resume:
    """One model call on one batch, recorded up to the first edited site of each run."""

    name = "a resumed pass"
    keeps_token_order = True  # Whether a pass lays out each row's tokens exactly as in the text.

    def __init__(
        self,
        trace: Trace,
        points: Mapping[Site, HookPoint],
        binding: Binding,
        call: Call,
        runs: Sequence[Run],
        recall: Callable[[Sequence[ModuleCall]], Recording] | None = None,
    ) -> None:
        """`recall` returns the recording of some calls from an earlier pass."""
        self.trace = trace
        self.points = points
        self.binding = binding
        self.call = call
        # Maps the time of each run's first edit to the calls that have finished by then.
        self.skipped: dict[int, list[ModuleCall]] = {}
        to_record = []
        for time in {first_edit_time(points, run) for run in runs}:
            self.skipped[time] = skippable_calls(trace, time, self.replayable)
            to_record += self.skipped[time]
        self.readers = {run[0].site: self._readers_of(run) for run in runs if self.keeps_token_order}
        self.recording = (recall or self.record)([*to_record, *chain(*self.readers.values())])

    def _readers_of(self, run: Run) -> list[ModuleCall]:
        """Return the layers that need recomputing only at the tokens of the run's first edit."""
        return first_readers(self.trace, self.points[run[0].site])

    def _reader_overrides(self, run: Run) -> dict[nn.Module, Callable[..., Tensor]]:
        point = self.points[run[0].site]
        next_edit = min((self.points[edit.site].time for edit in run[1:]), default=math.inf)
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for reader in self.readers.get(point.site, ()):
            if reader.end < next_edit:
                cached = self.recording.result_of(reader)
                binding = self.binding
                window = select(
                    point.site, binding.encoded, binding.batch.rows, cached.shape[1], self.call.tokens
                ).window
                forwards[reader.module] = partial(recompute_window, cached, window)
        return forwards

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        return True

    def replayable(self, module_call: ModuleCall) -> bool:
        return is_replayable(module_call)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        return Recording.of(self.trace.module, self.call, module_calls)

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        """Yield `[runs, rows, outputs]` scores and a layout size for each pass. The runs must have the same signature.

        The engine verifies any layout that is larger than all earlier ones. This path has only two sizes: one copy of
        the batch, and several.
        """
        time = first_edit_time(self.points, runs[0])
        runs_per_pass = max(self._rows_per_pass(time) // self.call.size, 1)
        passes = math.ceil(len(runs) / runs_per_pass)
        for index in range(passes):
            start = index * len(runs) // passes
            stop = (index + 1) * len(runs) // passes
            yield self._resumed_pass(runs[start:stop], time), min(stop - start, 2)

    def _rows_per_pass(self, time: int) -> int:
        encoded = self.binding.encoded
        if encoded.one_at_a_time:
            return 1
        return encoded.max_rows or self.trace.tokens_per_batch(after=time) // (self.call.tokens or 1)

    def _resumed_pass(self, runs: Sequence[Run], time: int) -> Tensor:
        call = self.call
        interface = self.binding.encoded.interface

        def copy_for_each_run(tensor: Tensor) -> Tensor:
            # Image patches without a batch axis are concatenated, with the same number for each row.
            has_patches = self.trace.joined and tensor.ndim > 0 and len(tensor) % call.size == 0
            if has_patches or tensor.shape[:1] == (call.size,):
                return torch.cat([tensor] * len(runs))
            return tensor.clone()

        args, kwargs = map_tensors(copy_for_each_run, (call.args, call.kwargs))
        # A shared argument must not be copied per run, even if its length happens to equal the batch size.
        for name in self.trace.shared:
            kwargs[name] = call.kwargs[name].clone()
        visits = edit_visits(self.binding, call, runs, self.points)
        replaying = self.recording.replaying(self.skipped[time], copy_for_each_run)
        with replaying, override_forward(self._reader_overrides(runs[0])), hook_sites(interface.module, visits):
            result = replace(call, args=args, kwargs=kwargs).forward(interface.module)
        scores = call.repeated(len(runs)).scores(result, interface.score)
        return scores.unflatten(0, (len(runs), call.size))


class FromStates(Resume):
    """For edits of the only activation that an encoder's head reads. It is already captured, so no block runs."""

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        """Record one row for the shapes of the outputs, and put the captured activations in the only one used."""
        binding = self.binding
        rows = binding.batch.rows
        (site,) = self.readers
        point = self.points[site]
        (longest,) = binding.part(binding.encoded.lengths[rows].argmax(0, keepdims=True)).batch.calls
        recording = Recording.of(self.trace.module, longest, module_calls)
        states = binding.donors[site].stacked(rows)  # [rows, 1, d]

        def for_every_row(key: tuple[nn.Module, int], result: Any) -> Any:
            result = map_tensors(lambda tensor: tensor.expand(len(rows), *tensor.shape[1:]), result)
            if key[0] is not point.module_call.module:
                return result
            return edit_activation(result, lambda activation: states.to(activation).expand_as(activation))

        recording.rewrite(for_every_row)
        return recording

    def _readers_of(self, run: Run) -> list[ModuleCall]:
        return []
