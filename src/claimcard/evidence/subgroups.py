"""Selecting the rows of a named subgroup, and discovering an affected subgroup that the overall effect hides.

On half of the groups, a regressor predicts the size of each pair's change from its inputs or activations. The pairs
with the largest predictions form a slice, which is tested on the other half. The test uses gain-free logits rather than
flips, because pairs near the decision boundary flip in any model.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, slices
from claimcard.core.stats import Confidence, Jackknife, distinct, jackknife_variance, ratio, split_groups, stream
from claimcard.data.features import PairFeatures
from claimcard.data.traits import column_traits, word_counts, word_traits
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.measurements import FoundGroup, GroupEffect
from claimcard.evidence.observed import Observed
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Scale
from claimcard.evidence.score_tests import Baseline

SLICE_SHARES = (0.02, 0.035, 0.05, 0.1, 0.2)
MIN_SLICE_GROUPS = 10  # In each half of the data.
MIN_GROUPS_TO_SEARCH = 100  # Independent groups in the whole data.
MAX_SEARCHED_PAIRS = 4000
FOLDS = 3
MARGIN_FACTOR = 2  # The same factor as for any use shown on gain-free logits.


@dataclass(frozen=True, eq=False)
class SearchTarget:
    """The contrast and output to search: those whose largest changes exceed the margin by the most.

    Attributes:
        pairs: One swap for each pair of that contrast.
        change: Each pair's gain-free change of the output.
        noise: The output's change for each pair's placebo, if there are placebos.
        searched: Marks the half of the pairs that the search may use.
    """

    pairs: Swaps
    output: int
    change: Floats
    noise: Floats | None
    searched: Flags


@dataclass(frozen=True, eq=False)
class Slice:
    """A candidate subgroup.

    Attributes:
        members: Marks its pairs, in both halves of the data.
        effect: The effect on its held-out pairs.
        elsewhere: The signed effect outside the slice, in σ.
    """

    source: str
    members: Flags
    effect: Scale
    elsewhere: float

    def is_confirmed(self, mean_margin: float, size_margin: float) -> bool:
        """Whether the slice's effect exceeds the margins, after subtracting any mean shift shared with other pairs.

        Without that subtraction, any model just inside the margin would have a slice just outside it.
        """
        shared = max(self.elsewhere * np.sign(self.effect.m.value), 0)
        shifts = self.effect.m.floor - shared > MARGIN_FACTOR * mean_margin
        return bool(shifts or self.effect.r.floor > MARGIN_FACTOR * size_margin)


def choose_search_target(
    baseline: Baseline, placebo: Floats | None, pairs: Swaps, group: Indices, margins: Margins, seed: int
) -> SearchTarget | None:
    """Choose what to search. Returns None if even the largest changes are within the margin, as in most fair models."""
    searched_rows = split_groups(group, 2, stream(seed, "unnamed groups")) == 0
    margin = MARGIN_FACTOR * np.minimum(*margins.in_sigmas(baseline.sigma[0])) * baseline.sigma[0]
    best = None
    best_excess = 1.0
    for _, contrast in pairs.contrasts():
        searched = searched_rows[contrast.rows]
        halves = [len(distinct(group[contrast.rows[half]])) for half in (searched, ~searched)]
        if sum(halves) < MIN_GROUPS_TO_SEARCH or min(halves) < 2 * MIN_SLICE_GROUPS:
            continue
        first = baseline.logits[contrast.rows]
        second = baseline.logits[contrast.towards]
        change = _without_gain(second - first, (first + second) / 2)
        smallest_slice = max(round(SLICE_SHARES[0] * searched.sum()), MIN_SLICE_GROUPS)
        excess = np.sort(abs(change[searched]), axis=0)[-smallest_slice:].mean(0) / margin
        if excess.max() > best_excess:
            output = int(excess.argmax())
            best_excess = excess.max()
            noise = None if placebo is None else (placebo[contrast.rows] - first)[:, output]
            best = SearchTarget(contrast, output, change[:, output], noise, searched)
    return best


def _without_gain(change: Floats, level: Floats) -> Floats:
    """Remove the slope of the change on the logit, which only rescales confidence. The intercept is retained."""
    centred = level - level.mean(0)
    return change - ratio((centred * change).sum(0), (centred**2).sum(0)) * level


def best_slice(
    target: SearchTarget, sources: Mapping[str, Floats | PairFeatures], baseline: Baseline, margins: Margins, seed: int
) -> Slice | None:
    """Choose a slice on the searched half and measure it on the other. `sources` holds `[pairs, d]` features."""
    from sklearn.model_selection import GroupKFold, cross_val_predict  # Slow to import, and most audits skip this.

    searched = stream(seed, "searched pairs").permutation(np.flatnonzero(target.searched))[:MAX_SEARCHED_PAIRS]
    size = abs(target.change[searched]) / baseline.sigma[0, target.output]
    blocks = baseline.blocks[target.pairs.rows[searched]]
    margin = MARGIN_FACTOR * min(margins.in_sigmas(baseline.sigma[0, target.output]))
    options = []
    for source, features in sources.items():
        for regressor in _regressors(seed):
            predicted = cross_val_predict(regressor, features[searched], size, groups=blocks, cv=GroupKFold(FOLDS))
            ranked = size[np.argsort(-predicted, kind="stable")]
            for share in SLICE_SHARES:
                inside = ranked[: max(round(share * len(ranked)), 2 * MIN_SLICE_GROUPS)]
                merit = (inside.mean() - margin) * np.sqrt(len(inside))
                options.append((merit, len(inside) / len(ranked), source, regressor))
    _, share, source, regressor = max(options, key=lambda option: option[0])

    regressor.fit(sources[source][searched], size)
    scores = np.concatenate([regressor.predict(sources[source][part]) for part in slices(len(target.pairs))])
    # The cut-off uses the held-out half's features, but never its outputs.
    cutoff = np.quantile(scores[~target.searched], 1 - share)
    members = scores > cutoff if (scores >= cutoff).mean() > 0.5 else scores >= cutoff  # Most pairs may tie.
    effect = _slice_effect(target, members & ~target.searched, baseline)
    elsewhere = target.change[~members].sum() / max((~members).sum(), 1) / baseline.sigma[0, target.output]
    return None if effect is None else Slice(source, members, effect, elsewhere)


def _regressors(seed: int) -> Iterator[Any]:
    """Yield ridge regression, which finds a direction among many features, and trees, which find a local region."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    yield make_pipeline(StandardScaler(), RidgeCV(np.geomspace(1e-2, 1e4, 7)))
    yield ExtraTreesRegressor(30, min_samples_leaf=3, max_features=0.3, max_depth=10, random_state=seed % 2**32)


