"""For any model: resume from the site, with a copy of the batch for each edit."""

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
        self.trace, self.points, self.binding, self.call = trace, points, binding, call
        self.skipped = {time: finished_by(trace, time, self.replayable) for time in {self.cut(run) for run in runs}}
        self.recording = self.record(
            [module_call for module_calls in self.skipped.values() for module_call in module_calls]
        )

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        return True

    def replayable(self, module_call: ModuleCall) -> bool:
        return bool(module_call.output and module_call.output.batch_axis == 0)

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        return Recording(self.trace.module, self.call, module_calls)

    def cut(self, run: Run) -> int:
        return min(self.points[edit.site].time for edit in run)

    def run(self, runs: Sequence[Run]) -> Iterator[tuple[Tensor, int]]:
        """For runs of one form, pass by pass: `[runs, rows, outputs]`, and the size of the pass's layout."""
        call, interface, cut = self.call, self.binding.encoded.interface, self.cut(runs[0])
        rows = self.trace.tokens_per_batch(after=cut) // (call.tokens or 1)
        rows = 1 if self.binding.encoded.one_at_a_time else interface.batch_size or rows
        passes = -(-len(runs) // max(rows // call.size, 1))
        for index in range(passes):
            part = runs[index * len(runs) // passes : (index + 1) * len(runs) // passes]

            def spread(tensor: Tensor, copies: int = len(part)) -> Tensor:
                # Patches that have no batch axis come in the same number for each row.
                has_patches = self.trace.joined and tensor.ndim > 0 and len(tensor) % call.size == 0
                has_rows = has_patches or tensor.shape[:1] == (call.size,)
                return torch.cat([tensor] * copies) if has_rows else tensor.clone()

            args, kwargs = map_tensors(spread, (call.args, call.kwargs))
            kwargs |= {name: call.kwargs[name].clone() for name in self.trace.shared}
            visits = edit_visits(self.binding, call, part, self.points)
            with self.recording.replaying(self.skipped[cut], spread), visiting(interface.module, visits):
                result = replace(call, args=args, kwargs=kwargs).forward(interface.module)
            scores = replace(call, size=len(part) * call.size).scores(result, interface.score)
            yield scores.unflatten(0, (len(part), call.size)), min(len(part), 2)
