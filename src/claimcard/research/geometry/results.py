"""Results of descriptive measures, views and layer comparisons, with their reports and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from claimcard.core.errors import printable
from claimcard.core.record import Record
from claimcard.evidence.probes import Decoding
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, notes, optional
from claimcard.report.figures import (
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
from claimcard.report.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CAVEAT = Paragraph("This is descriptive. It suggests where to intervene, but only an audit tests for use.", "callout")
METHOD_LABELS = {"pca": "PCA", "tsne": "t-SNE", "umap": "UMAP"}
PANEL_COLUMNS = 4
MAX_PANELS = 16


class Measure(Record):
    """A statistic, the question that it answers, and its chance level. `chance` is None if it is undefined."""

    name: str
    value: float
    chance: float | None
    question: str


class Measures(Result):
    """Descriptive statistics. Index the result by name to get one. `value` is the value of the first.

    Attributes:
        title: What was measured.
        control: How the chance level was estimated.
        measures: Each has a `name`, a `value`, its `chance` level and the `question` that it answers.
        notes: Notes on sampling and omitted values.
    """

    kind: Literal["measures"] = "measures"
    title: str
    control: str
    measures: list[Measure]
    notes: list[str]

    @property
    def value(self) -> float:
        return self.measures[0].value

    def __getitem__(self, name: str) -> Measure:
        return {measure.name: measure for measure in self.measures}[name]

    def _document(self) -> Document:
        rows = [[m.name, m.question, optional(m.value, "z.4g"), optional(m.chance, "z.4g")] for m in self.measures]
        table = Table(["Measure", "Question", "Value", "Chance"], rows, 2)
        return Document(self.title, [f"Chance is {self.control}.", CAVEAT, table, *notes(self.notes)])


class Projection(Record):
    """A two-dimensional projection.

    Attributes:
        trustworthiness: 1 if every neighbour in the projection is a neighbour in the full space. Chance is about 0.5.
        purity: The fraction of neighbours in the projection with the same concept value. `full_purity` is measured in
            the full space, and `shuffled_purity` in the projection with the values shuffled.
    """

    method: str
    points: list[tuple[float, float]]
    trustworthiness: float
    purity: float
    full_purity: float
    shuffled_purity: float


class Layer(Record):
    """One layer's statistics. Any that could not be computed is None, and the view's notes say why."""

    name: str
    concept: Decoding
    label: Decoding | None
    dimension: float | None
    participation: float | None
    capacity: Measure | None
    projections: list[Projection]


class Arrows(Record):
    """Held-out pairs along a candidate: each arrow's start and end, and the concept value at each."""

    layer: str
    points: list[tuple[float, float]]
    values: list[str]


class View(Result):
    """Statistics and projections of each layer's activations.

    Attributes:
        source: The name of the model, or of the activations file.
        concept: The concept's name.
        examples: The number of examples.
        rows: The indices of the plotted examples.
        values, labels: The concept value and the label of each of those rows.
        layers: Each layer's probes, dimension, capacity and projections.
        arrows: Held-out pairs along the mean shift, at the layer with the best probe AUC. None without pairs.
        notes: Notes on sampling, and the reason for each missing statistic.
    """

    kind: Literal["view"] = "view"
    source: str
    concept: str
    examples: int
    rows: list[int]
    values: list[str]
    labels: list[str] | None
    layers: list[Layer]
    arrows: Arrows | None
    notes: list[str]

    def _document(self) -> Document:
        projections = []
        for layer in self.layers:
            for projection in layer.projections:
                quality = (
                    projection.trustworthiness,
                    projection.purity,
                    projection.full_purity,
                    projection.shuffled_purity,
                )
                projections.append([layer.name, METHOD_LABELS[projection.method], *map(optional, quality)])
        best = max(self.layers, key=lambda layer: layer.concept.auc)
        layer_header = ["Layer", "Concept AUC", "Label AUC", "TwoNN", "Participation", "Capacity"]
        projection_header = ["Layer", "Method", "Trustworthiness", "Purity", "In the full space", "Shuffled"]
        blocks: Blocks = [
            f"On {self.examples:,} examples, the concept is most decodable at {best.name}, "
            f"with AUC {best.concept.auc:.2f}.",
            CAVEAT,
            *_view_charts(self),
            Table(layer_header, list(map(_layer_row, self.layers)), caption="Layers, with shuffled labels in brackets"),
            Table(projection_header, projections, 2, "Projections"),
            *notes(self.notes),
        ]
        return Document(f"{self.concept!r} in {self.source}", blocks)


