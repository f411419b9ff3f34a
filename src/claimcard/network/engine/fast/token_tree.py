"""A prefix tree (trie) of tokens, and the layout of its nodes in a forward pass. Nothing here runs a model.

In a causal model, a token's activations depend only on the tokens up to it. So texts with a common prefix share that
prefix's *nodes*, and each node is computed once. An edit at a token gives its text new nodes from that token on.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import minimum_filter1d

from claimcard.core.arrays import Indices

NONE = -1
MIN_LANE_GAIN = 2  # Attention from a single query has faster kernels, so longer lanes must save this factor.


@dataclass(frozen=True, eq=False)
class Texts:
    """Texts, and the node of each token. Both arrays are `[texts, width]`, and padded on the right with `NONE`."""

    tokens: Indices
    nodes: Indices

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int] | Indices], spare: int = 0) -> "Texts":
        """Return texts that have no nodes yet, with room for `spare` more tokens."""
        tokens = np.full((len(sequences), max(map(len, sequences), default=0) + spare), NONE)
        for row, sequence in zip(tokens, sequences, strict=True):
            row[: len(sequence)] = sequence
        return cls(tokens, np.full_like(tokens, NONE))

    @property
    def lengths(self) -> Indices:
        return (self.tokens != NONE).sum(1)

    def take(self, texts: Indices) -> "Texts":
        return Texts(self.tokens[texts], self.nodes[texts])

    def last_nodes(self, count: int) -> Indices:
        """Return the `[texts, count]` nodes that end each text."""
        return np.take_along_axis(self.nodes, self.lengths[:, None] + np.arange(-count, 0), 1)


@dataclass(frozen=True, eq=False)
class Growth:
    """New nodes, numbered consecutively from `first`. A node comes after all of its ancestors.

    Attributes:
        text: For each new node, the index of a text that contains it.
        position: Each new node's position in that text.
    """

    texts: Texts
    first: int
    text: Indices
    position: Indices

    def __len__(self) -> int:
        return len(self.text)

    def split(self, max_nodes: int) -> list["Growth"]:
        """Split the nodes into equal parts, which must be computed in order."""
        bounds = np.linspace(0, len(self), math.ceil(len(self) / max_nodes) + 1).astype(int).tolist()
        return [
            Growth(self.texts, self.first + start, self.text[start:stop], self.position[start:stop])
            for start, stop in pairwise(bounds)
        ]


def prefix_order(sequences: Sequence[Indices] | Indices) -> Indices:
    """Return an order in which sequences with a common prefix are adjacent."""
    return np.array(sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()), dtype=np.intp)


def common_length(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def grow(texts: Texts, starts: Indices, stops: Indices, first: int, is_unedited: bool) -> Growth:
    """Give each text new nodes at the positions from its start to its stop. Only unedited texts share nodes."""
    order = prefix_order(texts.tokens) if is_unedited else np.arange(len(starts))
    columns = np.arange(starts.min(initial=texts.tokens.shape[1]), stops.max(initial=0))
    is_wanted = (columns >= starts[order, None]) & (columns < stops[order, None])
    is_new = is_wanted.copy()
    if is_unedited:
        tokens = texts.tokens[order]
        is_common = np.logical_and.accumulate(tokens[1:] == tokens[:-1], axis=1)[:, columns]
        is_new[1:] &= ~(is_common & is_wanted[:-1])
    numbers = first + is_new.cumsum().reshape(is_new.shape) - 1
    # A token that is not new has the node of the nearest text above it.
    numbers = np.maximum.accumulate(np.where(is_new, numbers, NONE), axis=0)
    nodes = texts.nodes.copy()
    row, column = np.nonzero(is_wanted)
    nodes[order[row], columns[column]] = numbers[row, column]
    row, column = np.nonzero(is_new)
    return Growth(Texts(texts.tokens, nodes), first, order[row], columns[column])


class CommonPrefixes:
    """Finds the prefixes that several sequences share.

    Attributes:
        distinct: The number of distinct nodes in all the sequences.
    """

    def __init__(self, sequences: Sequence[Indices]) -> None:
        self._sorted = [sequences[index] for index in prefix_order(sequences)]
        self._lengths = np.array([len(sequence) for sequence in self._sorted])
        # Each sequence's common length with the one before it.
        self._common = np.array([0, *(common_length(*pair) for pair in pairwise(self._sorted))])
        self.distinct = int((self._lengths - self._common).sum())

    def choose(self, min_texts: int, max_nodes: int) -> list[Indices]:
        """Return the prefixes of at least `min_texts` sequences, or of as many more as leaves at most `max_nodes`."""
        while True:
            depths = self._depths(min_texts)
            # A node is counted at the first sequence that contains it.
            if np.maximum(depths - self._common, 0).sum() <= max_nodes:
                break
            min_texts *= 2
        return [self._sorted[index][: depths[index]] for index in np.flatnonzero(depths > self._common)]

    def _depths(self, count: int) -> Indices:
        """Return the length of the prefix that each sequence shares with all of the next `count - 1`."""
        if count == 1:
            return self._lengths - 1  # A last token is always run, to be scored.
        with_next = np.append(self._common[1:], 0)
        return minimum_filter1d(with_next, count - 1, mode="constant", origin=-((count - 1) // 2))


class KeptPrefixes:
    """Prefixes that are the first nodes of a tree, and are kept from batch to batch."""

    def __init__(self, prefixes: Sequence[Indices]) -> None:
        self._prefixes = [prefixes[index] for index in prefix_order(prefixes)]
        self._keys = [prefix.tobytes() for prefix in self._prefixes]
        texts = Texts.of(self._prefixes)
        self.growth = grow(texts, 0 * texts.lengths, texts.lengths, 0, is_unedited=True)

    def nodes_of(self, tokens: Indices) -> Indices:
        """Return the nodes of the longest prefix of `tokens` that is kept."""
        place = bisect_left(self._keys, tokens.tobytes())
        neighbours = range(max(place - 1, 0), min(place + 1, len(self._keys)))
        found = [self.growth.texts.nodes[index, : common_length(tokens, self._prefixes[index])] for index in neighbours]
        return max(found, key=len, default=tokens[:0])


@dataclass(frozen=True, eq=False)
class Lanes:
    """The layout of new nodes in one pass, whose activations are `[lanes, queries, d]`.

    The nodes fill the lanes in order, whichever texts they belong to, so only the last lane has padding. Each lane
    attends to its own list of keys: its nodes and their ancestors, which may be in other lanes or in the cache. For
    example, with `the cat sat`, `the cat ran` and `the dog ran` in two lanes:

        lane 0:  queries  the cat sat    keys  the cat sat
        lane 1:  queries  ran dog ran    keys  the cat ran dog ran

    Attributes:
        queries: `[lanes, queries]`: indices into the new nodes. Padding repeats the last node.
        keys: `[lanes, keys]`: nodes, padded with `NONE`.
        key_positions: Each key's position in its text.
    """

    queries: Indices
    keys: Indices
    key_positions: Indices

    @classmethod
    def of(cls, growth: Growth, key_cost: int, max_keys: int) -> "Lanes":
        """Choose the lanes. Fetching one key costs as much as attending to it from `key_cost` queries."""
        count = len(growth)
        depth = growth.position.mean() + 1
        keys_per_query = max((len(_needed_keys(growth, count)[0]) - depth) / count, 1)
        # A lane of q queries has about depth + q × keys_per_query keys, so this q minimises the cost of a query.
        best = min(math.ceil(math.sqrt(key_cost * depth / keys_per_query)), count)
        if (depth + (best - 1) * keys_per_query) * (key_cost / best + 1) > depth * (key_cost + 1) / MIN_LANE_GAIN:
            best = 1
        size = min(range(best, best // 2, -1), key=lambda size: -count % size)
        while True:
            lane, node, position = _needed_keys(growth, size)
            _, distinct = np.unique(lane * (growth.first + count) + node, return_index=True)
            lane, node, position = lane[distinct], node[distinct], position[distinct]
            column = np.arange(len(lane)) - np.searchsorted(lane, lane)
            if column.max() < max_keys or size == 1:
                break
            size //= 2
        keys = np.full((lane[-1] + 1, column.max() + 1), NONE)
        key_positions = np.zeros_like(keys)
        keys[lane, column] = node
        key_positions[lane, column] = position
        return cls(np.minimum(np.arange(len(keys) * size), count - 1).reshape(-1, size), keys, key_positions)

    def spread(self, width: int) -> "Lanes":
        """Return an equivalent layout, in which padding spreads the keys over more than `width` columns."""
        step = width // self.keys.shape[1] + 2
        keys = np.full((len(self.keys), step * self.keys.shape[1]), NONE)
        keys[:, ::step] = self.keys
        return Lanes(self.queries, keys, self.key_positions.repeat(step, 1))


def _needed_keys(growth: Growth, lane_size: int) -> tuple[Indices, Indices, Indices]:
    """Return the lane, node and position of each key that a lane needs. A few may be listed twice."""
    lane = np.arange(len(growth)) // lane_size
    # A lane needs each of its texts up to the last node that it holds of that text.
    is_last = np.append((np.diff(lane) != 0) | (np.diff(growth.text) != 0), True)
    lane, position = lane[is_last], growth.position[is_last]
    nodes = growth.texts.nodes[growth.text[is_last], : position.max() + 1]
    nodes[np.arange(nodes.shape[1]) > position[:, None]] = NONE
    is_needed = nodes != NONE
    is_needed[1:] &= (nodes[1:] != nodes[:-1]) | (np.diff(lane) != 0)[:, None]
    row, column = np.nonzero(is_needed)
    return lane[row], nodes[row, column], column
