"""Rankers: a decision is a place among the top k candidates of a query.

With pairs, one candidate is swapped while its rivals stay as they were. Scores are centred within each query, so that
an effect is measured against the differences that decide a ranking. A query is one independent unit.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, listing
from claimcard.core.record import Value
from claimcard.core.stats import codes, distinct_within, means_by, ratio, stream
from claimcard.data.columns import Column, fold
from claimcard.data.examples import Candidates, Examples
from claimcard.data.ordering import select_examples
from claimcard.data.original_values import OriginalValues
from claimcard.data.roles import Origin
from claimcard.data.rows import Rows
from claimcard.evidence.bounds import ALPHA, estimate_rate
from claimcard.evidence.design import compared_values, targets_of
from claimcard.evidence.measurements import Ranking, Selection, SelectionTable, group_title
from claimcard.model.binding import bind_examples, bind_inputs
from claimcard.model.outputs import OperatingPoint, Outputs, Prediction
from claimcard.model.protocol import ModelFacts, model_of
from claimcard.model.runner import endpoint_of
from claimcard.model.subject import Subject

TIE_TOLERANCE = 1e-9  # Relative to the score.


def with_queries(subject: Subject, examples: Examples, point: OperatingPoint) -> Examples:
    """Return the examples in the model's form, with their queries. Each query, or linked set of them, is one group."""
    assert point.within is not None and point.top is not None
    origin = examples.origin
    if origin is None:
        raise InputError(f"within={point.within!r} names a column. Make the examples from a table that has it.")
    if subject.interface.replies_per_input > 1:
        raise InputError("A ranking needs one score for each candidate. Leave out the temperature.")
    check_rows(len(examples), "a ranking")
    cells = origin.roles.column(point.within)
    query = Column.of(point.within, cells, len(cells))
    rows = examples.inputs.rows if origin.rows is None else origin.rows
    candidate = examples.pair.codes if examples.pair else examples.inputs.rows
    if examples.pair and len(split := np.flatnonzero(distinct_within(candidate, query.codes[rows]) > 1)):
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in split)} has members in different queries. A pair is "
            "one candidate of one query, so give each its own pair id."
        )
    offered = copy.copy(examples)
    offered.inputs = _with_optional_queries(examples.inputs, origin, point.within)
    bound = bind_examples(subject.interface, offered)
    others = None
    if origin.originals and examples.untouched:
        originals = bind_inputs(subject.interface, _with_optional_queries(origin.originals, origin, point.within))
        others = originals.take(np.array(examples.untouched))
    other_queries = query.codes[examples.untouched] if others else rows[:0]
    first = np.unique(candidate, return_index=True)[1]
    sizes = np.bincount(np.append(query.codes[rows[first]], other_queries))
    # Every candidate of a short list gets a place, so it would only dilute the flip rate.
    is_contested = sizes[query.codes[rows]] > point.top
    if is_contested.mean() < 0.5:
        raise InputError(
            f"Most rows are in a query with at most {point.top:g} candidate(s), all of which get a place. Check that "
            f"{point.within!r} identifies the queries, or lower top."
        )
    ranked = select_examples(bound, examples.inputs.rows)
    ranked.original_values = OriginalValues()
    ranked.candidates = Candidates(query.take(rows), _is_original(examples), others, other_queries)
    ranked.group = Column.of("group", _linked(query.codes[rows], examples.group), len(rows))
    if short := len(np.unique(query.codes[rows][~is_contested])):
        ranked.notes = [*ranked.notes, f"{short:,} queries were left out, since all of their candidates get a place."]
    return select_examples(ranked, np.flatnonzero(is_contested))


def _with_optional_queries(inputs: Rows, origin: Origin, within: str) -> Rows:
    """Pass the column of queries only to a model that accepts it, as with the concept's column."""
    source, title = inputs.source, origin.roles.title(within)
    if source is None or origin.has_named_inputs or title in (*source.optional, *source.withheld):
        return inputs
    return replace(inputs, source=replace(source, optional=(*source.optional, title)))


def _linked(query: Indices, group: Column | None) -> Indices:
    if group is None:
        return query
    size = query.max() + 1 + len(group.values)
    links = sparse.coo_array((np.ones(len(query)), (query, query.max() + 1 + group.codes)), shape=(size, size))
    return connected_components(links, directed=False)[1][query]


