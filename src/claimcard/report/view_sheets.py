"""What is said of descriptive figures, views and layer maps."""

from collections.abc import Iterator

import numpy as np

from claimcard.core.result import Panel
from claimcard.geometry.records import Decoding, Layer, LayerMap, Measures, View
from claimcard.report import view_figures as figures
from claimcard.report.sheet import Sheet
from claimcard.report.tables import Table

DESCRIPTIVE = "This is descriptive. It suggests where to intervene, and only an audit shows use."
NAMES = {"pca": "PCA", "tsne": "t-SNE", "umap": "UMAP"}


def _shown(value: float | None, form: str = "z.2f") -> str:
    return "–" if value is None else format(value, form)


def decoding(found: Decoding) -> Sheet:
    answer = "Yes" if found.decodable else "Not clearly"
    row = [f"{found.auc:.2f}", f"{found.low:.2f} to {found.high:.2f}", f"{found.shuffled_auc:.2f}"]
    return Sheet(
        title="Can a probe read the concept?",
        lead=f"{answer}: its AUC on held-out examples is {found.auc:.2f}, where 0.5 is chance and 1 is perfect.",
        limit="A probe shows that the states hold the concept. Only an audit shows that the model uses it.",
        tables=[("Held-out examples", Table(["AUC", "95% interval", "With the concept shuffled"], [row], 0))],
        notes=[f"The probe: {found.description}."],
    )


def measures(found: Measures) -> Sheet:
    rows = [[m.name, m.question, _shown(m.value, "z.4g"), _shown(m.chance, "z.4g")] for m in found.measures]
    table = Table(["Figure", "Question", "Value", "Chance"], rows, 2)
    return Sheet(found.title, f"Chance is {found.control}.", DESCRIPTIVE, [("Figures", table)], notes=found.notes)


def _layer_row(layer: Layer) -> list[str]:
    def auc(probe: Decoding | None) -> str:
        return f"{probe.auc:.2f} ({probe.shuffled_auc:.2f})" if probe else "–"

    capacity = f"{layer.capacity.value:.3f} ({_shown(layer.capacity.chance, '.3f')})" if layer.capacity else "–"
    dimensions = _shown(layer.dimension, ".1f"), _shown(layer.participation, ".1f")
    return [layer.name, auc(layer.concept), auc(layer.label), *dimensions, capacity]


def view(found: View) -> Sheet:
    layers = [_layer_row(layer) for layer in found.layers]
    pictures = []
    for layer in found.layers:
        for picture in layer.projections:
            quality = (picture.trustworthiness, picture.purity, picture.full_purity, picture.shuffled_purity)
            pictures.append([layer.name, NAMES[picture.method], *map(_shown, quality)])
    best = max(found.layers, key=lambda layer: layer.concept.auc)
    return Sheet(
        f"{found.concept!r} in {found.source}",
        f"On {found.examples:,} examples, a probe reads it best at {best.name}, with AUC {best.concept.auc:.2f}.",
        DESCRIPTIVE,
        [
            (
                "Layers, with shuffled labels in brackets",
                Table(["Layer", "Concept AUC", "Label AUC", "TwoNN", "Participation", "Capacity"], layers),
            ),
            (
                "Pictures",
                Table(["Layer", "Method", "Trustworthiness", "Purity", "In the full space", "Shuffled"], pictures, 2),
            ),
        ],
        lambda: _view_panels(found),
        found.notes,
    )


def _view_panels(found: View) -> Iterator[Panel]:
    caption = (
        "A probe's AUC says whether a layer holds the concept, and capacity how compact "
        "its classes are. Neither says that the model reads it."
    )
    yield Panel("profile", figures.profile(found), caption)
    for method in dict.fromkeys(made.method for layer in found.layers for made in layer.projections):
        caption = (
            f"{NAMES[method]}, by concept. Trust is 1 if neighbours in the picture are real ones, and about 0.5 by "
            f"chance. Purity is the share "
            "of neighbours with the same value; in brackets, that in the full space and under shuffled values."
        )
        warning = "" if method == "pca" else " The sizes of clusters and the gaps between them mean nothing here."
        yield Panel(method, figures.pictures(found, method, found.values), caption + warning)
        if found.labels:
            yield Panel(
                f"{method} by label", figures.pictures(found, method, found.labels), "The same pictures, by label."
            )
    if found.arrows:
        caption = (
            "Held-out pairs along the mean shift. Parallel arrows mean that one direction "
            "holds the change, and not that the model reads it."
        )
        yield Panel("arrows", figures.arrows(found.arrows), caption)


def layer_map(found: LayerMap) -> Sheet:
    def panels() -> Iterator[Panel]:
        yield Panel(
            "map",
            figures.layer_map(found, found.values, "How alike are the layers?"),
            f"{found.question} It ignores {found.ignores}.",
        )
        if found.chance and np.max(found.chance) > 0.05:
            yield Panel(
                "chance",
                figures.layer_map(found, found.chance, "What does chance give?"),
                "The same with the examples of one side shuffled.",
            )

    rows = []
    for row, name in enumerate(found.first):
        best = int(np.argmax(found.values[row]))
        by_chance = found.chance[row][best] if found.chance else None
        rows.append([name, found.second[best], f"{found.values[row][best]:.3f}", _shown(by_chance, "z.3f")])
    chance = ""
    if found.chance:
        chance = f" With the examples shuffled, no cell is above {np.max(found.chance):z.2f}."
    return Sheet(
        "{} and {}".format(*found.sources),
        f"By {found.measure}, on {found.examples:,} examples.{chance}",
        "Similar states need not be used alike. This suggests which layers to audit side by side.",
        [("Best matches", Table(["Layer", "Nearest in the second", found.measure, "Chance"], rows, 2))],
        panels,
        found.notes,
    )