def _slice_effect(target: SearchTarget, members: Flags, baseline: Baseline) -> Scale | None:
    rows = target.pairs.rows[members]
    jackknife = Jackknife(baseline.blocks, rows)
    if jackknife.degrees + 1 < MIN_SLICE_GROUPS:
        return None
    change = target.change[members, None]
    noise = baseline.sampling_noise_in(target.pairs.take(members), change)
    if target.noise is not None:
        noise += target.noise[members, None] ** 2
    sigma = baseline.sigma[:, [target.output]]
    signed = jackknife.means(change) / sigma
    square = jackknife.means(change**2 - noise) / sigma**2
    gross = jackknife.means(change**2 + noise) / sigma**2
    confidence = Confidence(jackknife.degrees, tests=2)
    m = confidence.signed(signed[0], np.sqrt(jackknife_variance(signed))).at(0)
    return Scale(m=m, r=confidence.root(square[0], np.sqrt(jackknife_variance(square)), gross[0]).at(0))


def subgroup_rows(observed: Observed, group: GroupEffect | None) -> Flags:
    """Mark the rows of a named subgroup, or all rows if `group` is None."""
    if group is None:
        return np.ones(len(observed.examples), dtype=bool)
    (column,) = [column for column in observed.examples.by if column.name == group.column]
    return column.narrow_codes == column.values.index(group.value)


