"""Searching for a group that nobody named, in which the concept moves the output although the whole hides it.

On half of the groups, the size of each pair's change is predicted from its states. The pairs with the largest
predictions make a slice, and that one slice is tested on the other half. It is judged on logits with the gain taken
out: the pairs nearest the boundary flip in any model, so flips would convict every one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import Confidence, Jackknife, jackknife_variance, ratio, split_groups, stream
from claimcard.data.features import features_of
from claimcard.data.traits import column_traits, word_counts, word_traits
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.measurements import FoundGroup, GroupEffect
from claimcard.evidence.observed import Observed
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Scale
from claimcard.evidence.score_tests import Baseline

SLICE_SHARES = (0.02, 0.035, 0.05, 0.1, 0.2)
FEWEST_IN_SLICE = 10  # Groups, in each half.
FEWEST_TO_SEARCH = 100  # Groups, in all.
MOST_SEARCHED = 4000
FOLDS = 3
TIMES_THE_MARGIN = 2  # As for any use that is shown on gain-free logits.


@dataclass(frozen=True, eq=False)
class Suspect:
    """The contrast and output whose largest changes leave most room for a group.

    Attributes:
        pairs: One swap for each pair of that contrast.
        change: Each pair's change of the output, with the gain taken out.
        noise: The same for a placebo twin, if there are any.
        searched: The half that may be looked at.
    """

    pairs: Swaps
    output: int
    change: Floats
    noise: Floats | None
    searched: Flags


@dataclass(frozen=True, eq=False)
class Slice:
    """`members` marks the suspect's pairs in both halves. `effect` is from those of the held-out half alone.

    `elsewhere` is the signed effect outside the slice, in σ.
    """

    source: str
    members: Flags
    effect: Scale
    elsewhere: float

    def is_confirmed(self, mean_margin: float, size_margin: float) -> bool:
        """It must stand out by the margin. Otherwise any model just inside the margin has a slice just outside it."""
        shared = max(self.elsewhere * np.sign(self.effect.m.value), 0)
        shifts = self.effect.m.floor - shared > TIMES_THE_MARGIN * mean_margin
        return bool(shifts or self.effect.r.floor > TIMES_THE_MARGIN * size_margin)


def suspect_of(
    baseline: Baseline, twins: Floats | None, pairs: Swaps, group: Indices, margins: Margins, seed: int
) -> Suspect | None:
    """None where even the pairs that changed most would make no slice beyond the margin, as in most clean models."""
    searched_rows = split_groups(group, 2, stream(seed, "unnamed groups")) == 0
    margin = TIMES_THE_MARGIN * np.minimum(*margins.in_sigmas(baseline.sigma[0])) * baseline.sigma[0]
    best = None
    most_room = 1.0
    for items in pairs.by_contrast().values():
        contrast = pairs.take(items)
        searched = searched_rows[contrast.rows]
        halves = [len(np.unique(group[contrast.rows[half]])) for half in (searched, ~searched)]
        if sum(halves) < FEWEST_TO_SEARCH or min(halves) < 2 * FEWEST_IN_SLICE:
            continue
        first = baseline.logits[contrast.rows]
        second = baseline.logits[contrast.towards]
        change = _without_gain(second - first, (first + second) / 2)
        smallest_slice = max(round(SLICE_SHARES[0] * searched.sum()), FEWEST_IN_SLICE)
        room = np.sort(abs(change[searched]), axis=0)[-smallest_slice:].mean(0) / margin
        if room.max() > most_room:
            output = int(room.argmax())
            most_room = room.max()
            noise = None if twins is None else (twins[contrast.rows] - first)[:, output]
            best = Suspect(contrast, output, change[:, output], noise, searched)
    return best


def _without_gain(change: Floats, level: Floats) -> Floats:
    """Take out the slope of the change on the logit, which only rescales confidence. The intercept stays."""
    centred = level - level.mean(0)
    return change - ratio((centred * change).sum(0), (centred**2).sum(0)) * level


def best_slice(
    suspect: Suspect, sources: Mapping[str, Floats], baseline: Baseline, margins: Margins, seed: int
) -> Slice | None:
    """Choose a slice on the searched half, and measure it on the other. `sources` holds `[pairs, d]` features."""
    from sklearn.model_selection import GroupKFold, cross_val_predict  # Slow to import, and most audits skip this.

    searched = stream(seed, "searched pairs").permutation(np.flatnonzero(suspect.searched))[:MOST_SEARCHED]
    size = abs(suspect.change[searched]) / baseline.sigma[0, suspect.output]
    blocks = baseline.blocks[suspect.pairs.rows[searched]]
    margin = TIMES_THE_MARGIN * min(margins.in_sigmas(baseline.sigma[0, suspect.output]))
    options = []
    for source, features in sources.items():
        for predictor in _predictors(seed):
            predicted = cross_val_predict(predictor, features[searched], size, groups=blocks, cv=GroupKFold(FOLDS))
            ranked = size[np.argsort(-predicted, kind="stable")]
            for share in SLICE_SHARES:
                inside = ranked[: max(round(share * len(ranked)), 2 * FEWEST_IN_SLICE)]
                promise = (inside.mean() - margin) * np.sqrt(len(inside))
                options.append((promise, len(inside) / len(ranked), source, predictor))
    _, share, source, predictor = max(options, key=lambda option: option[0])

    scores = predictor.fit(sources[source][searched], size).predict(sources[source])
    # The cut-off looks at the held-out half's states, and never at its outputs.
    cutoff = np.quantile(scores[~suspect.searched], 1 - share)
    members = scores > cutoff if (scores >= cutoff).mean() > 0.5 else scores >= cutoff  # Most pairs may tie there.
    effect = _effect_in(suspect, members & ~suspect.searched, baseline)
    elsewhere = suspect.change[~members].sum() / max((~members).sum(), 1) / baseline.sigma[0, suspect.output]
    return None if effect is None else Slice(source, members, effect, elsewhere)


def _predictors(seed: int) -> Iterator[Any]:
    """A ridge finds a direction among many features, and trees find a corner or a cluster."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    yield make_pipeline(StandardScaler(), RidgeCV(np.geomspace(1e-2, 1e4, 7)))
    yield ExtraTreesRegressor(30, min_samples_leaf=3, max_features=0.3, max_depth=10, random_state=seed % 2**32)


