"""Of very many examples, the swap in the input takes all, and the sites a sample. No states are kept for the rest."""

from dataclasses import replace

import numpy as np

from claimcard.auditing.groups import swaps_of_group, unnamed_group
from claimcard.auditing.total_effect import TotalEffect
from claimcard.core.arrays import Indices
from claimcard.core.stats import codes
from claimcard.data.examples import Examples
from claimcard.data.order import part_of
from claimcard.measure.observed import Observed
from claimcard.measure.states import ObservedStates
from claimcard.verdict.swap import decide_swap, using_group

MOST_WITH_STATES = 2**16
SAMPLED_ROWS = 2**14
LEAST_OF_A_KIND = 256


def is_large(examples: Examples) -> bool:
    return isinstance(examples, Examples) and len(examples) > MOST_WITH_STATES


def sample_for_sites(observed: Observed) -> Examples:
    """Whole pairs at random. A rare concept value, label or named group gets a fair number of its own."""
    examples = observed.examples.before_sampling or observed.examples
    count = len(examples)
    unit = examples.pair.codes if examples.pair else np.arange(count)
    rank = observed.rng("rows with states").permutation(unit.max() + 1)[unit]
    is_kept = rank < SAMPLED_ROWS * (unit.max() + 1) / count

    kinds = [observed.targets.cells[:count], *(column.codes for column in examples.by)]
    for kind in map(codes, kinds):
        is_kept[_first_of_each(kind, rank)] = True
    rows = np.flatnonzero(np.isin(unit, unit[is_kept]))
    return part_of(examples, rows)


def _first_of_each(kind: Indices, rank: Indices) -> Indices:
    order = np.lexsort((rank, kind))
    place_in_kind = np.arange(len(order)) - np.searchsorted(kind[order], kind[order])
    return order[place_in_kind < LEAST_OF_A_KIND]


def on_the_sample(total: TotalEffect, sample: ObservedStates) -> TotalEffect:
    """The evidence from all the examples, with its focus among the sample's swaps.

    A group that nobody named may show in the states alone, so unless the swap shows use, those are searched too.
    """
    evidence = total.evidence
    group = None if total.focus.all() or evidence.found_group else using_group(evidence)
    focus = swaps_of_group(sample, group)
    is_worth_a_search = evidence.found_group is not None or not decide_swap(evidence).shows_use
    if sample.is_paired and is_worth_a_search and (found := unnamed_group(sample)):
        found_group, focus = found
        evidence = evidence.model_copy(update={"found_group": evidence.found_group or found_group})
    return replace(total, evidence=evidence, focus=focus)