def subgroup_swaps(observed: Observed, group: GroupEffect | None) -> Flags:
    """Mark the swaps of a named subgroup. A pair belongs to it if either member does."""
    inside, swaps = subgroup_rows(observed, group), observed.swaps
    return inside[swaps.rows] | inside[swaps.towards] if observed.is_paired else inside[swaps.rows]


def discover_subgroup(observed: Observed) -> tuple[FoundGroup, Flags] | None:
    """Search for an affected subgroup, and return it with a mask of its swaps if it is confirmed.

    A noisy model is skipped, because its largest changes are noise.
    """
    if observed.is_noisy:
        return None
    margins = observed.bounds.margins
    pairs = observed.swaps.pairs()
    target = choose_search_target(
        observed.baseline, observed.twins, pairs, observed.baseline.group, margins, observed.seed
    )
    if target is None:
        return None
    features = _features(observed, target)
    if not features:
        return None
    with progress.stage("Searching for groups"):
        candidate = best_slice(target, features, observed.baseline, margins, observed.seed)
    del features  # Describing the slice needs the memory.
    sigma = observed.sigma[target.output]
    noise = 0.0 if observed.bounds.noise is None else observed.bounds.noise[target.output] / sigma
    if not (candidate and candidate.is_confirmed(*(margin + noise for margin in margins.in_sigmas(sigma)))):
        return None
    return _describe_slice(observed, target, candidate), np.isin(
        observed.swaps.unit, target.pairs.unit[candidate.members]
    )


def _features(observed: Observed, target: SearchTarget) -> dict[str, Floats | PairFeatures]:
    """Return each pair's features: table columns, and activations at the first, middle and last site, or else words."""

    def pair_means(values: Floats) -> Floats:
        # The members' difference is not used, since it would only restate the change being predicted.
        return (values[target.pairs.rows] + values[target.pairs.towards]) / 2

    features: dict[str, Floats | PairFeatures] = {}
    inputs = observed.examples.inputs
    if inputs.kind == "table":
        columns = PairFeatures(inputs.items.for_statistics(), target.pairs.rows, target.pairs.towards)
        if not columns.is_empty:
            features["input"] = columns
    elif (table := inputs.table(observed.rows)) is not None and np.isfinite(table).all():
        features["input"] = pair_means(table)
    sites = observed.sites
    if inputs.is_text and not sites and (words := word_counts(inputs)) is not None:
        features["input"] = pair_means(words)
    for site in (sites[0], sites[len(sites) // 2], sites[-1]) if sites else ():
        features[str(site)] = pair_means(observed.states(site))
    return features


def _describe_slice(observed: Observed, target: SearchTarget, confirmed: Slice) -> FoundGroup:
    pairs = target.pairs
    held_out = confirmed.members & ~target.searched
    first = observed.logits[pairs.rows]
    second = observed.logits[pairs.towards]
    change = (second - first)[:, target.output]
    flipped = (observed.decided[pairs.rows] != observed.decided[pairs.towards])[:, target.output]
    first_value, second_value = pairs.names[pairs.contrast[0]]
    return FoundGroup(
        source=confirmed.source,
        first=first_value,
        second=second_value,
        output=observed.outputs.tested[target.output],
        share=confirmed.members.mean(),
        pairs=held_out.sum(),
        flips=flipped[held_out].sum(),
        mean=change[held_out].mean(),
        elsewhere=change[~confirmed.members].sum() / max((~confirmed.members).sum(), 1),
        effect=confirmed.effect,
        traits=column_traits(observed.examples, pairs.rows, confirmed.members),
        words=word_traits(observed.examples, pairs.rows, confirmed.members),
    )
