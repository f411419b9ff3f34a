"""The rows of a group that the user named, and the search for a group that nobody did."""

import numpy as np

from claimcard.card.evidence import FoundGroup, GroupEffect
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats
from claimcard.data.features import features_of
from claimcard.data.traits import column_traits, word_counts, word_traits
from claimcard.measure.observed import Observed
from claimcard.measure.slices import Slice, Suspect, best_slice, suspect_of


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
