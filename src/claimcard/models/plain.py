"""The reference way to run edits: a whole forward pass for each run, with plain hooks."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.models.calling import Call
from claimcard.models.hooks import Visit, visiting
from claimcard.models.positions import select
from claimcard.models.steps import Binding
from claimcard.models.taps import Tap


def edit_visits(binding: Binding, call: Call, runs: Sequence[Run], taps: Mapping[Site, Tap]) -> list[Visit]:
    """Hooks for runs of one form, on a pass that holds a copy of the batch for each run."""

    def apply(edits: Sequence[Edit], tap: Tap, activation: Tensor) -> Tensor:
        states = tap.layout.read(activation, len(edits) * call.size)
        selection = select(tap.site, binding.encoded, binding.batch.rows, states.shape[1], call.tokens)
        window = states[:, selection.window].unflatten(0, (len(edits), call.size))
        return tap.layout.write(
            activation, selection.window, binding.apply(edits, tap, selection, window).flatten(0, 1)
        )

    stacked = zip(*runs, strict=True)
    return [(taps[edits[0].site], partial(apply, edits, taps[edits[0].site])) for edits in stacked]


def run_plain(binding: Binding, run: Run, taps: Mapping[Site, Tap]) -> Tensor:
    """`[rows, outputs]` under one run's edits."""
    interface = binding.encoded.interface
    scores = []
    for call in binding.batch.calls:
        with visiting(interface.module, edit_visits(binding, call, [run], taps)):
            scores.append(call.scores(call.forward(interface.module), interface.score))
    return torch.cat(scores, 1)
