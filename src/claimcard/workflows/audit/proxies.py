"""Finding the columns of a table that are proxies for the concept.

A column is equalised by permuting it over the rows, which gives it the same distribution under every concept value. A
proxy is a column that predicts the concept, and whose permutation removes part of the gap between concept values.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import Jackknife, blocks_of, codes, jackknife_variance, means_by, ratio, split_groups
from claimcard.data.columns import fold
from claimcard.data.features import numeric_values
from claimcard.data.tables import Table
from claimcard.evidence.bounds import ALPHA
from claimcard.evidence.card.tables import Interval, Proxy, ProxySearch
from claimcard.evidence.design import compared_values
from claimcard.evidence.observed import Observed, logits_on, table_of
from claimcard.evidence.probes import auc_within
from claimcard.model.protocol import OutputRunner
from claimcard.model.runner import endpoint_of
from claimcard.workflows.audit.values import scores_of

MAX_ROWS = 4000
MAX_NAMED_COLUMNS, MAX_UNNAMED_COLUMNS = 500, 32  # Many unnamed columns are an embedding, not a table.
MIN_SHARE = 0.05
FOLDS, BINS = 5, 8
CAVEAT = (
    "This describes the model, not what is fair: a column may contribute to a gap for a legitimate reason. Correlated "
    "columns divide their contribution between them, and the shares need not sum to 100%."
)


def find_proxies(runner: OutputRunner, observed: Observed, output: str) -> tuple[list[Proxy], ProxySearch | None]:
    """Rank the columns by their share of the gap. The list is empty with pairs, or if the inputs are not a table."""
    examples = observed.examples
    # A search would run a ranker without its rivals, need outputs that were not recorded, or exceed the calls shown.
    can_rerun = not (examples.candidates or examples.recorded or endpoint_of(observed.model.subject.interface))
    table = table_of(observed) if can_rerun and not observed.is_paired else None
    if table is None or not _has_features(table):
        return [], None
    tested = observed.outputs.tested.index(output)
    score = scores_of(observed, observed.logits, tested)
    concept, values = compared_values(observed.examples, observed.targets)
    value = _most_distinct_value(concept, score)
    rows = _sample_rows(observed, concept == value)
    table = table.take(rows)
    has_value = concept[rows] == value

    blocks = blocks_of(observed.targets.group[rows])
    own = Jackknife(blocks, np.flatnonzero(has_value))
    rest = Jackknife(blocks, np.flatnonzero(~has_value))
    degrees = min(own.degrees, rest.degrees)

    def gap_of(scores: Floats) -> Floats:
        """Return the gap on all the groups, followed by the gap with each group left out."""
        return (own.means(scores[has_value, None]) - rest.means(scores[~has_value, None]))[:, 0]

    before = gap_of(score[rows])
    half_width = special.stdtrit(degrees, 1 - ALPHA / (len(values) if len(values) > 2 else 1)) * _standard_error(before)
    gap = Interval(value=before[0], low=before[0] - half_width, high=before[0] + half_width)

    concept_columns = {fold(name) for name in (*observed.examples.concept_columns, observed.examples.concept.name)}
    columns = [name for name in table.frame.columns if fold(str(name)) not in concept_columns]
    quantile = special.stdtrit(degrees, 1 - ALPHA / max(len(columns), 1))
    targets = replace(observed.targets.take(rows), label=np.zeros(len(rows), dtype=np.intp))
    folds = split_groups(targets.group, FOLDS, observed.rng("proxy folds"), has_value.astype(np.intp))
    proxies = []
    failed = []
    with progress.stage("Equalising columns"):
        for name in columns if before[0] else ():
            try:
                after = gap_of(_equalised_scores(runner, observed, table, name, tested))
            except InputError:
                logits_on(runner, observed, table)  # Raises if the model also fails on the original rows.
                failed.append(name)
                continue
            auc = auc_within(_held_out_prediction(table.series(name), has_value, folds), has_value, targets)
            proxies.append(_proxy(table.title(name), before, after, auc, quantile, gap.excludes_zero))
            progress.advance(len(proxies) / len(columns))
    proxies.sort(key=lambda proxy: -proxy.share)

    notes = [CAVEAT]
    if len(columns) < table.frame.shape[1]:
        notes.append("The model also receives the concept's own column. Swap it with ColumnSwap to measure that use.")
    if failed:
        notes.append(f"{listing(failed)} could not be tested, because the model fails on the shuffled rows.")
    measure = "the mean output" if observed.outputs.kind == "value" else "the mean score"
    summary = _summary(proxies, gap, f"{measure} between {values[value]!r} and the rest")
    return proxies, ProxySearch(
        value=values[value], measure=measure, gap=gap, rows=len(rows), summary=summary, notes=notes
    )


def _proxy(
    column: str, before: Floats, after: Floats, decoding: tuple[float, float], quantile: float, has_gap: bool
) -> Proxy:
    removed = (before - after) * np.sign(before[0])
    shares = ratio(removed, abs(before))
    share = shares[0]
    half_width = quantile * _standard_error(shares)
    auc, auc_error = decoding
    predicts_concept = auc - quantile * auc_error > 0.5
    # Test the amount removed rather than its share, which also includes the noise of the whole gap.
    is_removed = removed[0] > quantile * _standard_error(removed)
    carries_gap = has_gap and is_removed and share >= MIN_SHARE
    return Proxy(
        column=column,
        share=share,
        low=max(share - half_width, 0) if is_removed else share - half_width,
        high=share + half_width,
        auc=auc,
        auc_low=max(auc - quantile * auc_error, 0),
        auc_high=min(auc + quantile * auc_error, 1),
        is_proxy=bool(predicts_concept and carries_gap),
    )


def _has_features(table: Table) -> bool:
    if table.has_names:
        return 1 < len(table.names) <= MAX_NAMED_COLUMNS
    # Unnamed integer columns may be token ids.
    return 1 < len(table.names) <= MAX_UNNAMED_COLUMNS and table.frame.dtypes.iloc[0].kind not in "iub"


def _most_distinct_value(concept: Indices, score: Floats) -> int:
    """Return the value whose mean score differs most significantly from the rest. Of two values, the lower-scoring."""
    counts = np.bincount(concept)
    means = np.bincount(concept, score) / counts
    if len(counts) == 2:
        return int(means.argmin())
    return int((abs(means - score.mean()) * np.sqrt(counts / (len(score) - counts))).argmax())


def _sample_rows(observed: Observed, has_value: Flags) -> Indices:
    """Sample at most `MAX_ROWS` rows, reserving up to half of them for the smaller side."""
    rng = observed.rng("proxy rows")
    smaller, larger = sorted((np.flatnonzero(has_value), np.flatnonzero(~has_value)), key=len)
    smaller = rng.permutation(smaller)[: MAX_ROWS // 2]
    return np.sort(np.append(smaller, rng.permutation(larger)[: MAX_ROWS - len(smaller)]))


def _equalised_scores(runner: OutputRunner, observed: Observed, table: Table, name: Hashable, tested: int) -> Floats:
    """Return each row's mean score over several permutations of one column."""
    repeats = int(np.clip(2 * MAX_ROWS // len(table), 2, 8))
    rng = observed.rng("proxy shuffles")
    donors = np.concatenate([rng.permutation(len(table)) for _ in range(repeats)])
    shuffled = table.take(np.tile(np.arange(len(table)), repeats)).with_values(name, table.cells(name)[donors])
    return scores_of(observed, logits_on(runner, observed, shuffled), tested).reshape(repeats, -1).mean(0)


def _held_out_prediction(column: Any, has_value: Flags, folds: Indices) -> Floats:
    """Return the value's rate in each row's category or bin minus its base rate, estimated from the other folds."""
    numbers = numeric_values(column)
    if numbers is None or len(np.unique(numbers)) <= BINS:
        cells = codes(np.array(list(map(str, column))))
    else:
        edges = np.nanquantile(numbers, np.linspace(0, 1, BINS + 1)[1:-1])
        cells = np.where(np.isnan(numbers), BINS, np.searchsorted(edges, numbers))
    prediction = np.zeros(len(cells))
    for fold_index in np.unique(folds):
        others = folds != fold_index
        rates = means_by(cells[others], has_value[others, None].astype(float), cells.max() + 1)[:, 0]
        prediction[~others] = np.round(rates[cells[~others]] - has_value[others].mean(), 12)
    return prediction


def _standard_error(resampled: Floats) -> float:
    return float(np.sqrt(jackknife_variance(resampled)))


def _summary(proxies: list[Proxy], gap: Interval, between: str) -> str:
    if not gap.excludes_zero:
        return f"There is no significant gap in {between}, so no column is reported as a proxy."
    described = [f"{proxy.column!r} ({proxy.share:.0%})" for proxy in proxies if proxy.is_proxy]
    if not described:
        return f"There is a gap of {abs(gap.value):.3g} in {between}, and no single column is shown to explain it."
    return (
        f"There is a gap of {abs(gap.value):.3g} in {between}. Shuffling one of these columns removes part of it: "
        f"{', '.join(described[:5])}."
    )
