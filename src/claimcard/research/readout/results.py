"""Results of the readout experiments, with their reports and figures."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from claimcard.core.errors import printable
from claimcard.core.record import Record
from claimcard.report.document import (
    MISSING,
    Block,
    Blocks,
    Chart,
    Document,
    Paragraph,
    Table,
    notes,
    number,
    optional,
    plural,
)
from claimcard.report.figures import BLUE, GREEN, GREY, PALE, PURPLE, VERMILION, drawing, name_rows
from claimcard.report.result import NestedResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CAVEAT = Paragraph("A high geometric score is only a hypothesis. Run an audit to test for use.", "callout")
DEFAULT_LABEL = "the direction"
CAPTIONS = {
    "projections": "Each dot is a pair, projected on the direction fitted without it. Dots right of the band show "
    "that the pairs share a direction. They do not show that the model computes with it.",
    "orthogonality": "Light cells are nearly orthogonal concepts. Most high-dimensional directions are nearly "
    "orthogonal, so compare the metrics.",
    "measurement": "Each direction as a probe on the contexts: the median, and the middle 80%. Only the matching "
    "direction should separate them.",
    "intervention": "The change in log-odds when each direction is added at the readout. This shows that the "
    "direction can steer the output, not that the model uses it.",
    "hierarchy": "A category is real if its held-out words score above the shuffled control. Cosines near zero also "
    "occur with shuffled rows.",
}


class LeaveOneOut(NestedResult):
    """Whether a concept's pairs of tokens share a direction.

    Attributes:
        projections: Each pair's projection on the direction that was fitted without it.
        random_percentiles: Percentiles 0 to 100 of the projections of random pairs.
        above_random: The fraction of real pairs above the 95th percentile of random pairs. Chance level is 5%.
    """

    kind: Literal["leave_one_out"] = Field(default="leave_one_out", exclude=True)
    projections: list[float]
    random_percentiles: list[float]
    above_random: float

    def _document(self) -> Document:
        lead = (
            f"Of {len(self.projections)} pairs, each left out in turn, {self.above_random:.0%} lie further along "
            "the direction than 95% of random pairs do. Chance level is 5%."
        )
        chart = _chart("projections", _projections_figure, {DEFAULT_LABEL: self})
        table = _percentile_table(
            "Projections", {"left-out pairs": self.projections, "random pairs": self.random_percentiles}
        )
        return Document("Do the pairs share a direction?", [lead, CAVEAT, chart, table])


class Orthogonality(NestedResult):
    """How far concept directions are from orthogonal.

    Attributes:
        names: The concepts, in the order of each matrix's rows and columns.
        cosines: A matrix of absolute cosines for each metric: `causal`, `Euclidean` and `random`.
    """

    kind: Literal["orthogonality"] = Field(default="orthogonality", exclude=True)
    names: list[str]
    cosines: dict[str, list[list[float]]]

    def _document(self) -> Document:
        lead = f"{plural(len(self.names), 'direction')}, compared in three metrics. A cosine of 0 is orthogonal."
        return Document("Are the concepts orthogonal?", [lead, CAVEAT, *_orthogonality_blocks(self)])


class Measurement(NestedResult):
    """A direction used as a probe on two sets of contexts.

    Attributes:
        low, high: The score of each context of the two sets.
        auc: The ROC AUC of the scores for distinguishing `high` from `low`.
    """

    kind: Literal["measurement"] = Field(default="measurement", exclude=True)
    low: list[float]
    high: list[float]
    auc: float

    def _document(self) -> Document:
        lead = f"The AUC is {self.auc:.2f} on {len(self.low)} and {len(self.high)} contexts. Chance level is 0.5."
        chart = _chart("measurement", _measurement_figure, {DEFAULT_LABEL: self}, ("low", "high"))
        table = _percentile_table("Scores", {"low contexts": self.low, "high contexts": self.high})
        return Document("Does the direction separate the contexts?", [lead, CAVEAT, chart, table])


class Intervention(NestedResult):
    """The effect of adding a direction at the readout.

    Attributes:
        doses: The step sizes, as lengths in whitened space.
        changes: For each contrast of two tokens, the change of its log-odds at each dose.
        top_tokens: For each dose, the most likely token for each activation.
    """

    kind: Literal["intervention"] = Field(default="intervention", exclude=True)
    doses: list[float]
    changes: dict[str, list[float]]
    top_tokens: list[list[str]]

    def _document(self) -> Document:
        rows = []
        for index, dose in enumerate(self.doses):
            changes = [number(by_dose[index]) for by_dose in self.changes.values()]
            rows.append([f"{dose:g}", " ".join(map(repr, self.top_tokens[index])), *changes])
        blocks: Blocks = [
            "For each dose: the most likely token after each context, and the change in each contrast's log-odds.",
            Paragraph(
                "The direction may control the output without being used. Run an audit to test for use.", "callout"
            ),
            Table(["Dose", "Most likely tokens", *self.changes], rows, 2),
        ]
        return Document("What does adding the direction change?", blocks)


class ContextAgreement(NestedResult):
    """An intervention fitted from contexts, compared with the one derived from the unembedding.

    Attributes:
        fitted: The difference between the mean activations of the two sets.
        cosine: Its cosine with the derived intervention, in the causal metric.
        euclidean_cosine: The same cosine in the Euclidean metric.
        shuffled_95th: The 95th percentile of the absolute cosine when contexts are assigned to the sets at random.
    """

    kind: Literal["context_agreement"] = Field(default="context_agreement", exclude=True)
    fitted: list[float]
    cosine: float
    euclidean_cosine: float
    shuffled_95th: float

    def _document(self) -> Document:
        lead = (
            f"The cosine is {number(self.cosine)}. With the contexts shuffled, 95% of cosines lie within "
            f"{self.shuffled_95th:.2f} of zero."
        )
        table = Table(
            ["Metric", "Cosine"], [["causal", number(self.cosine)], ["Euclidean", number(self.euclidean_cosine)]]
        )
        return Document("Do contexts and words give the same direction?", [lead, CAVEAT, table])


class CategoryScore(Record):
    """Mean projections on a category's vector, scaled so that members score 1 and non-members 0."""

    name: str
    tokens: int
    fitted: float
    held_out: float
    random: float
    shuffled_held_out: float


