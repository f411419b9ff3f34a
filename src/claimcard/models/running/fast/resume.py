"""For any model: resume from the site, with a copy of the batch for each edit.

What runs before a site is the same under every edit there. So it is computed once and replayed, and the edits share
the rest of the pass as one large batch.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from claimcard.core.edits import Run
from claimcard.core.site import Site
from claimcard.models.calling import Call, map_tensors
from claimcard.models.running.editing import Binding
from claimcard.models.running.fast.replay import Recording, finished_by
from claimcard.models.running.plain import edit_visits
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import visiting
from claimcard.models.tracing.trace import ModuleCall, Trace


class Resume:
    """One call on one batch, recorded up to the first site of each of `runs`."""

    name = "a resumed pass"

    def __init__(
        self, trace: Trace, points: Mapping[Site, HookPoint], binding: Binding, call: Call, runs: Sequence[Run]
    ) -> None:
        self.trace = trace
        self.points = points
        self.binding = binding
        self.call = call
        # For each time at which some run's first edit falls, the calls that are over by then.
        self.skipped: dict[int, list[ModuleCall]] = {}
        to_record = []
        for time in set(map(self.first_edit_time, runs)):
            self.skipped[time] = finished_by(trace, time, self.replayable)
            to_record += self.skipped[time]
        self.recording = self.record(to_record)

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        return True

    def replayable(self, module_call: ModuleCall) -> bool:
        return bool(module_call.output and module_call.output.batch_axis == 0)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        return Recording(self.trace.module, self.call, module_calls)

    def first_edit_time(self, run: Run) -> int:
        return min(self.points[edit.site].time for edit in run)

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        """For runs of one form, pass by pass: `[runs, rows, outputs]`, and the size of the pass's layout.

        The engine checks a layout that is larger than any before it. Here only one copy and several differ.
        """
        time = self.first_edit_time(runs[0])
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
        return encoded.most_rows or self.trace.tokens_per_batch(after=time) // (self.call.tokens or 1)

    def _resumed_pass(self, runs: Sequence[Run], time: int) -> Tensor:
        call = self.call
        interface = self.binding.encoded.interface

        def copy_for_each_run(tensor: Tensor) -> Tensor:
            # Patches that have no batch axis come in the same number for each row.
            has_patches = self.trace.joined and tensor.ndim > 0 and len(tensor) % call.size == 0
            if has_patches or tensor.shape[:1] == (call.size,):
                return torch.cat([tensor] * len(runs))
            return tensor.clone()

        args, kwargs = map_tensors(copy_for_each_run, (call.args, call.kwargs))
        for name in self.trace.shared:  # One of these may have the batch's length by chance.
            kwargs[name] = call.kwargs[name].clone()
        visits = edit_visits(self.binding, call, runs, self.points)
        with self.recording.replaying(self.skipped[time], copy_for_each_run), visiting(interface.module, visits):
            result = replace(call, args=args, kwargs=kwargs).forward(interface.module)
        scores = call.repeated(len(runs)).scores(result, interface.score)
        return scores.unflatten(0, (len(runs), call.size))
