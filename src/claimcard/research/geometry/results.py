"""What probes, measures and views found, as plain data."""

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


class Measure(Record):
    """A figure, the question that it answers, and what chance gives. `chance` is None where that has no meaning."""

    name: str
    value: float
    chance: float | None
    question: str


class Measures(Result):
    """Descriptive figures. `measures[name]` gives one, and `value` is the first one's.

    Attributes:
        title: What was measured.
        control: How chance was measured.
        measures: Each has a `name`, a `value`, its `chance` level and the `question` that it answers.
        notes: What was sampled or left out.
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
        return _measures_document(self)


class Projection(Record):
    """A picture in two dimensions.

    Attributes:
        trustworthiness: 1 if every neighbour in the picture is a neighbour in the full space. Chance is about 0.5.
        purity: The share of neighbours with the same concept value: in the picture, in the full space, and in the
            picture under shuffled values.
    """

    method: str
    points: list[tuple[float, float]]
    trustworthiness: float
    purity: float
    full_purity: float
    shuffled_purity: float


class Layer(Record):
    """One layer's figures. Those that its states do not allow are None, and the view's notes say why."""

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
    """Figures and pictures of each layer's states.

    Attributes:
        source: The name of the model, or of the file of states.
        concept: The concept's name.
        examples: The number of examples.
        rows: The examples that the pictures show.
        values, labels: The concept value and the label of each of those rows.
        layers: Each layer's probes, dimension, capacity and projections.
        arrows: Held-out pairs along the mean shift, at the layer that a probe reads best. None without pairs.
        notes: What was sampled, and why a figure is missing.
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
        return _view_document(self)


class LayerMap(Result):
    """Every layer of one source against every layer of another.

    Attributes:
        sources: Their names.
        measure: The measure of similarity. `question` says what it asks, and `ignores` what it cannot see.
        examples: The number of examples that were compared.
        first, second: The names of each source's layers.
        values: `values[i][j]` compares layer i of the first with layer j of the second.
        chance: The same with one side's examples shuffled. None without permutations.
        notes: What was sampled or left out.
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
        return _layer_map_document(self)


def measures_beside_chance(
    title: str,
    control: str,
    questions: Mapping[str, str],
    values: Mapping[str, Any],
    control_runs: Sequence[Mapping[str, Any]],
    notes: Sequence[str] = (),
) -> Measures:
    """A figure's chance level is its mean over those of the control's runs that have it."""
    measures = []
    for name, value in values.items():
        by_chance = [run[name] for run in control_runs if name in run]
        chance = fmean(by_chance) if by_chance else None
        measures.append(Measure(name=name, value=value, chance=chance, question=questions[name]))
    return Measures(title=title, control=control, measures=measures, notes=list(notes))


# MERGED: The reports of probes, descriptive measures, views and layer maps.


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
