"""Figures of views and of layer maps."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from claimcard.core.text import printable
from claimcard.geometry.records import Arrows, LayerMap, View
from claimcard.report import scatter
from claimcard.report.style import BLUE, GREEN, GREY, VERMILION, drawing, heat_map

ACROSS = 4
MOST_PANELS = 16


def profile(view: View) -> Figure:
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
        probes.set_yticks(range(len(layers)), [printable(layer.name) for layer in layers])
        probes.set_ylim(len(layers) - 0.5, -0.5)
    return figure


def _line(axes: Axes, name: str, colour: str, style: str, values: Sequence[object]) -> None:
    """One figure down the layers, with a gap wherever it is None."""
    if any(value is not None for value in values):
        axes.plot(np.array(values, dtype=float), range(len(values)), style, color=colour, label=name, markersize=4)


def pictures(view: View, method: str, values: list[str]) -> Figure:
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
            scatter.scatter(axes, picture.points, values)
            axes.set_title(printable(name if len(name) < 30 else "…" + name[-28:]), fontsize=8)
            quality = f"trust {picture.trustworthiness:.2f}"
            if values is view.values:  # Purity is that of the concept, and not of the label.
                quality += f"\npurity {picture.purity:.2f} ({picture.full_purity:.2f}, {picture.shuffled_purity:.2f})"
            axes.set_xlabel(quality, fontsize=8)
        scatter.legend(axes)
    return figure


def arrows(found: Arrows) -> Figure:
    with drawing(6, 4) as figure:
        axes = figure.subplots()
        scatter.along(axes, found.points, found.values, paired=True)
        axes.set_title(printable(found.layer))
        scatter.legend(axes)
    return figure


def layer_map(found: LayerMap, values: list[list[float]], title: str) -> Figure:
    with drawing(max(4.5 + 0.35 * len(found.second), 6), 2.6 + 0.3 * len(found.first)) as figure:
        columns = list(map(printable, found.second))
        axes = heat_map(figure, np.array(values), found.first, columns, found.measure, cmap="cividis", vmin=0, vmax=1)
        axes.set(title=title, ylabel=printable(found.sources[0]), xlabel=printable(found.sources[1]))
    return figure
