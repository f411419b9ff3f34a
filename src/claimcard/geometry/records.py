"""What probes, measures and views found, as plain data."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal
from claimcard.core.record import Record
from claimcard.geometry.decoding import Decoding
from claimcard.report.result import Result
from claimcard.report.document import Document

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
