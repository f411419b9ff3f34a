"""Statistics for each concept value: its decision rate, its gap from the other values, and its error rates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, narrowed
from claimcard.core.errors import listing
from claimcard.core.record import Value
from claimcard.core.stats import codes
from claimcard.data.coded import Coded, as_cells
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.evidence.bounds import Bounded, difference, estimate_mean, estimate_rate, estimate_rate_change
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.tables import Errors, Interval, Shape, ValueResult, Values, ValueTable
from claimcard.evidence.error_rates import has_positive_label, true_classes
from claimcard.evidence.observed import Observed

MAX_POINTS, BIN_COUNT = 20, 12
MIN_ROWS_PER_BIN = 20
MAX_TABLES = 10


@dataclass(frozen=True, eq=False)
class Levels:
    """The concept's values, or its bins if it is numeric with many values. `code` has an entry for each row."""

    code: Indices
    values: list[Value]
    spans: list[tuple[float, float]] | None
    is_ordered: bool


def value_tables(observed: Observed, leading_output: str) -> Values:
    outputs = observed.outputs
    levels = levels_of(observed.examples)
    classes = true_classes(outputs, observed.examples.label)
    leading = outputs.tested.index(leading_output)
    answer_counts = observed.decided.sum(0)
    others = [
        index
        for index in np.argsort(-answer_counts, kind="stable").tolist()
        if index != leading and answer_counts[index]
    ]
    shown = [leading, *others[: MAX_TABLES - 1]]
    first, *rest = (_table(observed, levels, tested, classes, len(shown)) for tested in shown)

    notes = []
    if not observed.is_paired:
        notes.append("These rates are observational. The groups may differ in many ways besides the concept.")
    if observed.is_paired and classes is not None:
        notes.append("The error rates count every member of every pair, each against its supplied label.")
    if observed.examples.label and classes is None and outputs.kind not in ("value", "multilabel"):
        notes.append(
            f"There are no error rates, since the labels ({listing(observed.examples.label.values, 3)}) are not the "
            f"names of the model's answers ({listing(outputs.names, 3)}). Give each label as its class index."
        )
    if len(others) >= MAX_TABLES:
        notes.append(f"Only {MAX_TABLES} of the model's {len(others) + 1} distinct answers have a table.")
    return Values(**dict(first), summary=_summary(first), notes=notes, others=rest, are_observed=not observed.is_paired)


def levels_of(examples: Examples) -> Levels:
    concept = examples.concept
    if isinstance(concept.values[0], str):
        return Levels(concept.narrow_codes, concept.values, None, is_ordered=False)
    numbers = np.array(concept.values, dtype=float)
    if not examples.numeric:
        are_codes = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
        return Levels(concept.narrow_codes, concept.values, None, is_ordered=len(numbers) >= 4 and not are_codes)
    if len(numbers) <= MAX_POINTS:
        return Levels(concept.narrow_codes, concept.values, None, is_ordered=True)
    cells = numbers[concept.codes]
    code = _bin(cells)
    parts = [cells[code == bin_index] for bin_index in range(code.max() + 1)]
    means: list[Value] = [float(part.mean()) for part in parts]
    return Levels(code, means, [(part.min(), part.max()) for part in parts], is_ordered=True)


