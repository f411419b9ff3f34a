"""How the model treats each value of the concept: its rate, its gap from the rest, and its errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import listing
from claimcard.core.record import Value
from claimcard.core.stats import codes
from claimcard.data.examples import Examples
from claimcard.evidence.bounds import Bounded, change_of_rate, difference, mean_of, rate_of
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.tables import Errors, Interval, Shape, ValueResult, Values, ValueTable
from claimcard.evidence.error_rates import class_of_each_label, deserves
from claimcard.evidence.observed import Observed

MOST_POINTS, RANGES = 20, 12
FEWEST_IN_RANGE = 20
MOST_TABLES = 10


@dataclass(frozen=True, eq=False)
class Levels:
    """The concept's values, or for a quantity with many, its ranges. `code` has an entry for each row."""

    code: Indices
    values: list[Value]
    spans: list[tuple[float, float]] | None
    is_ordered: bool


def every_value(observed: Observed, leading_output: str) -> Values:
    outputs = observed.outputs
    levels = levels_of(observed.examples)
    classes = class_of_each_label(outputs, observed.examples.label)
    leading = outputs.tested.index(leading_output)
    given = observed.decided.sum(0)
    others = [index for index in np.argsort(-given, kind="stable").tolist() if index != leading and given[index]]
    shown = [leading, *others[: MOST_TABLES - 1]]
    first, *rest = (_table(observed, levels, tested, classes, len(shown)) for tested in shown)

    notes = []
    if not observed.is_paired:
        notes.append("These rates describe the data as it is. The groups may differ in much besides the concept.")
    if observed.is_paired and classes is not None:
        notes.append("The error rates count every member of every pair, against the label that it was given.")
    if observed.examples.label and classes is None and outputs.kind not in ("value", "multilabel"):
        notes.append(
            f"There are no error rates, since the labels ({listing(observed.examples.label.values, 3)}) are not the "
            f"names of the model's answers ({listing(outputs.names, 3)}). Give each label as the number of its class."
        )
    if len(others) >= MOST_TABLES:
        notes.append(f"Of {len(others) + 1} answers that the model gives, {MOST_TABLES} have a table.")
    return Values(**dict(first), summary=_summary(first), notes=notes, others=rest, are_observed=not observed.is_paired)


def levels_of(examples: Examples) -> Levels:
    concept = examples.concept
    if isinstance(concept.values[0], str):
        return Levels(concept.codes, concept.values, None, is_ordered=False)
    numbers = np.array(concept.values, dtype=float)
    if not examples.numeric:
        are_codes = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
        return Levels(concept.codes, concept.values, None, is_ordered=len(numbers) >= 4 and not are_codes)
    if len(numbers) <= MOST_POINTS:
        return Levels(concept.codes, concept.values, None, is_ordered=True)
    cells = numbers[concept.codes]
    code = _ranges(cells)
    parts = [cells[code == each] for each in range(code.max() + 1)]
    means: list[Value] = [float(part.mean()) for part in parts]
    return Levels(code, means, [(part.min(), part.max()) for part in parts], is_ordered=True)


