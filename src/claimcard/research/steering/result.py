"""What a steering sweep found, as plain data."""

from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from claimcard.core.errors import listing
from claimcard.core.record import Record
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, number, span
from claimcard.report.figures import BLUE, GREY, PALE, VERMILION, drawing
from claimcard.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


# MERGED: The report of a steering sweep.


LIMIT = "This shows control. Only an audit shows whether the model uses this direction by itself."
CAPTION = "The band around the target is its 95% interval. Real states lie within the shaded distance of one another."


def _sweep_document(found: SteeringSweep) -> Document:
    doses = found.doses
    rows = []
    for each in doses:
        reachable = "yes" if each.reachable else "no"
        rows.append([f"{each.dose:g}", number(each.target), span(each.low, each.high), f"{each.kl:.3f}", reachable])
    samples = [[f"{each.dose:g}", each.sample] for each in doses]
    kl = f"KL is in nats, for the next token of {found.unrelated} unrelated prompts."
    blocks: Blocks = [
        f"From dose {doses[0].dose:g} to {doses[-1].dose:g}, {found.target!r} moves by "
        f"{number(doses[-1].target - doses[0].target)} {found.unit}, "
        f"{'' if found.monotonic else 'not '}monotonically, on {found.prompts} prompts.",
        Paragraph(LIMIT, "callout"),
        Chart("steering", partial(_figure, found), CAPTION),
        Table(["Dose", "Target", "95% interval", "KL", "Reachable"], rows, caption="Doses"),
        Table(["Dose", "Continuation"], samples, 2, f"After {found.sample_prompt!r}"),
        Paragraph(f"Added at {listing(found.vectors)}. {kl}", "note"),
    ]
    return Document(f"Steering {found.model}", blocks)


def _figure(found: SteeringSweep) -> "Figure":
    dose, target, low, high, kl, distance = np.array(
        [[d.dose, d.target, d.low, d.high, d.kl, d.distance] for d in found.doses]
    ).T
    with drawing(9, 3.2) as figure:
        aim, side, far = figure.subplots(1, 3)
        aim.fill_between(dose, low, high, color=PALE)
        aim.plot(dose, target, "o-", color=VERMILION)
        aim.set(title="Target", xlabel="dose", ylabel=f"change, in {found.unit}")
        side.plot(dose, kl, "o-", color=GREY)
        side.set(title="Side effects", xlabel="dose", ylabel="KL on unrelated prompts")
        far.axhspan(0, found.limit, color=PALE)
        far.plot(dose, distance, "o-", color=BLUE)
        far.set(title="Reachability", xlabel="dose", ylabel="distance from a real state", ylim=(0, None))
    return figure
