"""Figures of views and of layer maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from claimcard.core.text import printable
from claimcard.geometry.records import Arrows, LayerMap, View
from claimcard.report import scatter
from claimcard.report.style import BLUE, GREEN, GREY, VERMILION, drawing, heat_map

ACROSS = 4
MOST_PANELS = 16


def profile(view: View) -> Figure:
    layers, rows = view.layers, range(len(view.layers))
    lines: list[tuple[int, str, str, str, Sequence[object]]] = [
        (0, "concept", VERMILION, "o-", [layer.concept.auc for layer in layers]),
        (0, "label", BLUE, "s-", [layer.label and layer.label.auc for layer in layers]),
        (0, "shuffled", GREY, "x:", [layer.concept.shuffled_auc for layer in layers]),
        (1, "TwoNN", GREEN, "o-", [layer.dimension for layer in layers]),
        (1, "participation", "black", "s-", [layer.participation for layer in layers]),
        (
            2,
            "label" if view.labels else "concept",
            BLUE if view.labels else VERMILION,
            "o-",
            [layer.capacity and layer.capacity.value for layer in layers],
        ),
        (2, "shuffled", GREY, "x:", [layer.capacity and layer.capacity.chance for layer in layers]),
    ]
    with drawing(9, 2.2 + 0.25 * len(layers)) as figure:
        panels = figure.subplots(1, 3, sharey=True)
        for panel, name, colour, style, values in lines:
            if any(value is not None for value in values):
                panels[panel].plot(np.array(values, dtype=float), rows, style, color=colour, label=name, markersize=4)
        for axes, title, unit in zip(
            panels,
            ("Decodable?", "How many dimensions?", "How separable?"),
            ("held-out AUC", "dimension", "capacity"),
            strict=True,
        ):
            axes.set(title=title, xlabel=unit, xlim=(None if unit == "held-out AUC" else 0, None))
            if axes.lines:
                axes.legend(
                    loc="upper center",
                    bbox_to_anchor=(0.5, -0.6 / (0.9 + 0.25 * len(layers))),
                    ncols=2,
                    columnspacing=0.8,
                )
        panels[0].set_yticks(rows, [printable(layer.name) for layer in layers])
        panels[0].set_ylim(len(layers) - 0.5, -0.5)
    return figure


def pictures(view: View, method: str, values: list[str]) -> Figure:
    found = [(layer.name, made) for layer in view.layers for made in layer.projections if made.method == method]
    found = [found[index] for index in np.unique(np.linspace(0, len(found) - 1, MOST_PANELS).round().astype(int))]
    across = min(3 if len(found) in (5, 6) else ACROSS, len(found))
    down = -(-len(found) // across)
    with drawing(max(2.25 * across, 4.5), 0.4 + 2.2 * down) as figure:
        for index, (name, made) in enumerate(found, start=1):
            axes = figure.add_subplot(down, across, index)
            scatter.scatter(axes, made.points, values)
            axes.set_title(printable(name if len(name) < 30 else "…" + name[-28:]), fontsize=8)
            purities = f"\npurity {made.purity:.2f} ({made.full_purity:.2f}, {made.shuffled_purity:.2f})"
            axes.set_xlabel(f"trust {made.trustworthiness:.2f}" + purities * (values is view.values), fontsize=8)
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