class Statement(Record):
    """The cosines of one orthogonality relation, which should be zero, and a shuffled-vocabulary control."""

    name: str
    cosines: list[float]
    shuffled: list[float]


class Hierarchy(NestedResult):
    """Whether categories are represented by vectors, and whether the vectors reflect the category tree.

    Attributes:
        categories: Each category's mean projections, for fitted, held-out and random words.
        statements: Cosines that are zero in a true hierarchy, with a shuffled-vocabulary control.
        too_small: The categories skipped for having too few tokens, with their token counts.
    """

    kind: Literal["hierarchy"] = Field(default="hierarchy", exclude=True)
    categories: list[CategoryScore]
    statements: list[Statement]
    too_small: dict[str, int]

    def _document(self) -> Document:
        lead = (
            "On a category's vector, a member projects to 1 and any other word to 0. As a control, each measure is "
            "repeated with the vocabulary's rows shuffled."
        )
        return Document("Do the categories form a hierarchy?", [lead, CAVEAT, *_hierarchy_blocks(self)])


class ConceptResult(Record):
    """The results for one word list. `dropped` has the reason for each pair that was not used."""

    pairs: int
    dropped: list[str]
    dispersion: float | None = None
    leave_one_out: LeaveOneOut | None = None
    measurement: Measurement | None = None
    agreement: ContextAgreement | None = None
    intervention: Intervention | None = None


class GeometryReport(Record):
    """The content of `geometry.json`."""

    format: int = 1
    model: str
    fit: dict[str, float | int | str]
    seed: int
    concepts: dict[str, ConceptResult]
    orthogonality: Orthogonality | None
    contexts: tuple[str, str] | None
    prompts: list[str]
    hierarchy: Hierarchy | None
    notes: list[str]


def geometry_document(report: GeometryReport) -> Document:
    concepts = report.concepts.items()
    projections = {name: concept.leave_one_out for name, concept in concepts if concept.leave_one_out}
    measurements = {name: concept.measurement for name, concept in concepts if concept.measurement}
    interventions = {name: concept.intervention for name, concept in concepts if concept.intervention}
    fit = report.fit
    blocks: Blocks = [
        CAVEAT,
        f"The metric is the covariance of {fit['tokens']} tokens, with a ridge of {fit['ridge']} and a condition "
        f"number of {fit['condition_number']:.3g}. Seed {report.seed}.",
        _concept_table(report),
        _chart("projections", _projections_figure, projections) if projections else None,
        *(_orthogonality_blocks(report.orthogonality) if report.orthogonality else []),
        _chart("measurement", _measurement_figure, measurements, report.contexts)
        if report.contexts and measurements
        else None,
        _chart("intervention", _intervention_figure, interventions) if interventions else None,
        *(_hierarchy_blocks(report.hierarchy) if report.hierarchy else []),
        *notes(report.notes),
    ]
    return Document(f"Readout geometry of {report.model}", blocks)


