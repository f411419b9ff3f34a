"""For any model: resume from the site, with a copy of the batch for each edit.

What runs before a site is the same under every edit there. So it is computed once and replayed, and the edits share
the rest of the pass as one large batch.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from claimcard.core.edits import Run
from claimcard.core.site import Site
from claimcard.models.calling import Call, map_tensors
from claimcard.models.inputs.positions import select
from claimcard.models.overrides import overriding
from claimcard.models.running.editing import Binding
from claimcard.models.running.fast.replay import Recording, finished_by
from claimcard.models.running.fast.sparing import first_readers, with_other_tokens_kept
from claimcard.models.running.plain import edit_visits
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import edited, visiting
from claimcard.models.tracing.trace import Trace
from claimcard.models.tracing.watching import ModuleCall


class Resume:
    """One call on one batch, recorded up to the first site of each of `runs`."""

    name = "a resumed pass"
    keeps_token_order = True  # Whether a pass has each row's tokens as they are in the text.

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
        self.readers = {run[0].site: self._readers_of(run) for run in runs if self.keeps_token_order}
        self.recording = self.record([*to_record, *chain(*self.readers.values())])

    def _readers_of(self, run: Run) -> list[ModuleCall]:
        """The layers that need computing only at the tokens of the run's first edit."""
        site = run[0].site
        is_worth_it = site.position not in (None, "all") and not self.trace.encoded.scales_by_batch
        return first_readers(self.trace, self.points[site]) if is_worth_it else []

    def _keeping_other_tokens(self, run: Run) -> dict[nn.Module, Callable[..., Tensor]]:
        point = self.points[run[0].site]
        next_edit = min((self.points[edit.site].time for edit in run[1:]), default=math.inf)
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for reader in self.readers.get(point.site, ()):
            if reader.end < next_edit:
                kept = self.recording.result_of(reader)
                binding = self.binding
                window = select(point.site, binding.encoded, binding.batch.rows, kept.shape[1], self.call.tokens).window
                forwards[reader.module] = partial(with_other_tokens_kept, kept, window)
        return forwards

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
        replaying = self.recording.replaying(self.skipped[time], copy_for_each_run)
        with replaying, overriding(self._keeping_other_tokens(runs[0])), visiting(interface.module, visits):
            result = replace(call, args=args, kwargs=kwargs).forward(interface.module)
        scores = call.repeated(len(runs)).scores(result, interface.score)
        return scores.unflatten(0, (len(runs), call.size))


class FromStates(Resume):
    """For edits of the one state that an encoder's head reads. The first pass has captured it, so no block need run."""

    def record(self, module_calls: Sequence[ModuleCall]) -> Recording:
        """One row gives the form of each call's result. Nothing reads those but at the site, which gets its states."""
        binding = self.binding
        rows = binding.batch.rows
        (site,) = self.readers
        point = self.points[site]
        (longest,) = binding.part(binding.encoded.lengths[rows].argmax(0, keepdims=True)).batch.calls
        recording = Recording(self.trace.module, longest, module_calls)
        states = binding.donors[site].stacked(rows)  # [rows, 1, d]

        def for_every_row(key: tuple[nn.Module, int], result: Any) -> Any:
            result = map_tensors(lambda tensor: tensor.expand(len(rows), *tensor.shape[1:]), result)
            if key[0] is not point.module_call.module:
                return result
            return edited(result, lambda activation: states.to(activation).expand_as(activation))

        recording.rewrite(for_every_row)
        return recording

    def _readers_of(self, run: Run) -> list[ModuleCall]:
        return []
