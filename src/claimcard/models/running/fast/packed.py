"""For learning an edit in a causal language model: texts of any lengths, and edits at any sites, in one pass.

A step of learning holds a few texts, of as many lengths, and a pass for each length would spend its time reading the
weights. Here each text has one row, which holds its own tokens and then, for each run, a copy of those that the run
can change. A mask lets each copy see the text before it, and itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.models.inputs.positions import Selection, select
from claimcard.models.running.editing import Binding, by_form
from claimcard.models.running.fast.prefix import SharedPrefix, attention_masks, scores_at
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import visiting
from claimcard.models.tracing.trace import Trace

MOST_TOKENS = 2**14
LONGEST_ROW = 2**11


class Packed:
    """One pass. Its arrays count rows as `Binding.items` does."""

    name = "packed endings"

    @staticmethod
    def fits(trace: Trace, runs: int, rows: Indices) -> bool:
        length = (runs + 1) * max(map(trace.encoded.length, rows))
        return length <= LONGEST_ROW and length * len(rows) <= MOST_TOKENS

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint], bindings: Sequence[Binding]) -> bool:
        calls = [call for binding in bindings for call in binding.batch.calls]
        return SharedPrefix.applies(trace, points) and all(
            not call.whole and call.answers == calls[0].answers for call in calls
        )

    def __init__(
        self, trace: Trace, points: Mapping[Site, HookPoint], bindings: Sequence[Binding], runs: Sequence[Run]
    ) -> None:
        self.trace, self.points, self.bindings, self.runs = trace, points, bindings, runs
        rows = sum(len(binding.items) for binding in bindings)
        self.lengths, self.starts = np.zeros(rows, dtype=np.intp), np.zeros((len(runs), rows), dtype=np.intp)
        for binding in bindings:
            self.lengths[binding.items] = length = binding.batch.calls[0].tokens or 0
            for index, run in enumerate(runs):
                firsts = [np.full(len(binding.items), length - 1), *(self._first(binding, edit) for edit in run)]
                self.starts[index, binding.items] = np.min(firsts, axis=0)
        # Where each run's copy of each text ends, along the row.
        self.ends = self.lengths + np.cumsum(self.lengths - self.starts, axis=0)
        self.size = int(self.ends.max())

    def _selection(self, binding: Binding, site: Site) -> Selection:
        tokens = binding.batch.calls[0].tokens or 0
        return select(site, binding.encoded, binding.batch.rows, tokens, tokens)

    def _first(self, binding: Binding, edit: Edit) -> Indices:
        """The first token that an edit can change in each row."""
        start = self._selection(binding, edit.site).start
        if edit.dose is None or edit.dose.ndim < 2 or edit.dose.requires_grad:
            return start
        return np.maximum(start, (edit.dose[binding.items] != 0).cpu().numpy().argmax(1))

    def run(self) -> Tensor:
        """`[runs, rows, outputs]`."""
        visits = [
            (self.points[edits[0].site], partial(self._apply, places, edits))
            for places in by_form(self.runs)
            for edits in zip(*(self.runs[place] for place in places), strict=True)
        ]
        rows = np.arange(len(self.lengths))

        def pick(states: Tensor) -> Tensor:
            return states[torch.from_numpy(rows), torch.from_numpy(self.ends - 1)].flatten(0, 1)[:, None]

        call = replace(self.bindings[0].batch.calls[0], size=self.ends.size)
        with visiting(self.trace.module, visits):
            return scores_at(self.trace, call, pick, self._arguments()).unflatten(0, self.ends.shape)

    def _arguments(self) -> dict[str, Any]:
        index, rows, device = np.arange(self.size), np.arange(len(self.lengths))[:, None], self.trace.encoded.device
        # 0 for the text itself, then the runs from 1, and last the padding, which nothing else sees.
        owner = (index >= np.vstack([self.lengths, self.ends])[..., None]).sum(0)
        ends = np.vstack([self.lengths, self.ends, 0 * self.lengths])[owner, rows]
        position = np.where(owner <= len(self.runs), index - ends + self.lengths[:, None], 0)
        start = np.vstack([0 * self.lengths, self.starts, 0 * self.lengths])[owner, rows]
        own = (owner[..., None] == owner[:, None]) | (index < start[..., None])
        positions = torch.from_numpy(position).to(device)
        kwargs: dict[str, Any] = {}
        for binding in self.bindings:
            for name, value in binding.batch.calls[0].kwargs.items():
                if isinstance(value, Tensor):
                    whole = kwargs.setdefault(name, value.new_zeros(position.shape))
                    whole[binding.items] = value.gather(1, positions[binding.items])
        behind = positions[..., None] - positions[:, None]
        mask = attention_masks(self.trace, len(rows), torch.from_numpy(own).to(device), behind)
        return kwargs | {"position_ids": positions, "attention_mask": mask, "use_cache": False}

    def _apply(self, places: Sequence[int], edits: Sequence[Edit], activation: Tensor) -> Tensor:
        point = self.points[edits[0].site]
        states = point.layout.read(activation).clone()
        for binding in self.bindings:
            selection, items = self._selection(binding, point.site), binding.items
            token, part = np.arange(selection.window.start, selection.window.stop), np.ix_(np.array(places), items)
            copied = token >= self.starts[part][..., None]
            place = token + copied * (self.ends[part] - self.lengths[items])[..., None]
            row, column, kept = map(torch.tensor, (np.broadcast_to(items[:, None], place.shape), place, copied))
            states[row[kept], column[kept]] = binding.apply(edits, point, selection, states[row, column])[kept]
        return point.layout.write(activation, slice(None), states)
