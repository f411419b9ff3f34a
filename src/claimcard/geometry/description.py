"""The reports of probes, descriptive measures, views and layer maps."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from claimcard.core.text import printable
from claimcard.geometry.decoding import Decoding
from claimcard.geometry.records import Arrows, Layer, LayerMap, Measures, View
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, notes
from claimcard.report.formatting import optional
from claimcard.report.style import (
    BLUE,
    GREEN,
    GREY,
    VERMILION,
    drawing,
    heat_map,
    name_rows,
    scatter,
    scatter_legend,
    scatter_pairs,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DESCRIPTIVE = Paragraph("This is descriptive. It suggests where to intervene, and only an audit shows use.", "callout")
NAMES = {"pca": "PCA", "tsne": "t-SNE", "umap": "UMAP"}
ACROSS = 4
MOST_PANELS = 16




def _measures_document(found: Measures) -> Document:
    rows = [[m.name, m.question, optional(m.value, "z.4g"), optional(m.chance, "z.4g")] for m in found.measures]
    table = Table(["Measure", "Question", "Value", "Chance"], rows, 2)
    return Document(found.title, [f"Chance is {found.control}.", DESCRIPTIVE, table, *notes(found.notes)])


def _view_document(found: View) -> Document:
    projections = []
    for layer in found.layers:
        for picture in layer.projections:
            quality = (picture.trustworthiness, picture.purity, picture.full_purity, picture.shuffled_purity)
            projections.append([layer.name, NAMES[picture.method], *map(optional, quality)])
    best = max(found.layers, key=lambda layer: layer.concept.auc)
    of_layers = ["Layer", "Concept AUC", "Label AUC", "TwoNN", "Participation", "Capacity"]
    of_projections = ["Layer", "Method", "Trustworthiness", "Purity", "In the full space", "Shuffled"]
    blocks: Blocks = [
        f"On {found.examples:,} examples, a probe reads it best at {best.name}, with AUC {best.concept.auc:.2f}.",
        DESCRIPTIVE,
        *_view_charts(found),
        Table(of_layers, list(map(_layer_row, found.layers)), caption="Layers, with shuffled labels in brackets"),
        Table(of_projections, projections, 2, "Projections"),
        *notes(found.notes),
    ]
    return Document(f"{found.concept!r} in {found.source}", blocks)


def _layer_row(layer: Layer) -> list[str]:
    def auc(probe: Decoding | None) -> str:
        return f"{probe.auc:.2f} ({probe.shuffled_auc:.2f})" if probe else "–"

    capacity = f"{layer.capacity.value:.3f} ({optional(layer.capacity.chance, '.3f')})" if layer.capacity else "–"
    dimensions = optional(layer.dimension, ".1f"), optional(layer.participation, ".1f")
    return [layer.name, auc(layer.concept), auc(layer.label), *dimensions, capacity]


def _view_charts(found: View) -> Iterator[Chart]:
    caption = "AUC measures decodability, and capacity how compact a layer's classes are. Neither shows use."
    yield Chart("profile", partial(_profile_figure, found), caption)
    for method in dict.fromkeys(made.method for layer in found.layers for made in layer.projections):
        caption = (
            f"{NAMES[method]}, by concept. Trustworthiness is 1 if neighbours in the picture are real ones, and about "
            "0.5 by chance. Purity is the share of neighbours with the same value; in brackets, that in the full "
            "space and under shuffled values."
        )
        warning = "" if method == "pca" else " The sizes of clusters and the gaps between them mean nothing here."
        draw = partial(_projections_figure, found, method)
        yield Chart(method, partial(draw, found.values), caption + warning)
        if found.labels:
            yield Chart(f"{method} by label", partial(draw, found.labels), "The same projections, by label.")
    if found.arrows:
        caption = "Held-out pairs along the mean shift. Parallel arrows show one shared direction, and do not show use."
        yield Chart("arrows", partial(_arrows_figure, found.arrows), caption)


def _layer_map_document(found: LayerMap) -> Document:
    rows = []
    for row, name in enumerate(found.first):
        best = int(np.argmax(found.values[row]))
        by_chance = found.chance[row][best] if found.chance else None
        rows.append([name, found.second[best], f"{found.values[row][best]:.3f}", optional(by_chance, "z.3f")])
    draw = partial(_map_figure, found)
    caption = f"{found.question} It ignores {found.ignores}."
    charts = [Chart("map", partial(draw, found.values, "How alike are the layers?"), caption)]
    if found.chance and np.max(found.chance) > 0.05:
        caption = "The same with the examples of one side shuffled."
        charts.append(Chart("chance", partial(draw, found.chance, "What does chance give?"), caption))
    chance = f" With the examples shuffled, no cell is above {np.max(found.chance):z.2f}." if found.chance else ""
    blocks: Blocks = [
        f"By {found.measure}, on {found.examples:,} examples.{chance}",
        Paragraph("Similar states need not be used alike. This suggests which layers to audit together.", "callout"),
        *charts,
        Table(["Layer", "Nearest in the second", found.measure, "Chance"], rows, 2, "Best matches"),
        *notes(found.notes),
    ]
    return Document("{} and {}".format(*found.sources), blocks)


def _line(axes: "Axes", name: str, colour: str, style: str, values: Sequence[object]) -> None:
    """One figure down the layers, with a gap wherever it is None."""
    if any(value is not None for value in values):
        axes.plot(np.array(values, dtype=float), range(len(values)), style, color=colour, label=name, markersize=4)


def _profile_figure(view: View) -> "Figure":
    layers = view.layers
    with drawing(9, 2.2 + 0.25 * len(layers)) as figure:
        probes, dimensions, capacities = figure.subplots(1, 3, sharey=True)
        _line(probes, "concept", VERMILION, "o-", [layer.concept.auc for layer in layers])
        _line(probes, "label", BLUE, "s-", [layer.label and layer.label.auc for layer in layers])
        _line(probes, "shuffled", GREY, "x:", [layer.concept.shuffled_auc for layer in layers])
        probes.set(title="Decodable?", xlabel="held-out AUC", xlim=(None, None))

        _line(dimensions, "TwoNN", GREEN, "o-", [layer.dimension for layer in layers])
        _line(dimensions, "participation", "black", "s-", [layer.participation for layer in layers])
        dimensions.set(title="How many dimensions?", xlabel="dimension", xlim=(0, None))

        classes, colour = ("label", BLUE) if view.labels else ("concept", VERMILION)
        _line(capacities, classes, colour, "o-", [layer.capacity and layer.capacity.value for layer in layers])
        _line(capacities, "shuffled", GREY, "x:", [layer.capacity and layer.capacity.chance for layer in layers])
        capacities.set(title="How separable?", xlabel="capacity", xlim=(0, None))

        below = -0.6 / (0.9 + 0.25 * len(layers))  # A fixed distance, as a share of the axes' height.
        for axes in (probes, dimensions, capacities):
            if axes.lines:
                axes.legend(loc="upper center", bbox_to_anchor=(0.5, below), ncols=2, columnspacing=0.8)
        name_rows(probes, [layer.name for layer in layers])
    return figure


def _projections_figure(view: View, method: str, values: list[str]) -> "Figure":
    available = []
    for layer in view.layers:
        available += [(layer.name, picture) for picture in layer.projections if picture.method == method]
    evenly_spaced = np.unique(np.linspace(0, len(available) - 1, MOST_PANELS).round().astype(int))
    shown = [available[index] for index in evenly_spaced]
    across = min(3 if len(shown) in (5, 6) else ACROSS, len(shown))
    down = math.ceil(len(shown) / across)
    with drawing(max(2.25 * across, 4.5), 0.4 + 2.2 * down) as figure:
        for index, (name, picture) in enumerate(shown, start=1):
            axes = figure.add_subplot(down, across, index)
            scatter(axes, picture.points, values)
            axes.set_title(printable(name if len(name) < 30 else "…" + name[-28:]), fontsize=8)
            quality = f"trust {picture.trustworthiness:.2f}"
            if values is view.values:  # Purity is that of the concept, and not of the label.
                quality += f"\npurity {picture.purity:.2f} ({picture.full_purity:.2f}, {picture.shuffled_purity:.2f})"
            axes.set_xlabel(quality, fontsize=8)
        scatter_legend(axes)
    return figure


def _arrows_figure(found: Arrows) -> "Figure":
    with drawing(6, 4) as figure:
        axes = figure.subplots()
        scatter_pairs(axes, found.points, found.values, paired=True)
        axes.set_title(printable(found.layer))
        scatter_legend(axes)
    return figure


def _map_figure(found: LayerMap, values: list[list[float]], title: str) -> "Figure":
    with drawing(max(4.5 + 0.35 * len(found.second), 6), 2.6 + 0.3 * len(found.first)) as figure:
        columns = list(map(printable, found.second))
        axes = heat_map(figure, np.array(values), found.first, columns, found.measure, cmap="cividis", vmin=0, vmax=1)
        axes.set(title=title, ylabel=printable(found.sources[0]), xlabel=printable(found.sources[1]))
    return figure
