"""With many concept values, the sites follow the contrasts that matter: the largest, and those that the card speaks of.

Before a release, and without pairs, they follow as few as link every value to the others.

The swap in the input, which decides the model's verdict, is still measured for every two values.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from claimcard.auditing.total_effect import TotalEffect
from claimcard.core.record import Value
from claimcard.core.stats import distinct_within
from claimcard.measure.states import ObservedStates
from claimcard.verdict.levels import FEWEST_TO_CLEAR

MOST_IN_FULL = 3


def to_largest_contrasts(
    observed: ObservedStates, total: TotalEffect, links_every_value: bool
) -> tuple[ObservedStates, TotalEffect]:
    """The same, with only the swaps of those contrasts."""
    names = observed.swaps.names
    values = list(dict.fromkeys(value for name in names for value in name))
    if len(values) <= MOST_IN_FULL:
        return observed, total

    size = dict.fromkeys(names, 0.0)
    for contrast in total.contrasts:
        size[contrast.first, contrast.second] = max(size[contrast.first, contrast.second], contrast.r)
    kept = _linking(values, size) if links_every_value else _largest(observed, size)

    # The contrasts that the card speaks of are followed in any case.
    evidence = total.evidence
    spoken_of: list[Any] = [evidence.input_effect, evidence.decisions, evidence.found_group]
    spoken_of += [group.effect for group in evidence.named_groups]
    kept |= {frozenset((each.first, each.second)) for each in spoken_of if each}

    is_kept = np.array([frozenset(name) in kept for name in names])[observed.swaps.contrast]
    if is_kept.all():
        return observed, total
    swaps = observed.swaps.without(~is_kept)
    note = (
        f"The sites were tested on {len(swaps.names)} of the {len(names)} contrasts between values: the largest"
        f"{' that link every value' * links_every_value}. The swap in the input was measured on all of them."
    )
    narrowed = replace(
        observed,
        swaps=swaps,
        bounds=replace(observed.bounds, names=swaps.names),
        model_notes=(*observed.model_notes, note),
    )
    return narrowed, replace(total, focus=total.focus[is_kept])


def _linking(values: list[Value], size: dict[tuple[Value, Value], float]) -> set[frozenset[Value]]:
    cost = np.zeros((len(values), len(values)))
    for (first, second), r in size.items():
        cost[values.index(first), values.index(second)] = 1 / (1 + r)
    ends = zip(*minimum_spanning_tree(cost).nonzero(), strict=True)
    return {frozenset((values[first], values[second])) for first, second in ends}


def _largest(observed: ObservedStates, size: dict[tuple[Value, Value], float]) -> set[frozenset[Value]]:
    """A few, and more until they have enough pairs to clear a site."""
    swaps = observed.swaps
    pairs = dict(zip(swaps.names, distinct_within(swaps.contrast, swaps.unit), strict=True))
    kept = []
    for name in sorted(size, key=lambda name: -size[name]):
        kept.append(name)
        if len(kept) >= MOST_IN_FULL and sum(pairs[name] for name in kept) >= FEWEST_TO_CLEAR:
            break
    return set(map(frozenset, kept))
