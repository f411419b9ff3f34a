"""The swaps of concept value that an audit tests.

With pairs, a swap gives a row its partner's input or activations (an interchange intervention). Without pairs, it
shifts the row's activations towards the mean of another value. `Swaps` represents both, so they share the statistics.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Value
from claimcard.core.stats import codes, distinct, rows_by


@dataclass(frozen=True, eq=False)
class Swaps:
    """Swaps that each move one row to another concept value. Arrays have one entry per swap.

    Attributes:
        towards: The partner's row or, without pairs, the code of the other value.
        contrast: An index into `names`, which holds each contrast's first and second value.
        forward: Whether the swap goes from the first value to the second.
        unit: The sampling unit: the pair with both of its directions or, without pairs, the row.
    """

    rows: Indices
    towards: Indices
    contrast: Indices
    forward: Flags
    unit: Indices
    names: list[tuple[Value, Value]]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def signs(self) -> Floats:
        """The signs, `[swaps, 1]`, that orient every change from the first value to the second."""
        return np.where(self.forward, 1.0, -1.0)[:, None]

    @property
    def units(self) -> int:
        """The number of pairs or, without pairs, of rows."""
        return len(distinct(self.unit))

    def take(self, items: Indices | Flags | slice) -> "Swaps":
        """Select swaps by index or by mask."""
        if isinstance(items, np.ndarray) and items.dtype == bool and items.all():
            return self
        return replace(
            self,
            rows=self.rows[items],
            towards=self.towards[items],
            contrast=self.contrast[items],
            forward=self.forward[items],
            unit=self.unit[items],
        )

    def pairs(self) -> "Swaps":
        """Return the forward swaps. If the directions alternate, the result shares this one's memory."""
        alternates = self.forward[::2].all() and not self.forward[1::2].any()
        return self.take(slice(None, None, 2) if alternates else self.forward)

    def joined(self, other: "Swaps") -> "Swaps":
        return replace(
            self,
            rows=np.append(self.rows, other.rows),
            towards=np.append(self.towards, other.towards),
            contrast=np.append(self.contrast, other.contrast),
            forward=np.append(self.forward, other.forward),
            unit=np.append(self.unit, other.unit),
        )

    def repeated(self, samples: int, rows: int, is_paired: bool) -> "Swaps":
        """Repeat the swaps for `samples` stacked copies of the `rows` rows. A swap's copies share its unit."""
        copies = self.take(np.tile(np.arange(len(self)), samples))
        offsets = np.repeat(np.arange(samples) * rows, len(self))
        return replace(copies, rows=copies.rows + offsets, towards=copies.towards + offsets * is_paired)

    def by_contrast(self) -> dict[int, Indices]:
        """Return the indices of the swaps in each non-empty contrast."""
        return rows_by(self.contrast)

    def contrasts(self) -> Iterator[tuple[int, "Swaps"]]:
        """Yield each non-empty contrast with its swaps."""
        if len(self) and not np.ptp(self.contrast):
            return iter([(int(self.contrast[0]), self)])
        return ((contrast, self.take(items)) for contrast, items in self.by_contrast().items())

    def without(self, left_out: Flags) -> "Swaps":
        """Drop the marked swaps, and any contrast that becomes empty."""
        remaining = self.take(~left_out)
        present = distinct(remaining.contrast)
        if len(present) == len(self.names):
            return remaining
        return replace(remaining, contrast=codes(remaining.contrast), names=[self.names[index] for index in present])

    def sample(self, units: int, rng: np.random.Generator, among: Flags | None = None) -> Indices:
        """Draw at most `units` units from the swaps that `among` marks, and return the indices of their swaps."""
        available = np.unique(self.unit if among is None else self.unit[among])
        drawn = rng.permutation(available)[:units]
        return np.flatnonzero(np.isin(self.unit, drawn))


def stratified_order(swaps: Swaps, group: Indices, is_paired: bool, rng: np.random.Generator) -> Indices:
    """Return each swap's rank in a random order of the units, every prefix of which is a stratified sample.

    The contrasts alternate, and within a contrast each group appears in proportion to its size. `group` is per row.
    """
    _, first_swap, unit_of_swap = np.unique(swaps.unit, return_index=True, return_inverse=True)
    contrast = swaps.contrast[first_swap] if is_paired else np.zeros_like(first_swap)
    cell = codes(contrast * (group.max() + 1) + group[swaps.rows[first_swap]])
    # Systematic sampling: a cell's units are evenly spaced in the order, from a random offset.
    position = (_ranks_within(cell, rng.random(len(cell))) + rng.random(cell.max() + 1)[cell]) / np.bincount(cell)[cell]
    order = np.lexsort((position, _ranks_within(contrast, position)))
    return order.argsort()[unit_of_swap]


def _ranks_within(sets: Indices, keys: Floats) -> Indices:
    order = np.lexsort((keys, sets))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sets[order], sets[order])
    return ranks


def paired_swaps(pair: Indices, concept: Indices, values: list[Value], numeric: bool) -> Swaps:
    """Return both swaps between every two members of a pair. A numeric concept has one contrast, lower to higher."""
    ends = _matches(pair, concept)
    names: list[tuple[Value, Value]] = [("lower", "higher")]
    contrast = np.zeros(len(ends), dtype=np.intp)
    if not numeric:
        both_values = concept[ends[:, 0]] * np.intp(len(values)) + concept[ends[:, 1]]
        contrast = codes(both_values)
        names = [(values[code // len(values)], values[code % len(values)]) for code in distinct(both_values)]

    # The two directions of a match are adjacent, with the forward one first.
    return Swaps(
        rows=ends.ravel(),
        towards=ends[:, ::-1].ravel(),
        contrast=np.repeat(contrast.astype(np.int32), 2),
        forward=np.tile([True, False], len(ends)),
        unit=np.repeat(np.arange(len(ends), dtype=np.int32), 2),
        names=names,
    )


def _matches(pair: Indices, concept: Indices) -> Indices:
    """Return every two members of each pair, `[matches, 2]`, with the lower concept value first."""
    order = np.argsort(pair * (np.intp(concept.max(initial=0)) + 1) + concept, kind="stable")
    # In sorted order, each member is matched with every later member of its pair.
    positions = np.arange(len(order))
    later = np.searchsorted(pair[order], pair[order], side="right") - positions - 1
    firsts = np.repeat(positions, later)
    steps = 1 + np.arange(len(firsts)) - np.repeat(np.cumsum(later) - later, later)
    return order[np.stack([firsts, firsts + steps], axis=1)]


def unpaired_swaps(concept: Indices, values: list[Value]) -> Swaps:
    """Return the unpaired swaps: from each row to every concept value other than its own."""
    rows, towards = np.nonzero(concept[:, None] != np.arange(len(values)))
    first, second = np.triu_indices(len(values), 1)
    contrast_between = np.zeros((len(values), len(values)), dtype=np.intp)
    contrast_between[first, second] = np.arange(len(first))
    contrast_between += contrast_between.T
    return Swaps(
        rows=rows,
        towards=towards,
        contrast=contrast_between[concept[rows], towards],
        forward=concept[rows] < towards,
        unit=rows,
        names=[(values[low], values[high]) for low, high in zip(first, second, strict=True)],
    )
