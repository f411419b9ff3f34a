"""Figures of the readout experiments."""

from collections.abc import Iterator, Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from claimcard.core.text import printable
from claimcard.readout.results import GeometryReport, Hierarchy, Intervention, LeaveOneOut, Measurement, Orthogonality
from claimcard.report.style import BLUE, GREEN, GREY, PALE, PURPLE, VERMILION, drawing

CAPTIONS = {
    "projections": "Each dot is a pair, projected on the direction fitted without it. Dots right of the band show "
    "that the pairs share a direction. They do not show that the model computes with it.",
    "orthogonality": "Light cells are nearly orthogonal concepts. In many dimensions most directions are, so compare "
    "the metrics.",
    "measurement": "Each direction as a probe on the contexts: the median, and the middle 80%. Only the matching "
    "direction should part them.",
    "intervention": "The change of log-odds when each direction is added at the readout. That shows control, and not "
    "natural use.",
    "hierarchy": "Held-out words above the shuffled rows show a real category. Cosines near zero also arise with "
    "shuffled rows.",
}


def figures(report: GeometryReport) -> Iterator[tuple[Figure, str]]:
    """Each figure, with what it shows and what it cannot."""
    concepts = report.concepts.items()
    if left_out := {name: concept.leave_one_out for name, concept in concepts if concept.leave_one_out}:
        yield projections(left_out), CAPTIONS["projections"]
    if report.orthogonality:
        yield orthogonality(report.orthogonality), CAPTIONS["orthogonality"]
    measured = {name: concept.measurement for name, concept in concepts if concept.measurement}
    if report.contexts and measured:
        yield measurement(measured, report.contexts), CAPTIONS["measurement"]
    if edits := {name: concept.intervention for name, concept in concepts if concept.intervention}:
        yield _intervention(edits), CAPTIONS["intervention"]
    if report.hierarchy:
        yield hierarchy(report.hierarchy), CAPTIONS["hierarchy"]


def _rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [printable(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.axvline(0, color=GREY, linewidth=0.8)


def projections(results: dict[str, LeaveOneOut]) -> Figure:
    with drawing(8.5, 1.5 + 0.24 * len(results)) as figure:
        axes = figure.subplots()
        for row, found in enumerate(results.values()):
            low, high = found.random_percentiles[5], found.random_percentiles[95]
            (band,) = axes.barh(row, high - low, left=low, color=PALE, height=0.8)
            (dots,) = axes.plot(
                found.projections, [row] * len(found.projections), "o", color=BLUE, markersize=3, alpha=0.5
            )
        _rows(axes, list(results))
        axes.set(title="Do the pairs share a direction?", xlabel="projection, in the causal metric")
        figure.legend([dots, band], ["a left-out pair", "90% of random pairs"], loc="outside lower center", ncols=2)
    return figure


def orthogonality(found: Orthogonality) -> Figure:
    with drawing(10.5, 4) as figure:
        panels = figure.subplots(1, len(found.cosines), sharey=True)
        numbers = range(len(found.names))
        for axes, (name, matrix) in zip(panels, found.cosines.items(), strict=True):
            image = axes.imshow(matrix, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
            axes.set(title=f"{name} metric")
            axes.set_xticks(numbers[::3], [str(index + 1) for index in numbers[::3]], fontsize=7)
        panels[0].set_yticks(
            numbers, [f"{printable(name)}  {index + 1}" for index, name in enumerate(found.names)], fontsize=7
        )
        figure.colorbar(image, ax=panels, label="|cosine|", shrink=0.7)
    return figure


def measurement(results: dict[str, Measurement], names: tuple[str, str]) -> Figure:
    with drawing(8.5, 1.5 + 0.26 * len(results)) as figure:
        axes = figure.subplots()
        for side, name, colour, offset in (("low", names[0], BLUE, -0.15), ("high", names[1], VERMILION, 0.15)):
            low, middle, high = np.array([np.percentile(getattr(r, side), [10, 50, 90]) for r in results.values()]).T
            rows = np.arange(len(results)) + offset
            axes.hlines(rows, low, high, color=colour)
            axes.plot(
                middle, rows, "os"[side == "high"], color=colour, markersize=4, label=f"contexts: {printable(name)}"
            )
        _rows(axes, list(results))
        axes.set(title="Which directions tell the contexts apart?", xlabel="score along the direction")
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def _intervention(results: dict[str, Intervention]) -> Figure:
    first = next(iter(results.values()))
    with drawing(8.5, 1.5 + 0.24 * len(results)) as figure:
        axes = figure.subplots()
        for contrast, (colour, marker) in zip(
            first.changes, cycle(zip((BLUE, VERMILION, GREEN, PURPLE), "os^D", strict=True))
        ):
            changes = [found.changes[contrast][-1] for found in results.values()]
            axes.plot(
                changes,
                range(len(changes)),
                marker,
                color=colour,
                markersize=5,
                label=f"log-odds of {printable(contrast)}",
            )
        _rows(axes, list(results))
        axes.set(
            title="What does adding each direction move?", xlabel=f"change of log-odds at dose {first.doses[-1]:g}"
        )
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def hierarchy(found: Hierarchy) -> Figure:
    with drawing(8.5, 2.6 + 0.28 * (len(found.categories) + len(found.statements))) as figure:
        top, bottom = figure.subplots(2, 1, height_ratios=[len(found.categories), max(len(found.statements), 1)])
        marks = {"held_out": ("o", BLUE, "real rows"), "shuffled_held_out": ("x", GREY, "shuffled rows")}
        for field, (marker, colour, label) in marks.items():
            top.plot(
                [getattr(c, field) for c in found.categories],
                range(len(found.categories)),
                marker,
                color=colour,
                label=label,
            )
        _rows(top, [category.name for category in found.categories])
        top.set(
            title="Do held-out words belong?",
            xlabel="projection on the category's vector (fitted words: 1)",
            xlim=(min(top.get_xlim()[0], -0.3), max(top.get_xlim()[1], 1.1)),
        )
        for row, statement in enumerate(found.statements):
            bottom.plot(statement.cosines, [row - 0.15] * len(statement.cosines), "o", color=BLUE, markersize=4)
            bottom.plot(statement.shuffled, [row + 0.15] * len(statement.shuffled), "x", color=GREY, markersize=4)
        _rows(bottom, [statement.name for statement in found.statements] or ["no parent has two children"])
        bottom.set(title="Is the hierarchy orthogonal?", xlabel="cosine", xlim=(-1, 1))
        figure.legend(loc="outside lower center", ncols=2)
    return figure