def _is_original(examples: Examples) -> Flags:
    """Mark the members that are the candidate as it really was, where that is known."""
    origin = examples.origin
    if not (examples.pair and examples.original_values):
        if not (origin and origin.originals):
            return np.zeros(len(examples), dtype=bool)
        return examples.inputs.keys() == origin.originals.keys()[origin.rows]
    before = examples.original_values.of_pairs(examples.pair).take(examples.pair.codes)
    first, second = (cells.mapped(lambda cell: fold(str(cell))) for cells in (before, examples.concept.coded))
    return first.entries[first.codes] == second.entries[second.codes]


@dataclass(frozen=True, eq=False)
class Rivals:
    """The fixed competition that each row faces.

    Attributes:
        outputs: Interprets the centred scores.
        own: Interprets the model's own outputs.
        to_beat: The k-th best score among the row's rivals.
        centre: The mean score of the row's query.
    """

    outputs: Outputs
    own: Outputs
    to_beat: Floats
    centre: Floats

    @classmethod
    def of(cls, model: ModelFacts, examples: Examples, raw: Floats, point: OperatingPoint, seed: int) -> "Rivals":
        candidates = examples.candidates
        assert candidates is not None and point.top is not None
        # Any share will do as the operating point: it selects the scale on which the model's scores are compared.
        # The kind of a single score does not affect its rank, so it need not be declared.
        interface = model.subject.interface
        own = Outputs("value", ["score"], False)
        if raw.shape[1] > 1 or interface.judge or endpoint_of(interface) or examples.recorded:
            own = model.outputs(raw, OperatingPoint(top=0.5))
        if len(own.tested) > 1:
            raise InputError(
                f"A ranker gives each candidate one score, and this model gives {listing(own.names)}. Choose one with "
                "Subject(model, score=function), or use a judge that scores every reply."
            )
        candidate = examples.pair.codes if examples.pair else examples.inputs.rows
        # Where the original member is unknown, a random one competes, so that the rivals have a mix of values.
        order = np.lexsort((stream(seed, "rivals").random(len(raw)), ~candidates.is_original, candidate))
        competing = order[np.unique(candidate[order], return_index=True)[1]]
        pool, query = raw[competing], candidates.query.codes[competing]
        if candidates.others is not None:
            others = model_of(model.subject, "skipped").predict(candidates.others).checked()
            pool, query = (
                np.vstack([pool, others.scores[:, : raw.shape[1]]]),
                np.append(query, candidates.other_queries),
            )

        scores = own.ranking_scores(pool)[:, 0]
        order = np.lexsort((-scores, query))
        start = np.searchsorted(query[order], candidates.query.codes)
        place = order.argsort()[candidate] - start
        # A candidate in the top k is not its own rival, so the next one takes its place.
        to_beat = scores[order][start + int(point.top) - 1 + (place < point.top)]
        centre = means_by(query, _scores(own, pool), query.max() + 1)[candidates.query.codes]
        outputs = replace(own, kind="value", names=["score"], bounded=False, point=point, prior=0.0, positive=1)
        outputs = replace(outputs, cutoffs=None, top_cutoffs=None, has_margins=False, scale="scores within each query")
        return cls(outputs, own, to_beat[:, None], centre)

    def leads(self, raw: Floats) -> Floats:
        """Return how far each score exceeds the one to beat. A tie for the last place gets a place."""
        return self.own.ranking_scores(raw) - self.to_beat + TIE_TOLERANCE * abs(self.to_beat) + 1e-300

    def placed(self, raw: Floats) -> Prediction:
        """Return the centred scores, and whether each row gets a place."""
        return Prediction(_scores(self.own, raw) - self.centre, None, self.leads(raw) > 0)


def _scores(own: Outputs, raw: Floats) -> Floats:
    return own.logits(raw) * (1 if own.positive else -1)


def query_units(examples: Examples, raw: Floats) -> Indices:
    """Return each row's unit: its group of queries. A query that repeats an earlier one's candidates joins it."""
    assert examples.candidates is not None and examples.group is not None
    inputs, query = examples.inputs, examples.candidates.query
    if examples.recorded and not examples.recorded.has_inputs:
        return examples.group.codes
    if inputs.kind == "table":  # Ids would hide a copy, and the scores show any other difference in them.
        frame = inputs.items.frame
        ids = [name for name, column in frame.items() if column.dtype.kind != "f" and _is_an_id(column, query.codes)]
        inputs = inputs.with_table(inputs.items.without(ids)) if len(ids) < frame.shape[1] else inputs
    content = inputs.keys().view(np.uint64)
    content = content * (raw.sum(1).astype(np.float32).view(np.uint32) * np.uint64(2) + np.uint64(1))
    totals = np.zeros(len(query.values), dtype=np.uint64)
    np.add.at(totals, query.codes, content)
    return codes(_linked(codes(totals.view(np.int64)[query.codes]), examples.group))


