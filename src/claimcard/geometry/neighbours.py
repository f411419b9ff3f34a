"""Nearest neighbours, and how far they share a class."""

import numpy as np
from sklearn.metrics import pairwise_distances_chunked

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import codes, means_by

NEIGHBOURS = 10


def nearest(states: Floats, count: int = NEIGHBOURS, group: Indices | None = None) -> Indices:
    """`[n, count]`, in no order. Neither a row itself nor one of its group is its neighbour, so there may be fewer."""
    groups = np.arange(len(states)) if group is None else group
    largest_group = int(np.bincount(groups).max())
    count = min(count, len(states) - largest_group)
    if count < 1:
        raise InputError("All the examples are in one group, so none has a neighbour. Use finer groups, or none.")

    def closest(distances: Floats, start: int) -> Indices:
        distances[groups[start : start + len(distances), None] == groups] = np.inf
        return np.argpartition(distances, count - 1, axis=1)[:, :count].copy()

    return np.vstack(list(pairwise_distances_chunked(states, reduce_func=closest, working_memory=64)))


def purity(neighbours: Indices, classes: Indices) -> float:
    """The share of neighbours in a row's own class, with every class weighing the same."""
    shares = (classes[neighbours] == classes[:, None]).mean(1, keepdims=True)  # [n, 1]
    numbered = codes(classes)
    return float(means_by(numbered, shares, numbered.max() + 1).mean())