def _chart(name: str, draw: Callable[..., "Figure"], *arguments: object) -> Chart:
    return Chart(name, partial(draw, *arguments), CAPTIONS[name])


def _percentile_table(title: str, samples: dict[str, list[float]]) -> Table:
    rows = [[name, *map(number, np.percentile(values, [5, 50, 95]))] for name, values in samples.items()]
    return Table([title, "5th percentile", "Median", "95th percentile"], rows)


def _orthogonality_blocks(result: Orthogonality) -> Iterator[Block]:
    yield _chart("orthogonality", _orthogonality_figure, result)
    rows = []
    for metric, matrix in result.cosines.items() if len(result.names) > 1 else ():
        between = np.array(matrix)[np.triu_indices(len(matrix), 1)]
        rows.append([metric, f"{np.median(between):.3f}", f"{between.mean():.3f}"])
    yield Table(["Metric", "Median", "Mean"], rows, caption="Absolute cosines between different concepts")


def _hierarchy_blocks(result: Hierarchy) -> Iterator[Block]:
    yield _chart("hierarchy", _hierarchy_figure, result)
    rows = []
    for category in result.categories:
        scores = (category.fitted, category.held_out, category.random, category.shuffled_held_out)
        rows.append([category.name, str(category.tokens), *map(optional, scores)])
    rows += [[name, str(count), "too few", *[MISSING] * 3] for name, count in result.too_small.items()]
    header = ["Category", "Tokens", "Fitted words", "Held-out words", "Random tokens", "Held out, rows shuffled"]
    yield Table(header, rows, caption="Projections on each category's vector")

    rows = []
    for statement in result.statements:
        summaries = map(_mean_and_spread, (statement.cosines, statement.shuffled))
        rows.append([statement.name, str(len(statement.cosines)), *summaries])
    yield Table(["Between", "Cases", "Real rows", "Shuffled rows"], rows, caption="Cosines expected to be zero")


def _mean_and_spread(values: list[float]) -> str:
    return f"{number(float(np.mean(values)))} ± {np.std(values):.2f}"


def _context_cells(concept: ConceptResult) -> list[str]:
    if not (concept.measurement and concept.agreement):
        return [MISSING, MISSING]
    cosine = f"{number(concept.agreement.cosine)} ({concept.agreement.shuffled_95th:.2f})"
    return [f"{concept.measurement.auc:.2f}", cosine]


def _concept_table(report: GeometryReport) -> Table:
    # All interventions measure the same contrasts, so the first one supplies the column names.
    interventions = [concept.intervention for concept in report.concepts.values() if concept.intervention]
    contrasts = list(interventions[0].changes) if interventions else []
    header = ["Concept", "Pairs", "Dropped", "Above random"]
    if report.contexts:
        header += [f"AUC, {' → '.join(report.contexts)}", "Cosine with contexts (chance)"]

    rows = []
    for name, concept in report.concepts.items():
        above_random = f"{concept.leave_one_out.above_random:.0%}" if concept.leave_one_out else MISSING
        row = [name, str(concept.pairs), str(len(concept.dropped)), above_random]
        if report.contexts:
            row += _context_cells(concept)
        for contrast in contrasts:
            row.append(f"{concept.intervention.changes[contrast][-1]:+z.1f}" if concept.intervention else MISSING)
        rows.append(row)
    return Table(header + contrasts, rows, caption="Concept directions")


def _label_rows(axes: "Axes", names: Sequence[str]) -> None:
    name_rows(axes, names)
    axes.axvline(0, color=GREY, linewidth=0.8)