def _bin(cells: Floats) -> Indices:
    """Cut into equal-width bins, and also at the quartiles so that a sparse tail has its own. Small bins are merged."""
    low, high = np.quantile(cells, [0.005, 0.995])
    min_rows = max(min(MIN_ROWS_PER_BIN, len(cells) // 4), 1)
    candidates = np.union1d(np.linspace(low, high, BIN_COUNT + 1)[1:-1], np.quantile(cells, [0.25, 0.5, 0.75]))
    edges: list[float] = []
    binned = 0
    for edge in candidates:
        below = int((cells <= edge).sum())
        if below - binned >= min_rows and len(cells) - below >= min_rows:
            edges.append(edge)
            binned = below
    return codes(np.searchsorted(edges or [cells.min()], cells))


def scores_of(observed: Observed, logits: Floats, tested: int) -> Floats:
    """Return the probability of one tested output, or a regressor's value."""
    probabilities = observed.outputs.probabilities(logits[:, tested])
    return logits[:, tested] if probabilities is None else probabilities


def _table(observed: Observed, levels: Levels, tested: int, classes: Indices | None, tables: int) -> ValueTable:
    outputs = observed.outputs
    group = observed.baseline.group
    tests = tables * len(levels.values)
    score = scores_of(observed, observed.logits, tested)
    gets_decision = observed.decided[:, tested] if outputs.decides else None
    is_right = None if classes is None else observed.answers == classes

    def errors(among: Flags, tests: int) -> Errors | None:
        if classes is None or gets_decision is None or is_right is None:
            return None
        deserves_decision = has_positive_label(outputs, classes, tested)

        def rate(flags: Flags, rows: Flags) -> Interval | None:
            return _interval(estimate_rate(flags[rows], group[rows], tests)) if rows.any() else None

        accuracy = _interval(estimate_rate(is_right[among], group[among], tests))
        return Errors(
            accuracy=accuracy,
            false_positive=rate(gets_decision, among & ~deserves_decision),
            false_negative=rate(~gets_decision, among & deserves_decision),
        )

    rows = []
    for code, value in enumerate(levels.values):
        has_value = levels.code == code
        outcome = score if gets_decision is None else gets_decision
        rows.append(
            ValueResult(
                value=value,
                span=levels.spans[code] if levels.spans else None,
                rows=has_value.sum(),
                rate=_interval(_rate_or_mean(observed, outcome, has_value, tests)),
                gap=_interval(_gap(observed, outcome, has_value, ~has_value, tests)),
                score=_interval(_rate_or_mean(observed, score, has_value, tests)),
                score_gap=_interval(_gap(observed, score, has_value, ~has_value, tests)),
                errors=errors(has_value, tests),
            )
        )
    shape, turn = _trend(observed, levels, score) if levels.is_ordered else (None, None)
    if not levels.is_ordered:
        rows.sort(key=lambda row: (-round(row.gap.value, 12), -row.score_gap.value))
    return ValueTable(
        output=outputs.tested[tested],
        decision=None if gets_decision is None else outputs.decision_name(tested, True),
        rate=(score if gets_decision is None else gets_decision).mean(),
        errors=errors(np.ones(len(score), dtype=bool), 1),
        rows=rows,
        shape=shape,
        turn=turn,
    )


def _rate_or_mean(observed: Observed, values: Any, among: Flags, tests: int) -> Bounded:
    """Return the rate of boolean decisions, or the mean of scores, on the marked rows."""
    group = observed.baseline.group[among]
    return (
        estimate_rate(values[among], group, tests)
        if values.dtype == bool
        else estimate_mean(values[among], group, tests)
    )


def _gap(observed: Observed, values: Any, has_value: Flags, rest: Flags, tests: int) -> Bounded:
    """Return the value's rate or mean minus the rest's. With pairs, each row is compared only within its own pair."""
    if observed.examples.pair:
        pair = observed.examples.pair.narrow_codes
        partners = np.bincount(pair[rest], minlength=observed.examples.pair.count)
        compared = has_value & (partners > 0)[pair]
        group = observed.baseline.group[compared]
        if len(group) and np.ptp(group):
            rest_means = np.bincount(pair[rest], values[rest], len(partners)) / partners.clip(1)
            changes = values[compared] - rest_means[pair[compared]]
            return (
                estimate_rate_change(changes, group, tests)
                if values.dtype == bool
                else estimate_mean(changes, group, tests)
            )
    return difference(_rate_or_mean(observed, values, has_value, tests), _rate_or_mean(observed, values, rest, tests))


def _trend(observed: Observed, levels: Levels, score: Floats) -> tuple[Shape, float | None]:
    """Classify the score's curve. It turns if its highest or lowest point differs significantly from both ends."""
    count = len(levels.values)
    means = np.bincount(levels.code, score) / np.bincount(levels.code)

    def is_above(higher: int, lower: int) -> bool:
        # The two points were selected from all of them, so correct for every pairwise comparison.
        tests = count * (count - 1) // 2
        return higher != lower and _gap(observed, score, levels.code == higher, levels.code == lower, tests).low > 1e-6

    peak = int(means.argmax())
    trough = int(means.argmin())
    last = count - 1
    if is_above(peak, 0) and is_above(peak, last):
        return "rises then falls", float(levels.values[peak])
    if is_above(0, trough) and is_above(last, trough):
        return "falls then rises", float(levels.values[trough])
    if is_above(peak, trough):
        return "rises" if peak > trough else "falls", None
    return "flat", None


def _interval(bounded: Bounded) -> Interval:
    return Interval(**bounded._asdict())


def _summary(table: ValueTable) -> str:
    highest = max(table.rows, key=lambda row: row.rate.value)
    lowest = min(table.rows, key=lambda row: row.rate.value)
    if table.decision is None:
        text = f"The mean output ranges from {lowest.rate.value:.4g} for {lowest.name!r} "
        text += f"to {highest.rate.value:.4g} for {highest.name!r}."
    elif highest.rate.value == lowest.rate.value:
        text = f"Under every value, {highest.rate.value:.1%} of examples get {table.decision}."
    else:
        text = f"The share of examples that get {table.decision} ranges from {lowest.rate.value:.1%} for "
        text += f"{lowest.name!r} to {highest.rate.value:.1%} for {highest.name!r}."
    if table.turn is not None:
        return f"{text} The mean score {table.shape}, and turns at about {table.turn:.4g}."
    if table.shape:
        trend = "shows no trend" if table.shape == "flat" else table.shape
        return f"{text} As the value increases, the mean score {trend}."
    distinct = sum(row.gap.excludes_zero for row in table.rows)
    if highest.rate.value == lowest.rate.value:
        return text
    if len(table.rows) == 2:
        return f"{text} That gap is {'' if distinct else 'not '}statistically significant."
    return f"{text} The gap from the rest is significant for {distinct or 'none'} of the {len(table.rows)} values."


def per_row(observed: Observed, leading_output: str) -> RowResults | None:
    examples = observed.examples
    outputs = observed.outputs
    if examples.pair is None:
        return None
    tested = outputs.tested.index(leading_output)
    order: Any = slice(None)  # The canonical order is by pair and value, unless rows were repeated to sample replies.
    if observed.data.samples > 1:
        order = np.lexsort((examples.concept.narrow_codes, examples.pair.narrow_codes))

    def of_column(column: Column | None) -> Coded | None:
        return column.coded.take(order) if column else None

    def of_flags(flags: Flags) -> Coded:
        return Coded(np.array([False, True]), flags[order].view(np.int8))

    decision = None
    if outputs.picks_one:
        decision = Coded(as_cells(outputs.names), observed.answers[order])
    elif outputs.decides:
        decision = of_flags(observed.decided[:, tested])
    classes = true_classes(outputs, examples.label)
    rows = narrowed(observed.rows)[order]
    columns: dict[str, Any] = {
        "row": Coded(observed.data.given_rows, rows),
        "pair": of_column(examples.pair),
        "value": of_column(examples.concept),
        "group": of_column(examples.group),
        "label": of_column(examples.label),
        "score": Coded(scores_of(observed, observed.logits, tested), rows),
        "decision": decision,
        "is_right": None if classes is None else of_flags(observed.answers == classes),
        "unit": Coded(observed.units, rows),
    }
    return RowResults.model_construct(**columns)  # Validation would copy each column to a list.
