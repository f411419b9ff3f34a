"""What probes, measures and views found, as plain data."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal

from claimcard.core.record import Record
from claimcard.core.result import Result


class Decoding(Record):
    """A probe's held-out AUC, with its 95% interval, beside the same probe on shuffled concept values.

    With more than two concept values, the AUC is that of the value best told from the rest. `penalty` is the L2
    penalty, as a multiple of the states' mean eigenvalue.
    """

    auc: float
    low: float
    high: float
    shuffled_auc: float
    probe: str
    penalty: float
    examples: int
    folds: int

    @property
    def description(self) -> str:
        return (
            f"{self.probe}, L2 {self.penalty:g} × the mean eigenvalue, {self.examples:,} examples, {self.folds} folds"
        )

    @property
    def decodable(self) -> bool:
        return self.auc > 0.6 and self.low > 0.5


class Measure(Record):
    """A figure, the question that it answers, and what chance gives. `chance` is None where that has no meaning."""

    name: str
    value: float
    chance: float | None
    question: str


class Measures(Result):
    """Descriptive figures, indexed by name. `control` says how chance was measured, and `value` is the first figure."""

    kind: Literal["measures"] = "measures"
    title: str
    control: str
    measures: list[Measure]
    notes: list[str]

    @classmethod
    def of(
        cls,
        title: str,
        control: str,
        questions: Mapping[str, str],
        values: Mapping[str, Any],
        chances: Sequence[Mapping[str, Any]],
        notes: Sequence[str] = (),
    ) -> "Measures":
        """Chance is the mean of the control's runs that have the figure."""
        measures = []
        for name, value in values.items():
            found = [run[name] for run in chances if name in run]
            measures.append(
                Measure(name=name, value=value, chance=fmean(found) if found else None, question=questions[name])
            )
        return cls(title=title, control=control, measures=measures, notes=list(notes))

    @property
    def value(self) -> float:
        return self.measures[0].value

    def __getitem__(self, name: str) -> Measure:
        return {measure.name: measure for measure in self.measures}[name]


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
    """`values` and `labels` belong to the points of the projections, which are the examples numbered in `rows`."""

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


class LayerMap(Result):
    """`values[i][j]` sets layer i of the first source beside layer j of the second, and `chance` does with rows
    shuffled."""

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