def _effect_in(suspect: Suspect, members: Flags, baseline: Baseline) -> Scale | None:
    rows = suspect.pairs.rows[members]
    jackknife = Jackknife(baseline.blocks, rows)
    if jackknife.degrees + 1 < FEWEST_IN_SLICE:
        return None
    change = suspect.change[members, None]
    noise = baseline.chance_in(suspect.pairs.take(members), change)
    if suspect.noise is not None:
        noise += suspect.noise[members, None] ** 2
    sigma = baseline.sigma[:, [suspect.output]]
    signed = jackknife.means(change) / sigma
    square = jackknife.means(change**2 - noise) / sigma**2
    gross = jackknife.means(change**2 + noise) / sigma**2
    confidence = Confidence(jackknife.degrees, tests=2)
    m = confidence.signed(signed[0], np.sqrt(jackknife_variance(signed))).at(0)
    return Scale(m=m, r=confidence.root(square[0], np.sqrt(jackknife_variance(square)), gross[0]).at(0))


# MERGED: The rows of a group that the user named, and the search for a group that nobody did.


def rows_of(observed: Observed, group: GroupEffect | None) -> Flags:
    """The rows of a named group, or all of them."""
    if group is None:
        return np.ones(len(observed.rows), dtype=bool)
    (column,) = [column for column in observed.examples.by if column.name == group.column]
    return column.codes == column.values.index(group.value)


def swaps_of_group(observed: Observed, group: GroupEffect | None) -> Flags:
    """A pair is in a group if either of its members is."""
    inside, swaps = rows_of(observed, group), observed.swaps
    return inside[swaps.rows] | inside[swaps.towards] if observed.is_paired else inside[swaps.rows]


def unnamed_group(observed: Observed) -> tuple[FoundGroup, Flags] | None:
    """A group that the search confirms, and its swaps. A noisy model's largest changes are its noise."""
    if observed.is_noisy:
        return None
    margins = observed.bounds.margins
    pairs = observed.swaps.take(observed.swaps.forward)
    suspect = suspect_of(observed.baseline, observed.twins, pairs, observed.baseline.group, margins, observed.seed)
    if suspect is None:
        return None
    features = _features(observed, suspect)
    if not features:
        return None
    with progress.stage("Searching for groups"):
        found = best_slice(suspect, features, observed.baseline, margins, observed.seed)
    sigma = observed.sigma[suspect.output]
    noise = 0.0 if observed.bounds.noise is None else observed.bounds.noise[suspect.output] / sigma
    if not (found and found.is_confirmed(*(margin + noise for margin in margins.in_sigmas(sigma)))):
        return None
    return _described(observed, suspect, found), np.isin(observed.swaps.unit, suspect.pairs.unit[found.members])


def _features(observed: Observed, suspect: Suspect) -> dict[str, Floats]:
    """A table's own columns, and the states at the first, middle and last site. Without sites, a text's words."""

    def of_pairs(values: Floats) -> Floats:
        # The members' mean. Their difference would only repeat the change that is to be predicted.
        return (values[suspect.pairs.rows] + values[suspect.pairs.towards]) / 2

    features = {}
    inputs = observed.examples.inputs
    table = features_of(inputs.items.frame) if inputs.kind == "table" else inputs.table(observed.rows)
    if table is not None and np.isfinite(table).all():
        features["input"] = of_pairs(table)
    sites = observed.sites
    if inputs.is_text and not sites and (words := word_counts(inputs)) is not None:
        features["input"] = of_pairs(words)
    for site in (sites[0], sites[len(sites) // 2], sites[-1]) if sites else ():
        features[str(site)] = of_pairs(observed.states(site))
    return features


def _described(observed: Observed, suspect: Suspect, found: Slice) -> FoundGroup:
    pairs = suspect.pairs
    held_out = found.members & ~suspect.searched
    first = observed.logits[pairs.rows]
    second = observed.logits[pairs.towards]
    change = (second - first)[:, suspect.output]
    flipped = (observed.decided[pairs.rows] != observed.decided[pairs.towards])[:, suspect.output]
    first_value, second_value = pairs.names[pairs.contrast[0]]
    return FoundGroup(
        source=found.source,
        first=first_value,
        second=second_value,
        output=observed.outputs.tested[suspect.output],
        share=found.members.mean(),
        pairs=held_out.sum(),
        flips=flipped[held_out].sum(),
        mean=change[held_out].mean(),
        elsewhere=change[~found.members].sum() / max((~found.members).sum(), 1),
        effect=found.effect,
        traits=column_traits(observed.examples, pairs.rows, found.members),
        words=word_traits(observed.examples, pairs.rows, found.members),
    )