class LayerMap(Result):
    """The similarity of every layer of one source to every layer of another.

    Attributes:
        sources: The names of the two sources.
        measure: The similarity measure. `question` describes it, and `ignores` lists its invariances.
        examples: The number of examples that were compared.
        first, second: The names of each source's layers.
        values: `values[i][j]` compares layer i of the first with layer j of the second.
        chance: The same matrix with one source's examples shuffled. None without permutations.
        notes: Notes on sampling and omitted values.
    """

    kind: Literal["comparison"] = "comparison"
    sources: tuple[str, str]
    measure: str
    question: str
    ignores: str
    examples: int
    first: list[str]
    second: list[str]
    values: list[list[float]]
    chance: list[list[float]] | None
    notes: list[str]

    def _document(self) -> Document:
        rows = []
        for row, name in enumerate(self.first):
            best = int(np.argmax(self.values[row]))
            by_chance = self.chance[row][best] if self.chance else None
            rows.append([name, self.second[best], f"{self.values[row][best]:.3f}", optional(by_chance, "z.3f")])
        draw = partial(_map_figure, self)
        caption = f"{self.question} The measure is invariant to {self.ignores}."
        charts = [Chart("map", partial(draw, self.values, "How similar are the layers?"), caption)]
        if self.chance and np.max(self.chance) > 0.05:
            caption = "The same comparison with one source's examples shuffled."
            charts.append(Chart("chance", partial(draw, self.chance, "Chance level"), caption))
        chance = f" With the examples shuffled, no cell is above {np.max(self.chance):z.2f}." if self.chance else ""
        blocks: Blocks = [
            f"By {self.measure}, on {self.examples:,} examples.{chance}",
            Paragraph(
                "Similar activations may be used differently. This suggests which layers to audit together.", "callout"
            ),
            *charts,
            Table(["Layer", "Nearest in the second", self.measure, "Chance"], rows, 2, "Best matches"),
            *notes(self.notes),
        ]
        return Document("{} and {}".format(*self.sources), blocks)


def measures_with_baseline(
    title: str,
    control: str,
    questions: Mapping[str, str],
    values: Mapping[str, Any],
    control_runs: Sequence[Mapping[str, Any]],
    notes: Sequence[str] = (),
) -> Measures:
    """Build a `Measures` result. A statistic's chance level is its mean over the control runs that include it."""
    measures = []
    for name, value in values.items():
        by_chance = [run[name] for run in control_runs if name in run]
        chance = fmean(by_chance) if by_chance else None
        measures.append(Measure(name=name, value=value, chance=chance, question=questions[name]))
    return Measures(title=title, control=control, measures=measures, notes=list(notes))


def _layer_row(layer: Layer) -> list[str]:
    def auc(probe: Decoding | None) -> str:
        return f"{probe.auc:.2f} ({probe.shuffled_auc:.2f})" if probe else "–"

    capacity = f"{layer.capacity.value:.3f} ({optional(layer.capacity.chance, '.3f')})" if layer.capacity else "–"
    dimensions = optional(layer.dimension, ".1f"), optional(layer.participation, ".1f")
    return [layer.name, auc(layer.concept), auc(layer.label), *dimensions, capacity]


def _view_charts(view: View) -> Iterator[Chart]:
    caption = "AUC measures decodability, and capacity how compact a layer's classes are. Neither shows use."
    yield Chart("profile", partial(_profile_figure, view), caption)
    for method in dict.fromkeys(projection.method for layer in view.layers for projection in layer.projections):
        caption = (
            f"{METHOD_LABELS[method]}, by concept. Trustworthiness is 1 if neighbours in the plot are true neighbours, "
            "and about 0.5 by chance. Purity is the fraction of neighbours with the same value. Brackets show the "
            "purity in the full space and with shuffled values."
        )
        warning = "" if method == "pca" else " Cluster sizes and the gaps between clusters are not meaningful."
        draw = partial(_projections_figure, view, method)
        yield Chart(method, partial(draw, view.values), caption + warning)
        if view.labels:
            yield Chart(f"{method} by label", partial(draw, view.labels), "The same projections, by label.")
    if view.arrows:
        caption = "Held-out pairs along the mean shift. Parallel arrows indicate a shared direction, but not use."
        yield Chart("arrows", partial(_arrows_figure, view.arrows), caption)


