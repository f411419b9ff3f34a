"""The readout experiments as tables."""

from collections.abc import Iterator

import numpy as np

from claimcard.readout.results import GeometryReport
from claimcard.report.tables import Table, number


def _cell(value: float | None, spec: str) -> str:
    return "–" if value is None else format(value, spec)


def tables(report: GeometryReport) -> Iterator[tuple[str, Table]]:
    """Each table with its title."""
    yield "Concept directions", _concepts(report)
    if found := report.orthogonality:
        others = {name: np.array(matrix)[np.triu_indices(len(matrix), 1)] for name, matrix in found.cosines.items()}
        rows = [[name, f"{np.median(values):.3f}", f"{values.mean():.3f}"] for name, values in others.items()]
        yield "Absolute cosines between different concepts", Table(["Metric", "Median", "Mean"], rows)
    if tree := report.hierarchy:
        rows = [
            [c.name, str(c.tokens), *(f"{x:z.2f}" for x in (c.fitted, c.held_out, c.random, c.shuffled_held_out))]
            for c in tree.categories
        ]
        rows += [[name, str(count), "too few", "–", "–", "–"] for name, count in tree.too_small.items()]
        header = ["Category", "Tokens", "Fitted words", "Held-out words", "Random tokens", "Held out, rows shuffled"]
        yield "Projections on each category's vector", Table(header, rows)
        rows = [
            [
                s.name,
                str(len(s.cosines)),
                *(f"{number(float(np.mean(x)))} ± {np.std(x):.2f}" for x in (s.cosines, s.shuffled)),
            ]
            for s in tree.statements
        ]
        if rows:
            yield "Cosines that a hierarchy makes zero", Table(["Between", "Cases", "Real rows", "Shuffled rows"], rows)


def _concepts(report: GeometryReport) -> Table:
    contrasts = next((list(c.intervention.changes) for c in report.concepts.values() if c.intervention), [])
    header = ["Concept", "Pairs", "Dropped", "Above random"]
    header += [f"AUC, {' → '.join(report.contexts)}", "Cosine with contexts (chance)"] if report.contexts else []
    rows = []
    for name, c in report.concepts.items():
        row = [
            name,
            str(c.pairs),
            str(len(c.dropped)),
            _cell(c.leave_one_out.above_random if c.leave_one_out else None, ".0%"),
        ]
        if report.contexts:
            row.append(_cell(c.measurement.auc if c.measurement else None, ".2f"))
            row.append(f"{number(c.agreement.cosine)} ({c.agreement.shuffled_95th:.2f})" if c.agreement else "–")
        rows.append(
            row + [_cell(c.intervention.changes[key][-1] if c.intervention else None, "+z.1f") for key in contrasts]
        )
    return Table(header + contrasts, rows)
