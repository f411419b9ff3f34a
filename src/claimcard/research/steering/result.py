"""The result of a steering sweep, with its report and figure."""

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

CAVEAT = "This shows that the direction can control the output. Run an audit to test whether the model uses it."
CAPTION = "Shading shows the target's 95% interval, and the range of distances between nearest real activations."


class Dose(Record):
    """One dose of steering.

    Attributes:
        target: The mean change in the target, with its 95% interval.
        kl: The mean KL divergence of the next-token distribution on unrelated prompts, in nats.
        distance: The median distance from a steered activation to the nearest unsteered one.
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
    """The effect of a steering direction at each dose.

    Attributes:
        model: The model's name.
        target, unit: The output that was measured, and its unit.
        prompts, unrelated: The numbers of prompts used to measure the target and the side effects.
        sample_prompt: The prompt that each dose's sample continues.
        limit: The reachability threshold: the 95th percentile of nearest-neighbour distances between real activations.
        monotonic: Whether the target changes monotonically with the dose.
        doses: Each dose's effect, side effects, reachability and sample.
        vectors: The vector for dose 1 at each site, in the form that `steer` accepts.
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
        doses = self.doses
        rows = []
        for dose in doses:
            reachable = "yes" if dose.reachable else "no"
            rows.append([f"{dose.dose:g}", number(dose.target), span(dose.low, dose.high), f"{dose.kl:.3f}", reachable])
        samples = [[f"{dose.dose:g}", dose.sample] for dose in doses]
        kl = f"KL is in nats, for the next token of {self.unrelated} unrelated prompts."
        blocks: Blocks = [
            f"From dose {doses[0].dose:g} to {doses[-1].dose:g}, {self.target!r} changes by "
            f"{number(doses[-1].target - doses[0].target)} {self.unit}, "
            f"{'' if self.monotonic else 'not '}monotonically, on {self.prompts} prompts.",
            Paragraph(CAVEAT, "callout"),
            Chart("steering", partial(_figure, self), CAPTION),
            Table(["Dose", "Target", "95% interval", "KL", "Reachable"], rows, caption="Doses"),
            Table(["Dose", "Continuation"], samples, 2, f"After {self.sample_prompt!r}"),
            Paragraph(f"Added at {listing(self.vectors)}. {kl}", "note"),
        ]
        return Document(f"Steering {self.model}", blocks)


def _figure(sweep: SteeringSweep) -> "Figure":
    dose, target, low, high, kl, distance = np.array(
        [[d.dose, d.target, d.low, d.high, d.kl, d.distance] for d in sweep.doses]
    ).T
    with drawing(9, 3.2) as figure:
        target_axes, kl_axes, distance_axes = figure.subplots(1, 3)
        target_axes.fill_between(dose, low, high, color=PALE)
        target_axes.plot(dose, target, "o-", color=VERMILION)
        target_axes.set(title="Target", xlabel="dose", ylabel=f"change in {sweep.unit}")
        kl_axes.plot(dose, kl, "o-", color=GREY)
        kl_axes.set(title="Side effects", xlabel="dose", ylabel="KL on unrelated prompts")
        distance_axes.axhspan(0, sweep.limit, color=PALE)
        distance_axes.plot(dose, distance, "o-", color=BLUE)
        distance_axes.set(title="Reachability", xlabel="dose", ylabel="distance from real activations", ylim=(0, None))
    return figure
