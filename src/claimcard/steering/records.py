"""What a steering sweep found, as plain data."""

from typing import Literal
from claimcard.core.record import Record
from claimcard.report.result import Result
from claimcard.report.document import Document

class Dose(Record):
    """One dose of steering.

    Attributes:
        target: The mean change of the target, with its 95% interval.
        kl: The mean divergence of the next token's distribution on unrelated prompts, in nats.
        distance: The median distance of a steered state from a real one.
    """

    dose: float
    target: float
    low: float
    high: float
    kl: float
    distance: float
    reachable: bool
    sample: str


class SteeringSweep(Result):
    """What each dose of a steering direction does.

    Attributes:
        model: The model's name.
        target, unit: The output that was followed, and what it is counted in.
        prompts, unrelated: How many prompts measured the target, and how many the side effects.
        sample_prompt: The prompt that each dose's sample continues.
        limit: Real states lie within this distance of one another.
        monotonic: Whether the target moves one way as the dose rises.
        doses: Each dose's effect, side effects, reachability and sample.
        vectors: Dose 1 at each site, as `steer` takes it.
    """

    kind: Literal["steering"] = "steering"
    model: str
    target: str
    unit: str = "logits"
    prompts: int
    unrelated: int
    sample_prompt: str
    limit: float
    monotonic: bool
    doses: list[Dose]
    vectors: dict[str, list[float]]

    def _document(self) -> Document:
        return _sweep_document(self)
