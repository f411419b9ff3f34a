"""Attribution patching: every cell's effect from one backward pass, as the output's slope in the patch's dose."""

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
from claimcard.mechanism.interventions import logits_under
from claimcard.mechanism.patching.cells import MapCell
from claimcard.mechanism.patching.contrast import MainContrast
from claimcard.mechanism.patching.result import Cell, EstimateCheck
from claimcard.mechanism.states import ObservedStates
from claimcard.network.anatomy import Anatomy
from claimcard.network.edits import Patch, Read, Rescue, Run
from claimcard.network.forward import ROWS_AT_ONCE, differentiating
from claimcard.network.runner import Runner
from claimcard.network.tensors import loss_scores
from claimcard.network.tracing.attention import holds

# MERGED: Path patching (Wang et al. 2023): what one head or MLP does by its direct path, and through no other.
# MERGED: The sender gets its partner's output while every later sublayer is held at its own unedited one. The change then travels
# MERGED: along the residual stream alone. For a path to named sites, their states in that pass are read, and a second pass gives
# MERGED: those states to them and edits nothing else.


OUTPUT = "output"
READ_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class Paths:
    """Without `receivers`, the paths lead to the output. `held` are the sublayers' outputs, in the order of running."""

    model: Anatomy
    receivers: tuple[Site, ...]
    held: tuple[Site, ...]

    @classmethod
    def to(cls, model: Anatomy, receivers: Sequence[Site], through_mlps: bool) -> "Paths":
        held = []
        for sublayer in model.sublayers():
            site = sublayer.site
            for receiver in receivers:
                point = model.at(receiver)
                # A receiver that lies past the usual place within a sublayer must see the change before it is undone.
                if holds(sublayer.module_call, point.module_call) and point.time > model.at(site).time:
                    site = replace(receiver, position=None, neuron=None)
            if not (through_mlps and sublayer.is_mlp):
                held.append(site)
        return cls(model, tuple(receivers), tuple(held))

    @property
    def names(self) -> list[str]:
        return list(map(str, self.receivers)) or [OUTPUT]

    def reach_from(self, cell: MapCell) -> bool:
        return not self.receivers or any(self._time(site) > self._time(cell.site) for site in self.receivers)

    def holding(self, position: int | str | None, after: int = 0) -> Run:
        """Hold the sublayers that run after this time. With attention held, no other position can change."""
        before = max(map(self._time, self.receivers), default=np.inf)
        due = [site for site in self.held if after < self._time(site) < before]
        return tuple(Rescue(replace(site, position=position)) for site in due)

    def logits(self, runner: Runner, observed: ObservedStates, cells: Sequence[MapCell], swaps: Swaps) -> Floats:
        """`[cells, swaps, outputs]`."""
        if not self.receivers:
            return logits_under(runner, observed, [self._sending(cell, swaps) for cell in cells], swaps.rows)
        numbers = sum(self.model.at(site).width for site in self.receivers) * len(swaps) * self.model.inputs.longest
        at_once = max(READ_BYTES // (4 * numbers), 1)
        parts = [cells[start : start + at_once] for start in range(0, len(cells), at_once)]
        return np.concatenate([self._relayed(runner, observed, part, swaps) for part in parts])

    def _time(self, site: Site) -> int:
        return self.model.at(site).time

    def _sending(self, cell: MapCell, swaps: Swaps, reads: Iterable[Read] = ()) -> Run:
        # Edits at one place act in their order here, so a receiver is read before it is held.
        return cell.patch(swaps), *reads, *self.holding(cell.site.position, self._time(cell.site))

    def _relayed(self, runner: Runner, observed: ObservedStates, cells: Sequence[MapCell], swaps: Swaps) -> Floats:
        reads = []
        for cell in cells:
            reached = [site for site in self.receivers if self._time(site) > self._time(cell.site)]
            reads.append([Read(_at_the_senders_position(site, cell.site)) for site in reached])
        runner.run([self._sending(cell, swaps, own) for cell, own in zip(cells, reads, strict=True)], swaps.rows)

        second_passes = []
        for own in reads:
            patches = [Patch(read.site, [read.found[item] for item in range(len(swaps))]) for read in own]
            second_passes.append(tuple(patches))
        return logits_under(runner, observed, second_passes, swaps.rows)


def _at_the_senders_position(receiver: Site, sender: Site) -> Site:
    """A direct path stays at its token. Only a pattern also changes at others, whose queries meet the changed key."""
    if receiver.position is not None or receiver.part == "pattern":
        return receiver
    return replace(receiver, position=sender.position)


def receivers_of(to: Site | str | Iterable[Site | str]) -> list[Site]:
    """The output has none."""
    given = [to] if isinstance(to, Site | str) else list(to)
    is_output = [isinstance(each, str) and each.strip().lower() == OUTPUT for each in given]
    if not given or (any(is_output) and len(given) > 1):
        raise InputError(
            "Paths lead to 'output', or to sites such as 'transformer.h.9.attn/head=9/query'. Give one kind."
        )
    return [] if is_output[0] else list(dict.fromkeys(map(Site.parse, given)))


CHECKED_CELLS = 16


def estimated_changes(
    runner: Runner, contrast: MainContrast, cells: list[MapCell], swaps: Swaps, paths: Paths | None
) -> Floats:
    """`[cells, swaps]`: the change of the contrast's output, to first order."""
    # Held sublayers pass no gradient back. Each patch comes after the holding at its own place, so its dose has one.
    holding: Run = paths.holding("all") if paths else ()
    slopes: list[Tensor] = []
    with torch.enable_grad(), progress.stage("Estimating effects"):
        for items in np.array_split(np.arange(len(swaps)), -(-len(swaps) // ROWS_AT_ONCE)):
            batch = swaps.take(items)
            doses = torch.zeros(len(cells), len(items), requires_grad=True)
            patches = []
            for cell, dose in zip(cells, doses, strict=True):
                # A cell's own dose marks its positions, and is scaled by one number for each row.
                patches.append(cell.patch(batch, (torch.tensor(cell.dose[items]).t() * dose).t()))
            (raw,) = runner.run([(*holding, *patches)], batch.rows)
            with differentiating("Scan without a shortlist or an estimate."):
                slopes += torch.autograd.grad(_tested(contrast, raw).sum(), doses)
            progress.advance((items[-1] + 1) / len(swaps))
    return to_floats(torch.cat(slopes, 1))


def _tested(contrast: MainContrast, raw: Tensor) -> Tensor:
    """`Outputs.logits` for one output, with gradients."""
    outputs = contrast.observed.outputs
    scores = loss_scores(outputs, raw)
    own = contrast.output + outputs.is_binary
    if not outputs.exclusive:
        return scores[:, own]
    rivals = torch.arange(scores.shape[1]) != own
    return scores[:, own] - scores[:, rivals].logsumexp(1)


def cells_to_check(sizes: Floats, rng: np.random.Generator) -> Indices:
    """The largest estimates, and as many of the rest, since a flat slope can hide a large effect."""
    largest, rest = np.split(np.argsort(-sizes, kind="stable"), [CHECKED_CELLS // 2])
    return np.sort(np.append(largest, rng.permutation(rest)[: CHECKED_CELLS // 2]))


def agreement(estimates: dict[str, Cell], measured: dict[str, Cell]) -> EstimateCheck:
    estimated, real = np.array([(estimates[name].mean, cell.mean) for name, cell in measured.items()]).T
    correlation = np.corrcoef(estimated, real)[0, 1] if estimated.std() and real.std() else None
    return EstimateCheck(measured=measured, correlation=correlation, largest_error=abs(estimated - real).max())
