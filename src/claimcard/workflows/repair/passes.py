"""Repeated forward passes on the same rows, which run the layers before the first edited one only once."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.data.rows import Rows
from claimcard.model.subject import Subject
from claimcard.network.engine.fast.resume import Recording, is_replayable, skippable_calls
from claimcard.network.engine.session import Session
from claimcard.network.forward import Call, map_tensors
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import evaluation_mode
from claimcard.network.tracing.trace import ModuleCall
from claimcard.workflows.repair.layers import Layer, is_small

MAX_CACHED_BYTES = 2**28


class Passes:
    """Differentiable passes on a set of inputs, in batches of similar length. Use it in evaluation mode.

    Between passes, only the weights or hooks of the `edited` layers, and of those that run after them, may change.
    """

    def __init__(self, subject: Subject, inputs: Rows, edited: Sequence[Layer]) -> None:
        self.encoded = Encoded(subject.interface, inputs)
        self._recordings: dict[tuple[bytes, int], Recording] = {}
        self._bytes = 0
        self._frozen: list[ModuleCall] = []
        self._unread: set[tuple[Any, int]] = set()
        with evaluation_mode(subject.module):
            self._session = Session(self.encoded)
            if not is_small(subject):
                self._find_frozen_calls(edited)

    def _find_frozen_calls(self, edited: Sequence[Layer]) -> None:
        """Choose the calls to replay, if replaying them reproduces a plain pass."""
        trace = self._session.trace
        modules = {layer.module for layer in edited}
        time = min((call.start for call in trace.module_calls if call.module in modules), default=0)
        frozen = skippable_calls(trace, time, is_replayable)
        call = self.encoded.calls(trace.rows[:2])[0]
        plain = self._scores(call, None)
        # In a stack of blocks, only the last one's output is usually read. The others are replayed as NaN, which takes
        # no memory, and would show in the result if they were read.
        last_of_type = {type(each.module): each for each in frozen}
        for unread in ([each for each in frozen if last_of_type[type(each.module)] is not each], []):
            self._frozen, self._unread = frozen, {(each.module, each.call) for each in unread}
            if self._session.engine.agreement.is_close(self._scores(call, self._record(call)), plain):
                return
        self._frozen = []

    def _record(self, call: Call) -> Recording:
        def placeholder(tensor: Tensor) -> Tensor:
            return tensor.new_full((), torch.nan).expand_as(tensor) if tensor.is_floating_point() else tensor

        def counted(tensor: Tensor) -> Tensor:
            self._bytes += tensor.nbytes
            return tensor

        recording = Recording.of(self._session.trace.module, call, self._frozen)
        recording.rewrite(lambda key, result: map_tensors(placeholder if key in self._unread else counted, result))
        return recording

    def _scores(self, call: Call, recording: Recording | None) -> Tensor:
        interface = self.encoded.interface
        with recording.replaying(self._frozen, torch.clone) if recording else nullcontext():
            return call.scores(call.forward(interface.module), interface.score)

    def outputs(self, rows: Indices) -> Tensor:
        """Return `[rows, outputs]`."""
        batches = list(self._session.batched(rows, ()))
        outputs = []
        for items in batches:
            answers = []
            for index, call in enumerate(self.encoded.calls(rows[items])):
                key = rows[items].tobytes(), index
                if self._frozen and key not in self._recordings and self._bytes < MAX_CACHED_BYTES:
                    self._recordings[key] = self._record(call)
                answers.append(self._scores(call, self._recordings.get(key)))
            outputs.append(self.encoded.by_answer(torch.cat(answers, dim=1), rows[items]))
        return torch.cat(outputs)[np.concatenate(batches).argsort()]