def _plot_by_layer(axes: "Axes", name: str, colour: str, style: str, values: Sequence[object]) -> None:
    """Plot one statistic against the layers, with a gap wherever it is None."""
    if any(value is not None for value in values):
        axes.plot(np.array(values, dtype=float), range(len(values)), style, color=colour, label=name, markersize=4)


def _profile_figure(view: View) -> "Figure":
    layers = view.layers
    with drawing(9, 2.2 + 0.25 * len(layers)) as figure:
        probes, dimensions, capacities = figure.subplots(1, 3, sharey=True)
        _plot_by_layer(probes, "concept", VERMILION, "o-", [layer.concept.auc for layer in layers])
        _plot_by_layer(probes, "label", BLUE, "s-", [layer.label and layer.label.auc for layer in layers])
        _plot_by_layer(probes, "shuffled", GREY, "x:", [layer.concept.shuffled_auc for layer in layers])
        probes.set(title="Decodable?", xlabel="held-out AUC", xlim=(None, None))

        _plot_by_layer(dimensions, "TwoNN", GREEN, "o-", [layer.dimension for layer in layers])
        _plot_by_layer(dimensions, "participation", "black", "s-", [layer.participation for layer in layers])
        dimensions.set(title="How many dimensions?", xlabel="dimension", xlim=(0, None))

        classes, colour = ("label", BLUE) if view.labels else ("concept", VERMILION)
        _plot_by_layer(capacities, classes, colour, "o-", [layer.capacity and layer.capacity.value for layer in layers])
        _plot_by_layer(
            capacities, "shuffled", GREY, "x:", [layer.capacity and layer.capacity.chance for layer in layers]
        )
        capacities.set(title="How separable?", xlabel="capacity", xlim=(0, None))

        legend_offset = -0.6 / (0.9 + 0.25 * len(layers))  # A fixed distance, as a fraction of the axes' height.
        for axes in (probes, dimensions, capacities):
            if axes.lines:
                axes.legend(loc="upper center", bbox_to_anchor=(0.5, legend_offset), ncols=2, columnspacing=0.8)
        name_rows(probes, [layer.name for layer in layers])
    return figure


def _projections_figure(view: View, method: str, values: list[str]) -> "Figure":
    available = []
    for layer in view.layers:
        available += [(layer.name, projection) for projection in layer.projections if projection.method == method]
    evenly_spaced = np.unique(np.linspace(0, len(available) - 1, MAX_PANELS).round().astype(int))
    shown = [available[index] for index in evenly_spaced]
    columns = min(3 if len(shown) in (5, 6) else PANEL_COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    with drawing(max(2.25 * columns, 4.5), 0.4 + 2.2 * rows) as figure:
        for index, (name, projection) in enumerate(shown, start=1):
            axes = figure.add_subplot(rows, columns, index)
            scatter(axes, projection.points, values)
            axes.set_title(printable(name if len(name) < 30 else "…" + name[-28:]), fontsize=8)
            quality = f"trust {projection.trustworthiness:.2f}"
            if values is view.values:  # Purity refers to the concept, so omit it from plots by label.
                quality += (
                    f"\npurity {projection.purity:.2f} ({projection.full_purity:.2f}, {projection.shuffled_purity:.2f})"
                )
            axes.set_xlabel(quality, fontsize=8)
        scatter_legend(axes)
    return figure


def _arrows_figure(arrows: Arrows) -> "Figure":
    with drawing(6, 4) as figure:
        axes = figure.subplots()
        scatter_pairs(axes, arrows.points, arrows.values, paired=True)
        axes.set_title(printable(arrows.layer))
        scatter_legend(axes)
    return figure


def _map_figure(layer_map: LayerMap, values: list[list[float]], title: str) -> "Figure":
    with drawing(max(4.5 + 0.35 * len(layer_map.second), 6), 2.6 + 0.3 * len(layer_map.first)) as figure:
        columns = list(map(printable, layer_map.second))
        axes = heat_map(
            figure, np.array(values), layer_map.first, columns, layer_map.measure, cmap="cividis", vmin=0, vmax=1
        )
        axes.set(title=title, ylabel=printable(layer_map.sources[0]), xlabel=printable(layer_map.sources[1]))
    return figure
