"""The report of a steering sweep."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from claimcard.core.errors import listing
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table
from claimcard.report.formatting import number, span
from claimcard.report.style import BLUE, GREY, PALE, VERMILION, drawing
from claimcard.steering.records import SteeringSweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
