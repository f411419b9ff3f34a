"""Which columns of a table stand in for the concept.

A column is equalised by shuffling it over the rows, which spreads it alike under every concept value. A proxy is a
column that tells the concept, and whose equalising takes away a part of the gap between the concept's values.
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
from claimcard.data.features import quantity
from claimcard.data.tables import Table
from claimcard.evidence.bounds import ALPHA
from claimcard.evidence.card.tables import Interval, Proxy, ProxySearch
from claimcard.evidence.design import compared_values
from claimcard.evidence.observed import Observed, logits_on, table_of
from claimcard.evidence.probes import auc_within
from claimcard.model.protocol import OutputRunner
from claimcard.workflows.audit.values import scores_of

MOST_ROWS = 4000
MOST_NAMED, MOST_UNNAMED = 500, 32  # Many columns without names are an embedding, and no table.
SMALLEST_SHARE = 0.05
FOLDS, BINS = 5, 8
CAVEAT = (
    "This describes the model, and not what is fair: a column may carry a gap for a sound reason. Columns that tell "
    "the same thing share their part, and the parts need not add up to the whole."
)


def find_proxies(runner: OutputRunner, observed: Observed, output: str) -> tuple[list[Proxy], ProxySearch | None]:
    """The columns, ranked. There are none with pairs, or where the inputs are no table."""
    table = None if observed.is_paired else table_of(observed)
    if table is None or not _has_features(table):
        return [], None
    tested = observed.outputs.tested.index(output)
    score = scores_of(observed, observed.logits, tested)
    concept, values = compared_values(observed.examples, observed.targets)
    value = _furthest_value(concept, score)
    rows = _sample(observed, concept == value)
    table = table.take(rows)
    is_own = concept[rows] == value

    blocks = blocks_of(observed.targets.group[rows])
    own = Jackknife(blocks, np.flatnonzero(is_own))
    rest = Jackknife(blocks, np.flatnonzero(~is_own))
    degrees = min(own.degrees, rest.degrees)

    def gap_of(scores: Floats) -> Floats:
        """With every group, and then with each left out."""
        return (own.means(scores[is_own, None]) - rest.means(scores[~is_own, None]))[:, 0]

    before = gap_of(score[rows])
    reach = special.stdtrit(degrees, 1 - ALPHA / (len(values) if len(values) > 2 else 1)) * _error(before)
    gap = Interval(value=before[0], low=before[0] - reach, high=before[0] + reach)

    concept_columns = {fold(name) for name in (*observed.examples.concept_columns, observed.examples.concept.name)}
    columns = [name for name in table.frame.columns if fold(str(name)) not in concept_columns]
    quantile = special.stdtrit(degrees, 1 - ALPHA / max(len(columns), 1))
    targets = replace(observed.targets.take(rows), label=np.zeros(len(rows), dtype=np.intp))
    folds = split_groups(targets.group, FOLDS, observed.rng("proxy folds"), is_own.astype(np.intp))
    proxies = []
    failed = []
    with progress.stage("Equalising columns"):
        for name in columns if before[0] else ():
            try:
                after = gap_of(_equalised_scores(runner, observed, table, name, tested))
            except InputError:
                logits_on(runner, observed, table)  # A model that now fails on the rows as given has broken down.
                failed.append(name)
                continue
            auc = auc_within(_held_out_guess(table.series(name), is_own, folds), is_own, targets)
            proxies.append(_proxy(table.title(name), before, after, auc, quantile, gap.excludes_zero))
            progress.advance(len(proxies) / len(columns))
    proxies.sort(key=lambda proxy: -proxy.share)

    notes = [CAVEAT]
    if len(columns) < table.frame.shape[1]:
        notes.append("The model also takes the concept's own column. Swap it with ColumnSwap to measure that use.")
    if failed:
        notes.append(f"{listing(failed)} could not be tested, since the model fails on rows where it is shuffled.")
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
    reach = quantile * _error(shares)
    auc, auc_error = decoding
    tells_concept = auc - quantile * auc_error > 0.5
    # What is removed is known far better than its share, which also carries the noise of the whole gap.
    is_removed = removed[0] > quantile * _error(removed)
    carries_gap = has_gap and is_removed and share >= SMALLEST_SHARE
    return Proxy(
        column=column,
        share=share,
        low=max(share - reach, 0) if is_removed else share - reach,
        high=share + reach,
        auc=auc,
        auc_low=max(auc - quantile * auc_error, 0),
        auc_high=min(auc + quantile * auc_error, 1),
        is_proxy=bool(tells_concept and carries_gap),
    )


def _has_features(table: Table) -> bool:
    if table.has_names:
        return 1 < len(table.names) <= MOST_NAMED
    # Whole numbers without names may be a text's tokens.
    return 1 < len(table.names) <= MOST_UNNAMED and table.frame.dtypes.iloc[0].kind not in "iub"


def _furthest_value(concept: Indices, score: Floats) -> int:
    """The value whose mean score lies most surely apart from the rest. Of two, the one with the lower."""
    counts = np.bincount(concept)
    means = np.bincount(concept, score) / counts
    if len(counts) == 2:
        return int(means.argmin())
    return int((abs(means - score.mean()) * np.sqrt(counts / (len(score) - counts))).argmax())


def _sample(observed: Observed, is_own: Flags) -> Indices:
    """At most so many rows, in which the smaller side keeps up to half of the places."""
    rng = observed.rng("proxy rows")
    smaller, larger = sorted((np.flatnonzero(is_own), np.flatnonzero(~is_own)), key=len)
    smaller = rng.permutation(smaller)[: MOST_ROWS // 2]
    return np.sort(np.append(smaller, rng.permutation(larger)[: MOST_ROWS - len(smaller)]))


def _equalised_scores(runner: OutputRunner, observed: Observed, table: Table, name: Hashable, tested: int) -> Floats:
    """Each row's mean score over several shuffles of one column."""
    repeats = int(np.clip(2 * MOST_ROWS // len(table), 2, 8))
    rng = observed.rng("proxy shuffles")
    donors = np.concatenate([rng.permutation(len(table)) for _ in range(repeats)])
    shuffled = table.take(np.tile(np.arange(len(table)), repeats)).with_values(name, table.cells(name)[donors])
    return scores_of(observed, logits_on(runner, observed, shuffled), tested).reshape(repeats, -1).mean(0)


def _held_out_guess(column: Any, is_own: Flags, folds: Indices) -> Floats:
    """How much likelier the value is in each row's category or range, as learned from the other folds."""
    numbers = quantity(column)
    if numbers is None or len(np.unique(numbers)) <= BINS:
        cells = codes(np.array(list(map(str, column))))
    else:
        edges = np.nanquantile(numbers, np.linspace(0, 1, BINS + 1)[1:-1])
        cells = np.where(np.isnan(numbers), BINS, np.searchsorted(edges, numbers))
    guess = np.zeros(len(cells))
    for part in np.unique(folds):
        others = folds != part
        rates = means_by(cells[others], is_own[others, None].astype(float), cells.max() + 1)[:, 0]
        guess[~others] = np.round(rates[cells[~others]] - is_own[others].mean(), 12)
    return guess


def _error(resampled: Floats) -> float:
    return float(np.sqrt(jackknife_variance(resampled)))


def _summary(proxies: list[Proxy], gap: Interval, between: str) -> str:
    if not gap.excludes_zero:
        return f"No gap is shown in {between}, so no column is called a proxy."
    found = [f"{proxy.column!r} ({proxy.share:.0%})" for proxy in proxies if proxy.is_proxy]
    if not found:
        return f"There is a gap of {abs(gap.value):.3g} in {between}, and no one column is shown to carry it."
    return (
        f"There is a gap of {abs(gap.value):.3g} in {between}. A part of it goes away when one of these columns is "
        f"made alike for both: {', '.join(found[:5])}."
    )
