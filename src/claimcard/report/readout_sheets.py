"""What is said of each readout experiment on its own."""

import numpy as np

from claimcard.core.result import Panel
from claimcard.readout.results import ContextAgreement, Hierarchy, Intervention, LeaveOneOut, Measurement, Orthogonality
from claimcard.report import readout_figures as figures, readout_tables
from claimcard.report.sheet import Sheet
from claimcard.report.tables import Table, number

HYPOTHESIS = "A high geometric score is a hypothesis. Only an audit shows use."
DIRECTION = "the direction"


def _spread(samples: dict[str, list[float]]) -> Table:
    rows = []
    for name, values in samples.items():
        rows.append([name, *map(number, np.percentile(values, [5, 50, 95]))])
    return Table(["Of", "5th percentile", "Median", "95th percentile"], rows)


def leave_one_out(found: LeaveOneOut) -> Sheet:
    return Sheet(
        title="Do the pairs share a direction?",
        lead=f"Of {len(found.projections)} pairs, each left out in turn, {found.above_random:.0%} lie further along "
        "the direction than 95% of random pairs do. Chance gives 5%.",
        limit=HYPOTHESIS,
        tables=[
            ("Projections", _spread({"left-out pairs": found.projections, "random pairs": found.random_percentiles}))
        ],
        panels=lambda: [Panel("projections", figures.projections({DIRECTION: found}), figures.CAPTIONS["projections"])],
    )


def orthogonality(found: Orthogonality) -> Sheet:
    return Sheet(
        title="Are the concepts orthogonal?",
        lead=f"{len(found.names)} direction(s), compared in three metrics. A cosine of 0 is orthogonal.",
        limit=HYPOTHESIS,
        tables=list(readout_tables.orthogonality(found)),
        panels=lambda: [Panel("orthogonality", figures.orthogonality(found), figures.CAPTIONS["orthogonality"])],
    )


def measurement(found: Measurement) -> Sheet:
    def panels() -> list[Panel]:
        figure = figures.measurement({DIRECTION: found}, ("low", "high"))
        return [Panel("measurement", figure, figures.CAPTIONS["measurement"])]

    return Sheet(
        title="Does the direction tell the contexts apart?",
        lead=f"Its AUC is {found.auc:.2f}, on {len(found.low)} and {len(found.high)} contexts. Chance gives 0.5.",
        limit=HYPOTHESIS,
        tables=[("Scores", _spread({"low contexts": found.low, "high contexts": found.high}))],
        panels=panels,
    )


def intervention(found: Intervention) -> Sheet:
    rows = []
    for index, dose in enumerate(found.doses):
        changes = [number(by_dose[index]) for by_dose in found.changes.values()]
        rows.append([f"{dose:g}", " ".join(map(repr, found.top_tokens[index])), *changes])
    return Sheet(
        title="What does adding the direction move?",
        lead="For each dose: the likeliest token after each context, and the change of each contrast's log-odds.",
        limit="This shows control. It does not show that the model uses this direction by itself: that takes an audit.",
        tables=[("Doses", Table(["Dose", "Likeliest tokens", *found.changes], rows, 2))],
    )


def context_agreement(found: ContextAgreement) -> Sheet:
    rows = [["causal", number(found.cosine)], ["Euclidean", number(found.euclidean_cosine)]]
    return Sheet(
        title="Do contexts and words give the same direction?",
        lead=f"Their cosine is {number(found.cosine)}. With the contexts shuffled, 95% of cosines lie within "
        f"{found.shuffled_95th:.2f} of zero.",
        limit=HYPOTHESIS,
        tables=[("Cosines", Table(["Metric", "Cosine"], rows))],
    )


def hierarchy(found: Hierarchy) -> Sheet:
    return Sheet(
        title="Do the categories form a hierarchy?",
        lead="On a category's vector, a member projects to 1 and a stranger to 0. Each figure is made again with the "
        "vocabulary's rows shuffled, which shows what noise gives.",
        limit=HYPOTHESIS,
        tables=list(readout_tables.hierarchy(found)),
        panels=lambda: [Panel("hierarchy", figures.hierarchy(found), figures.CAPTIONS["hierarchy"])],
    )
