"""Cutting pairs into groups that fit a repair, groups that choose one, and groups that certify it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes, stream
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.data.units import independent_units, resampled_groups

FIT, VALIDATION, TEST = 0, 1, 2
SHARES = (0.42, 0.14, 0.44)
GUARD_SHARES = (0.0, 0.2, 0.8)  # Nothing is fitted on a guard.
KEEP_SHARES = (0.6, 0.1, 0.3)
LARGEST_CLUSTER = 0.2


@dataclass(frozen=True, eq=False)
class Division:
    """Some inputs to cut: their groups, and the share of those that each part should get."""

    inputs: Rows
    group: Indices
    shares: tuple[float, float, float]

    @classmethod
    def of(cls, examples: Examples, scores: Floats, shares: tuple[float, float, float]) -> "Division":
        """Near-duplicates, such as augmented copies of one input, stay together."""
        assert examples.pair is not None
        group = (examples.group or examples.pair).codes
        units = independent_units(examples.inputs, examples.pair.codes, group, scores)
        return cls(examples.inputs, resampled_groups(units, group, examples.inputs.rows, 0 * group), shares)


def parts_of(sets: Sequence[Division], seed: int) -> list[Indices]:
    """Each row's part, for each set. Groups that share an input, within a set or across sets, go to one part."""
    rng = stream(seed, "repair parts")
    clusters = _clusters(sets)
    part_of_cluster = np.full(max(cluster.max() for cluster in clusters) + 1, -1)
    for rows, cluster in zip(sets, clusters, strict=True):
        free = rng.permutation(np.unique(cluster[part_of_cluster[cluster] < 0]))
        places = (np.arange(len(free)) + 0.5) / max(len(free), 1)
        part_of_cluster[free] = np.searchsorted(np.cumsum(rows.shares), places).clip(max=TEST)
    return [part_of_cluster[cluster] for cluster in clusters]


def _clusters(sets: Sequence[Division]) -> list[Indices]:
    starts = np.cumsum([0, *(codes(rows.group).max() + 1 for rows in sets)])
    groups = [codes(rows.group) + start for rows, start in zip(sets, starts, strict=False)]
    group = np.concatenate(groups)
    content = codes(np.array([digest for rows in sets for digest in rows.inputs.digests()])) + starts[-1]
    links = sparse.coo_array((np.ones(len(group)), (group, content)), shape=(content.max() + 1,) * 2)
    cluster = connected_components(links, directed=False)[1][: starts[-1]]
    # In a table of few categories most rows have equals by chance. Those are separate cases, and link nothing.
    if np.bincount(cluster).max() > max(LARGEST_CLUSTER * starts[-1], len(sets)):
        return groups
    return [cluster[each] for each in groups]
