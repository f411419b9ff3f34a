"""Path patching (Wang et al. 2023): what one head or MLP does by its direct path, and through no other.

The sender gets its partner's output while every later sublayer is held at its own unedited one. The change then travels
along the residual stream alone. For a path to named sites, their states in that pass are read, and a second pass gives
those states to them and edits nothing else.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.edits import Patch, Read, Rescue, Run
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.measure.interventions import logits_under
from claimcard.measure.states import ObservedStates
from claimcard.measure.swaps import Swaps
from claimcard.models.anatomy import Anatomy
from claimcard.models.runner import Runner
from claimcard.models.tracing.attending import holds
from claimcard.patching.cells import MapCell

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
