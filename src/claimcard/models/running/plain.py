"""The reference way to run edits: a whole forward pass for each run, with plain hooks."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.models.calling import Call
from claimcard.models.inputs.positions import select
from claimcard.models.running.editing import Binding
from claimcard.models.tracing.hook_points import HookPoint
from claimcard.models.tracing.hooks import Visit, visiting


def edit_visits(binding: Binding, call: Call, runs: Sequence[Run], points: Mapping[Site, HookPoint]) -> list[Visit]:
    """Hooks for runs of one form, on a pass that holds a copy of the batch for each run."""

    def apply(edits: Sequence[Edit], point: HookPoint, activation: Tensor) -> Tensor:
        states = point.layout.read(activation, len(edits) * call.size)
        selection = select(point.site, binding.encoded, binding.batch.rows, states.shape[1], call.tokens)
        window = states[:, selection.window].unflatten(0, (len(edits), call.size))  # [edits, rows, window, d]
        edited = binding.apply(edits, point, selection, window)
        return point.layout.write(activation, selection.window, edited.flatten(0, 1))

    visits: list[Visit] = []
    for edits in zip(*runs, strict=True):  # Every run's first edit, then every run's second, and so on.
        point = points[edits[0].site]
        visits.append((point, partial(apply, edits, point)))
    return visits


def run_plain(binding: Binding, run: Run, points: Mapping[Site, HookPoint]) -> Tensor:
    """`[rows, outputs]` under one run's edits."""
    interface = binding.encoded.interface
    scores = []
    for call in binding.batch.calls:
        with visiting(interface.module, edit_visits(binding, call, [run], points)):
            scores.append(call.scores(call.forward(interface.module), interface.score))
    return torch.cat(scores, 1)
