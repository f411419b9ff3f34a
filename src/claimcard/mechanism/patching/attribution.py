"""Path patching and attribution patching, the two variants of a scan.

Path patching (Wang et al. 2023) measures the effect of one head or MLP through its direct path only. Attribution
patching estimates every cell's effect from one backward pass, as the output's gradient with respect to the patch's
dose.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.patching.cells import MapCell
from claimcard.mechanism.patching.contrast import Measurer
from claimcard.mechanism.patching.result import Cell, EstimateCheck
from claimcard.network.anatomy import NetworkFacts
from claimcard.network.edits import Patch, Read, Rescue, Run
from claimcard.network.forward import BACKWARD_BATCH_SIZE, wrap_backward_errors
from claimcard.network.runner import Runner
from claimcard.network.tracing.attention import contains_call
from claimcard.network.tracing.residual_stream import Sublayer

OUTPUT = "output"
MAX_READ_BYTES = 2**28

CHECKED_CELLS = 16


@dataclass(frozen=True, eq=False)
class Paths:
    """The direct paths from a sender to the `receivers`, or to the output if there are none.

    The sender is patched from its partner while every later sublayer is frozen at its unedited output, so the change
    travels only along the residual stream. With receivers, their activations are captured in that pass, and a second
    pass patches them in and edits nothing else. `held` lists the sublayers to freeze, in execution order.
    """

    model: NetworkFacts
    receivers: tuple[Site, ...]
    held: tuple[Sublayer, ...]

    @classmethod
    def to(cls, model: NetworkFacts, receivers: Sequence[Site], through_mlps: bool) -> "Paths":
        held = []
        for sublayer in model.sublayers():
            site = sublayer.site
            for receiver in receivers:
                point = model.at(receiver)
                # If a receiver lies inside the sublayer after its usual freezing point, freeze at the receiver instead,
                # so that it sees the change.
                if contains_call(sublayer.module_call, point.module_call) and point.time > model.at(site).time:
                    site = replace(receiver, position=None, neuron=None)
            if not (through_mlps and sublayer.is_mlp):
                held.append(replace(sublayer, site=site))
        return cls(model, tuple(receivers), tuple(held))

    @property
    def names(self) -> list[str]:
        return list(map(str, self.receivers)) or [OUTPUT]

    def is_reachable_from(self, cell: MapCell) -> bool:
        return not self.receivers or any(self._time(site) > self._time(cell.site) for site in self.receivers)

    def frozen_run(self, position: int | str | None, after: int = 0) -> Run:
        """Freeze the sublayers that run after time `after`, against a change at `position`."""
        before = max(map(self._time, self.receivers), default=np.inf)
        # Attention carries a change to other tokens, except from the last token of a causal model.
        reached = position if position == "last" and self.model.predicts_next_token else "all"
        frozen = [sublayer for sublayer in self.held if after < self._time(sublayer.site) < before]
        return tuple(Rescue(replace(each.site, position=position if each.is_mlp else reached)) for each in frozen)

    def measure(self, runner: Runner, measurer: Measurer, cells: Sequence[MapCell]) -> list[Cell]:
        """Measure the effect of editing each cell along its direct paths."""
        swaps = measurer.swaps
        if not self.receivers:
            return measurer.cells([self._sender_edits(cell, swaps) for cell in cells])
        values_per_cell = (
            sum(self.model.at(site).width for site in self.receivers) * len(swaps) * self.model.inputs.longest
        )
        cells_per_batch = max(MAX_READ_BYTES // (4 * values_per_cell), 1)
        batches = [cells[start : start + cells_per_batch] for start in range(0, len(cells), cells_per_batch)]
        return [cell for batch in batches for cell in measurer.cells(self._second_passes(runner, batch, swaps))]

    def _time(self, site: Site) -> int:
        return self.model.at(site).time

    def _sender_edits(self, cell: MapCell, swaps: Swaps, reads: Iterable[Read] = ()) -> Run:
        # Edits at one site apply in this order, so a receiver is read before it is frozen.
        return cell.patch(swaps), *reads, *self.frozen_run(cell.site.position, self._time(cell.site))

    def _second_passes(self, runner: Runner, cells: Sequence[MapCell], swaps: Swaps) -> list[Run]:
        reads = []
        for cell in cells:
            reached = [site for site in self.receivers if self._time(site) > self._time(cell.site)]
            reads.append([Read(_at_sender_position(site, cell.site)) for site in reached])
        runner.run(
            [self._sender_edits(cell, swaps, cell_reads) for cell, cell_reads in zip(cells, reads, strict=True)],
            swaps.rows,
        )

        second_passes: list[Run] = []
        for cell_reads in reads:
            patches = [Patch(read.site, [read.found[item] for item in range(len(swaps))]) for read in cell_reads]
            second_passes.append(tuple(patches))
        return second_passes


def _at_sender_position(receiver: Site, sender: Site) -> Site:
    """A direct path stays at its token. Only an attention pattern also changes at other tokens, via the changed key."""
    if receiver.position is not None or receiver.part == "pattern":
        return receiver
    return replace(receiver, position=sender.position)


def parse_receivers(to: Site | str | Iterable[Site | str]) -> list[Site]:
    """Parse the `to` option into receiver sites. The list is empty for paths to the output."""
    targets = [to] if isinstance(to, Site | str) else list(to)
    is_output = [isinstance(target, str) and target.strip().lower() == OUTPUT for target in targets]
    if not targets or (any(is_output) and len(targets) > 1):
        raise InputError(
            "to (--to) must be either 'output' or one or more sites, such as 'transformer.h.9.attn/head=9/query'."
        )
    return [] if is_output[0] else list(dict.fromkeys(map(Site.parse, targets)))


def estimated_changes(measurer: Measurer, cells: list[MapCell], paths: Paths | None) -> Floats:
    """`[cells, swaps]`: the first-order estimate of the change in the metric."""
    swaps = measurer.swaps
    # Frozen sublayers block gradients. Each patch is applied after the freeze at its own site, so its dose gets one.
    holding: Run = paths.frozen_run("all") if paths else ()
    slopes: list[Tensor] = []
    with torch.enable_grad(), progress.stage("Estimating effects"):
        for items in np.array_split(np.arange(len(swaps)), math.ceil(len(swaps) / BACKWARD_BATCH_SIZE)):
            batch = swaps.take(items)
            doses = torch.zeros(len(cells), len(items), requires_grad=True)
            patches = []
            for cell, dose in zip(cells, doses, strict=True):
                # `cell.dose` masks the cell's positions, and is scaled by one differentiable factor per row.
                patches.append(cell.patch(batch, (torch.tensor(cell.dose[items]).t() * dose).t()))
            values = measurer.metric.under([(*holding, *patches)], items)
            with wrap_backward_errors("Scan without a shortlist or an estimate."):
                slopes += torch.autograd.grad(values.sum(), doses)
            progress.advance((items[-1] + 1) / len(swaps))
    return to_floats(torch.cat(slopes, 1))


def cells_to_check(sizes: Floats, rng: np.random.Generator) -> Indices:
    """Select the largest estimates and an equal number of others, since a small gradient can hide a large effect."""
    largest, rest = np.split(np.argsort(-sizes, kind="stable"), [CHECKED_CELLS // 2])
    return np.sort(np.append(largest, rng.permutation(rest)[: CHECKED_CELLS // 2]))


def agreement(estimates: dict[str, Cell], measured: dict[str, Cell]) -> EstimateCheck:
    estimated, real = np.array([(estimates[name].mean, cell.mean) for name, cell in measured.items()]).T
    correlation = np.corrcoef(estimated, real)[0, 1] if estimated.std() and real.std() else None
    return EstimateCheck(measured=measured, correlation=correlation, largest_error=abs(estimated - real).max())