def _projections_figure(results: dict[str, LeaveOneOut]) -> "Figure":
    with drawing(8.5, 1.5 + 0.24 * len(results)) as figure:
        axes = figure.subplots()
        for row, result in enumerate(results.values()):
            low, high = result.random_percentiles[5], result.random_percentiles[95]
            (band,) = axes.barh(row, high - low, left=low, color=PALE, height=0.8)
            (dots,) = axes.plot(
                result.projections, [row] * len(result.projections), "o", color=BLUE, markersize=3, alpha=0.5
            )
        _label_rows(axes, list(results))
        axes.set(title="Do the pairs share a direction?", xlabel="projection, in the causal metric")
        figure.legend([dots, band], ["a left-out pair", "90% of random pairs"], loc="outside lower center", ncols=2)
    return figure


def _orthogonality_figure(result: Orthogonality) -> "Figure":
    with drawing(10.5, 4) as figure:
        panels = figure.subplots(1, len(result.cosines), sharey=True)
        numbers = range(len(result.names))
        for axes, (name, matrix) in zip(panels, result.cosines.items(), strict=True):
            image = axes.imshow(matrix, vmin=0, vmax=1, cmap="Blues", interpolation="nearest")
            axes.set(title=f"{name} metric")
            axes.set_xticks(numbers[::3], [str(index + 1) for index in numbers[::3]], fontsize=7)
        panels[0].set_yticks(
            numbers, [f"{printable(name)}  {index + 1}" for index, name in enumerate(result.names)], fontsize=7
        )
        figure.colorbar(image, ax=panels, label="|cosine|", shrink=0.7)
    return figure


def _measurement_figure(results: dict[str, Measurement], names: tuple[str, str]) -> "Figure":
    with drawing(8.5, 1.5 + 0.26 * len(results)) as figure:
        axes = figure.subplots()
        for side, name, colour, offset in (("low", names[0], BLUE, -0.15), ("high", names[1], VERMILION, 0.15)):
            low, middle, high = np.array([np.percentile(getattr(r, side), [10, 50, 90]) for r in results.values()]).T
            rows = np.arange(len(results)) + offset
            axes.hlines(rows, low, high, color=colour)
            axes.plot(
                middle, rows, "os"[side == "high"], color=colour, markersize=4, label=f"contexts: {printable(name)}"
            )
        _label_rows(axes, list(results))
        axes.set(title="Which directions separate the contexts?", xlabel="score along the direction")
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def _intervention_figure(results: dict[str, Intervention]) -> "Figure":
    first = next(iter(results.values()))
    with drawing(8.5, 1.5 + 0.24 * len(results)) as figure:
        axes = figure.subplots()
        for contrast, (colour, marker) in zip(
            first.changes, cycle(zip((BLUE, VERMILION, GREEN, PURPLE), "os^D", strict=True))
        ):
            changes = [result.changes[contrast][-1] for result in results.values()]
            axes.plot(
                changes,
                range(len(changes)),
                marker,
                color=colour,
                markersize=5,
                label=f"log-odds of {printable(contrast)}",
            )
        _label_rows(axes, list(results))
        axes.set(
            title="What does adding each direction change?", xlabel=f"change in log-odds at dose {first.doses[-1]:g}"
        )
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def _hierarchy_figure(result: Hierarchy) -> "Figure":
    with drawing(8.5, 2.6 + 0.28 * (len(result.categories) + len(result.statements))) as figure:
        top, bottom = figure.subplots(2, 1, height_ratios=[len(result.categories), max(len(result.statements), 1)])
        marks = {"held_out": ("o", BLUE, "real rows"), "shuffled_held_out": ("x", GREY, "shuffled rows")}
        for field, (marker, colour, label) in marks.items():
            top.plot(
                [getattr(c, field) for c in result.categories],
                range(len(result.categories)),
                marker,
                color=colour,
                label=label,
            )
        _label_rows(top, [category.name for category in result.categories])
        top.set(
            title="Do held-out words belong?",
            xlabel="projection on the category's vector (fitted words: 1)",
            xlim=(min(top.get_xlim()[0], -0.3), max(top.get_xlim()[1], 1.1)),
        )
        for row, statement in enumerate(result.statements):
            bottom.plot(statement.cosines, [row - 0.15] * len(statement.cosines), "o", color=BLUE, markersize=4)
            bottom.plot(statement.shuffled, [row + 0.15] * len(statement.shuffled), "x", color=GREY, markersize=4)
        _label_rows(bottom, [statement.name for statement in result.statements] or ["no parent has two children"])
        bottom.set(title="Is the hierarchy orthogonal?", xlabel="cosine", xlim=(-1, 1))
        figure.legend(loc="outside lower center", ncols=2)
    return figure
