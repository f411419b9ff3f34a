"""A fast path for training edits in a causal language model: all text lengths and all sites in one pass.

A training step has a few texts of different lengths, and one pass per length would be dominated by reading the weights.
Instead, each text gets one row, which holds its tokens followed, for each run, by a copy of the *suffix* that the run
can change. An attention mask lets each suffix attend to itself and to the text before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.network.edits import Edit, Run
from claimcard.network.engine.editing import Binding, group_by_signature
from claimcard.network.engine.fast.prefix import SharedPrefix, attention_masks, scores_at
from claimcard.network.inputs.positions import Selection, select
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.hooks import hook_sites
from claimcard.network.tracing.trace import Trace

MAX_TOKENS = 2**14
MAX_ROW_LENGTH = 2**11


class Packed:
    """One packed pass. Its arrays are indexed by `Binding.items`.

    A row consists of segments: `text | suffix of run 0 | suffix of run 1 | ... | padding`.

    Attributes:
        lengths: `[rows]`: the number of tokens in each text.
        starts: `[runs, rows]`: the position in the text at which each run's suffix begins.
        ends: `[runs, rows]`: the column just after each run's suffix.
        size: The length of the longest row, to which the others are padded.
    """

    name = "packed endings"

    @staticmethod
    def fits(trace: Trace, runs: int, rows: Indices) -> bool:
        """Return whether the pass is small enough even if every suffix is a whole text."""
        length = (runs + 1) * max(map(trace.encoded.length, rows))
        return length <= MAX_ROW_LENGTH and length * len(rows) <= MAX_TOKENS

    @staticmethod
    def applies(trace: Trace, points: Sequence[HookPoint]) -> bool:
        """Return whether this path applies. It packs unpadded texts, so a multi-token answer needs its own pass."""
        return SharedPrefix.applies(trace, points) and not trace.encoded.has_long_answers

    def __init__(
        self, trace: Trace, points: Mapping[Site, HookPoint], bindings: Sequence[Binding], runs: Sequence[Run]
    ) -> None:
        self.trace = trace
        self.points = points
        self.bindings = bindings
        self.runs = runs
        rows = sum(len(binding.items) for binding in bindings)
        self.lengths = np.zeros(rows, dtype=np.intp)
        self.starts = np.zeros((len(runs), rows), dtype=np.intp)
        for binding in bindings:
            length = binding.batch.calls[0].tokens or 0
            self.lengths[binding.items] = length
            for index, run in enumerate(runs):
                start = np.full(len(binding.items), length - 1)  # The last token is scored, so it is always copied.
                for edit in run:
                    start = np.minimum(start, binding.first_changed(edit, self._selection(binding, edit.site)))
                self.starts[index, binding.items] = start
        self.ends = self.lengths + np.cumsum(self.lengths - self.starts, axis=0)
        self.size = int(self.ends.max())

    def _selection(self, binding: Binding, site: Site) -> Selection:
        tokens = binding.batch.calls[0].tokens or 0
        return select(site, binding.encoded, binding.batch.rows, tokens, tokens)

    def run(self) -> Tensor:
        """Return the `[runs, rows, outputs]` scores."""
        visits = []
        for run_indices in group_by_signature(self.runs):
            runs = [self.runs[index] for index in run_indices]
            for edits in zip(*runs, strict=True):
                visits.append((self.points[edits[0].site], partial(self._apply, run_indices, edits)))
        rows = torch.from_numpy(np.arange(len(self.lengths)))
        last_columns = torch.from_numpy(self.ends - 1)

        def pick(states: Tensor) -> Tensor:
            return states[rows, last_columns].flatten(0, 1)[:, None]  # [runs × rows, 1, d]

        call = replace(self.bindings[0].batch.calls[0], size=len(rows))
        if call.answers is not None:
            answers = np.empty((len(rows), call.answers.shape[1]), dtype=np.intp)
            for binding in self.bindings:
                answers[binding.items] = np.asarray(binding.batch.calls[0].answers)
            call = replace(call, answers=answers)
        call = call.repeated(len(self.runs))
        with hook_sites(self.trace.module, visits):
            return scores_at(self.trace, call, pick, self._arguments()).unflatten(0, self.ends.shape)

    def _arguments(self) -> dict[str, Any]:
        device = self.trace.encoded.device
        column = np.arange(self.size)
        row = np.arange(len(self.lengths))[:, None]
        zeros = np.zeros_like(self.lengths)

        # Each of these is [rows, size]. Segment 0 is the text, the runs count from 1, and the padding comes last.
        segment = (column >= np.vstack([self.lengths, self.ends])[..., None]).sum(0)
        segment_end = np.vstack([self.lengths, self.ends, zeros])[segment, row]
        prefix_length = np.vstack([zeros, self.starts, zeros])[segment, row]
        # Every segment ends with the text's last token, so positions are counted back from there.
        position = np.where(segment <= len(self.runs), column - segment_end + self.lengths[:, None], 0)
        position_ids = torch.from_numpy(position).to(device)

        # A column takes its token id, and any other argument, from its position in the text.
        arguments: dict[str, Any] = {}
        for binding in self.bindings:
            for name, value in binding.batch.calls[0].kwargs.items():
                if isinstance(value, Tensor):
                    packed = arguments.setdefault(name, value.new_zeros(position.shape))
                    packed[binding.items] = value.gather(1, position_ids[binding.items])

        # Each of these is [rows, queries, keys].
        same_segment = segment[..., None] == segment[:, None]
        in_prefix = column < prefix_length[..., None]
        same_text = torch.from_numpy(same_segment | in_prefix).to(device)
        distance = position_ids[..., None] - position_ids[:, None]
        mask = attention_masks(self.trace, len(row), same_text, distance)
        return arguments | {"position_ids": position_ids, "attention_mask": mask, "use_cache": False}

    def _apply(self, run_indices: Sequence[int], edits: Sequence[Edit], activation: Tensor) -> Tensor:
        point = self.points[edits[0].site]
        states = point.layout.read(activation).clone()  # [rows, size, d]
        for binding in self.bindings:
            items = binding.items
            selection = self._selection(binding, point.site)
            position = np.arange(selection.window.start, selection.window.stop)
            cells = np.ix_(np.array(run_indices), items)

            # Each of these is [edits, rows, window]. A position before a run's suffix is read from the original text.
            in_suffix = position >= self.starts[cells][..., None]
            columns = position + in_suffix * (self.ends[cells] - self.lengths[items])[..., None]
            column = torch.tensor(columns)
            row = torch.tensor(np.broadcast_to(items[:, None], columns.shape))
            writable = torch.tensor(in_suffix)

            edited = binding.apply(edits, point, selection, states[row, column])
            states[row[writable], column[writable]] = edited[writable]
        return point.layout.write(activation, slice(None), states)
