"""The readout experiments as tables."""

from collections.abc import Iterator

import numpy as np

from claimcard.readout.results import ConceptResult, GeometryReport, Hierarchy, Orthogonality
from claimcard.report.tables import Table, number

MISSING = "–"


def tables(report: GeometryReport) -> Iterator[tuple[str, Table]]:
    """Each table with its title."""
    yield "Concept directions", _concepts(report)
    if report.orthogonality:
        yield from orthogonality(report.orthogonality)
    if report.hierarchy:
        yield from hierarchy(report.hierarchy)


def orthogonality(found: Orthogonality) -> Iterator[tuple[str, Table]]:
    if len(found.names) < 2:
        return
    rows = []
    for metric, matrix in found.cosines.items():
        between = np.array(matrix)[np.triu_indices(len(matrix), 1)]
        rows.append([metric, f"{np.median(between):.3f}", f"{between.mean():.3f}"])
    yield "Absolute cosines between different concepts", Table(["Metric", "Median", "Mean"], rows)


def hierarchy(found: Hierarchy) -> Iterator[tuple[str, Table]]:
    rows = []
    for category in found.categories:
        scores = (category.fitted, category.held_out, category.random, category.shuffled_held_out)
        rows.append([category.name, str(category.tokens), *map("{:z.2f}".format, scores)])
    for name, count in found.too_small.items():
        rows.append([name, str(count), "too few", MISSING, MISSING, MISSING])
    header = ["Category", "Tokens", "Fitted words", "Held-out words", "Random tokens", "Held out, rows shuffled"]
    yield "Projections on each category's vector", Table(header, rows)

    rows = []
    for statement in found.statements:
        cases = str(len(statement.cosines))
        rows.append([statement.name, cases, _mean_and_spread(statement.cosines), _mean_and_spread(statement.shuffled)])
    if rows:
        yield "Cosines that a hierarchy makes zero", Table(["Between", "Cases", "Real rows", "Shuffled rows"], rows)


def _mean_and_spread(values: list[float]) -> str:
    return f"{number(float(np.mean(values)))} ± {np.std(values):.2f}"


def _concepts(report: GeometryReport) -> Table:
    # Every concept that was added at the readout follows the same contrasts.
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
    return Table(header + contrasts, rows)


def _context_cells(concept: ConceptResult) -> list[str]:
    if not (concept.measurement and concept.agreement):
        return [MISSING, MISSING]
    cosine = f"{number(concept.agreement.cosine)} ({concept.agreement.shuffled_95th:.2f})"
    return [f"{concept.measurement.auc:.2f}", cosine]