def _ranges(cells: Floats) -> Indices:
    """Ranges of equal width, cut again at the quartiles, so that a thin end keeps its own. Too small a one joins on."""
    low, high = np.quantile(cells, [0.005, 0.995])
    fewest = max(min(FEWEST_IN_RANGE, len(cells) // 4), 1)
    candidates = np.union1d(np.linspace(low, high, RANGES + 1)[1:-1], np.quantile(cells, [0.25, 0.5, 0.75]))
    edges: list[float] = []
    passed = 0
    for edge in candidates:
        below = int((cells <= edge).sum())
        if below - passed >= fewest and len(cells) - below >= fewest:
            edges.append(edge)
            passed = below
    return codes(np.searchsorted(edges or [cells.min()], cells))


def scores_of(observed: Observed, logits: Floats, tested: int) -> Floats:
    """The probability of one tested quantity, or a regressor's value."""
    probabilities = observed.outputs.probabilities(logits[:, tested])
    return logits[:, tested] if probabilities is None else probabilities


def _table(observed: Observed, levels: Levels, tested: int, classes: Indices | None, tables: int) -> ValueTable:
    outputs = observed.outputs
    group = observed.baseline.group
    tests = tables * len(levels.values)
    score = scores_of(observed, observed.logits, tested)
    gets = observed.decided[:, tested] if outputs.decides else None
    is_right = None if classes is None else observed.answers == classes

    def errors(among: Flags, tests: int) -> Errors | None:
        if classes is None or gets is None or is_right is None:
            return None
        should = deserves(outputs, classes, tested)

        def rate(flags: Flags, rows: Flags) -> Interval | None:
            return _interval(rate_of(flags[rows], group[rows], tests)) if rows.any() else None

        accuracy = _interval(rate_of(is_right[among], group[among], tests))
        return Errors(
            accuracy=accuracy, false_positive=rate(gets, among & ~should), false_negative=rate(~gets, among & should)
        )

    rows = []
    for code, value in enumerate(levels.values):
        own = levels.code == code
        outcome = score if gets is None else gets
        rows.append(
            ValueResult(
                value=value,
                span=levels.spans[code] if levels.spans else None,
                rows=own.sum(),
                rate=_interval(_figure(observed, outcome, own, tests)),
                gap=_interval(_gap(observed, outcome, own, ~own, tests)),
                score=_interval(_figure(observed, score, own, tests)),
                score_gap=_interval(_gap(observed, score, own, ~own, tests)),
                errors=errors(own, tests),
            )
        )
    shape, turn = _course(observed, levels, score) if levels.is_ordered else (None, None)
    if not levels.is_ordered:
        rows.sort(key=lambda row: (-round(row.gap.value, 12), -row.score_gap.value))
    return ValueTable(
        output=outputs.tested[tested],
        decision=None if gets is None else outputs.decision_name(tested, True),
        rate=(score if gets is None else gets).mean(),
        errors=errors(np.ones(len(score), dtype=bool), 1),
        rows=rows,
        shape=shape,
        turn=turn,
    )


def _figure(observed: Observed, values: Any, among: Flags, tests: int) -> Bounded:
    """The rate of some decisions, or the mean of some scores, on the marked rows."""
    group = observed.baseline.group[among]
    return rate_of(values[among], group, tests) if values.dtype == bool else mean_of(values[among], group, tests)


def _gap(observed: Observed, values: Any, own: Flags, rest: Flags, tests: int) -> Bounded:
    """That figure less the rest's. With pairs, each row is compared with the other members of its own pair alone."""
    if observed.examples.pair:
        pair = observed.examples.pair.codes
        partners = np.bincount(pair, rest)[pair]
        compared = own & (partners > 0)
        group = observed.baseline.group[compared]
        if len(np.unique(group)) > 1:
            changes = values[compared] - np.bincount(pair, rest * values)[pair[compared]] / partners[compared]
            return change_of_rate(changes, group, tests) if values.dtype == bool else mean_of(changes, group, tests)
    return difference(_figure(observed, values, own, tests), _figure(observed, values, rest, tests))


def _course(observed: Observed, levels: Levels, score: Floats) -> tuple[Shape, float | None]:
    """A curve turns if its highest or lowest point is shown to lie beyond both of its ends."""
    count = len(levels.values)
    means = np.bincount(levels.code, score) / np.bincount(levels.code)

    def is_above(higher: int, lower: int) -> bool:
        # The two were picked from all the points, so the bound allows for every two.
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
        text = f"The mean output runs from {lowest.rate.value:.4g} for {lowest.name!r} "
        text += f"to {highest.rate.value:.4g} for {highest.name!r}."
    elif highest.rate.value == lowest.rate.value:
        text = f"Under every value, {highest.rate.value:.1%} of examples get {table.decision}."
    else:
        text = f"The share of examples that get {table.decision} runs from {lowest.rate.value:.1%} for "
        text += f"{lowest.name!r} to {highest.rate.value:.1%} for {highest.name!r}."
    if table.turn is not None:
        return f"{text} The mean score {table.shape}, and turns at about {table.turn:.4g}."
    if table.shape:
        course = "shows no trend" if table.shape == "flat" else table.shape
        return f"{text} As the value grows, the mean score {course}."
    apart = sum(row.gap.excludes_zero for row in table.rows)
    if highest.rate.value == lowest.rate.value:
        return text
    if len(table.rows) == 2:
        return f"{text} That gap is {'more than' if apart else 'within'} what chance could give."
    return f"{text} Of the {len(table.rows)} values, {apart or 'none'} can be told from the rest."


def per_row(observed: Observed, leading_output: str) -> RowResults | None:
    examples = observed.examples
    outputs = observed.outputs
    if examples.pair is None:
        return None
    tested = outputs.tested.index(leading_output)
    order = np.lexsort((examples.concept.codes, examples.pair.codes))
    logits = observed.logits[order]
    decision = None
    if outputs.picks_one:
        decision = [outputs.names[answer] for answer in observed.answers[order]]
    elif outputs.decides:
        decision = observed.decided[order, tested].tolist()
    classes = class_of_each_label(outputs, examples.label)
    return RowResults(
        row=observed.data.given_rows[order].tolist(),
        pair=examples.pair.cells(order),
        value=examples.concept.cells(order),
        group=examples.group.cells(order) if examples.group else None,
        label=examples.label.cells(order) if examples.label else None,
        score=scores_of(observed, logits, tested).tolist(),
        decision=decision,
        is_right=None if classes is None else (observed.answers == classes)[order].tolist(),
    )