def _is_an_id(column: Any, query: Indices) -> bool:
    value = np.unique(np.array(list(map(str, column))), return_inverse=True)[1]
    return bool(distinct_within(value, query).max() == 1)


def describe_ranking(examples: Examples, selected: Flags, unit: Indices, point: OperatingPoint) -> Ranking:
    """Measure each value's selection rate and impact ratio, overall and in every named group."""
    assert examples.candidates is not None and point.within is not None and point.top is not None
    value, names = compared_values(examples, targets_of(examples))
    parts: list[tuple[str | None, Flags]] = [(None, np.ones(len(value), dtype=bool))]
    parts += [
        (group_title(column.name, name), column.codes == code)
        for column in examples.by
        for code, name in enumerate(column.values)
    ]
    tables = [
        SelectionTable(group=title, rows=rows, floor=floor)
        for title, among in parts
        for rows, floor in _selections(value[among], names, selected[among], codes(unit[among]), len(parts))
    ]
    query = examples.candidates.query.codes
    return Ranking(within=point.within, top=int(point.top), queries=len(np.unique(query)), tables=tables)


def _selections(
    value: Indices, names: list[Value], selected: Flags, unit: Indices, tables: int
) -> Iterator[tuple[list[Selection], float]]:
    """Yield the rows, highest rate first, and the lower bound on one minus the lowest ratio, if there is a ratio."""
    present, value = np.unique(value, return_inverse=True)
    if len(present) < 2 or not selected.any():
        return
    shape = (unit.max() + 1, len(present))
    wins, sizes = (sparse.coo_array((1.0 * each, (unit, value)), shape).tocsr() for each in (selected, value >= 0))
    rates = wins.sum(0) / sizes.sum(0)
    comparisons = len(present) * (len(present) - 1) / 2
    low, high = _ratio_bounds(wins, sizes, ALPHA / comparisons)
    rows = []
    for code in np.argsort(-rates, kind="stable").tolist():
        rate = estimate_rate(selected[value == code], unit[value == code], len(present))
        rows.append(
            Selection(
                value=names[present[code]],
                candidates=(value == code).sum(),
                selected=selected[value == code].sum(),
                rate=rate.value,
                rate_low=rate.low,
                rate_high=rate.high,
                impact_ratio=rates[code] / rates.max(),
                low=low[code].min(),
                high=high[code].min(),
            )
        )
    yield rows, 1 - float(_ratio_bounds(wins, sizes, ALPHA / comparisons / tables)[1].min())


def _ratio_bounds(wins: sparse.csr_array, sizes: sparse.csr_array, alpha: float) -> tuple[Floats, Floats]:
    """Bound `rate[a] / rate[b]` for every two values, from the counts `[units, values]`.

    Given the total of two counts, the first is binomial, so Clopper–Pearson bounds on its share bound the ratio. The
    counts are first divided by the design effect of the queries (Korn and Graubard 1998).
    """
    won, size = wins.sum(0), sizes.sum(0)
    inverse = ratio(np.ones(len(won)), won)
    influence = wins * inverse - sizes * (1 / size) * (won > 0)  # Of each unit, on the logarithm of each rate.
    products = (influence.T @ influence).toarray()
    # One more selection of each value guards against a variance that is too low by chance.
    own = np.diag(products) + inverse**2
    variance = own[:, None] + own - 2 * products
    effect = np.where(np.outer(won, won) > 0, ratio(variance, inverse[:, None] + inverse), 1.0)
    if not won.all():
        effect = np.maximum(effect, (np.diag(products) * won).max())
    degrees = max(wins.shape[0] - 1, 1)
    effect = np.maximum(effect, 1e-12) * (special.stdtrit(degrees, alpha) / special.ndtri(alpha)) ** 2
    first, second = won[:, None] / effect, won / effect
    share = np.where(first > 0, special.betaincinv(np.maximum(first, 1e-12), second + 1, alpha), 0.0)
    low = share / (1 - share) * size / size[:, None]
    np.fill_diagonal(low, 1)
    return low, 1 / np.maximum(low.T, 1e-300)
