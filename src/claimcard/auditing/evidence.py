"""What an audit measured: everything that its verdict depends on, and nothing else."""

from enum import StrEnum
from typing import Literal

from claimcard.causal.records import Effect, Margins, Movement
from claimcard.core.record import Record
from claimcard.geometry.records import Decoding


class Verdict(StrEnum):
    """What may be said of a model, or of one site. `docs/method.md` defines each."""

    USED = "used"
    CONDITIONAL = "conditional"
    REDUNDANT = "redundant"
    BYPASSED = "bypassed"
    CONFIDENCE_ONLY = "confidence_only"
    UNUSED = "unused"
    CONTROLLABLE = "controllable"
    OFF_MANIFOLD = "off_manifold"
    ABSENT = "absent"
    INCONCLUSIVE = "inconclusive"


USE = (Verdict.USED, Verdict.CONDITIONAL, Verdict.REDUNDANT)


class SiteEvidence(Record):
    """The measurements at one site. Those that its verdict cannot turn on are not made, and are None.

    Attributes:
        all_paths: Whether all paths pass here, so that a patch equals the input effect by construction.
        reach: The positive control.
        overdose: The effect of three times the natural change, divided by three.
        steering: The effect of the user's steering vector.
        state_changes: Whether the members of exact pairs differ here.
        share: The part of the site's effect that the candidate carries, on held-out examples.
    """

    name: str
    width: int
    probe: Decoding
    effect: Effect
    all_paths: bool
    reach: Movement
    nonlinear_probe: Decoding | None = None
    overdose: Movement | None = None
    steering: Movement | None = None
    state_changes: bool | None = None
    share: float | None = None

    @property
    def decodable(self) -> bool:
        return self.probe.decodable or bool(self.nonlinear_probe and self.nonlinear_probe.decodable)


class Setting(Record):
    """The evidence that belongs to no one site."""

    design: Literal["paired", "unpaired"]
    margins: Margins
    input_effect: Effect
    output_varies: bool
