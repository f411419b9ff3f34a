"""The changes of concept value that an audit tries."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Value


@dataclass(frozen=True, eq=False)
class Moves:
    """Each move takes one row to another concept value.

    Attributes:
        towards: The partner's row, or without pairs the code of the other value.
        contrast: An index into `names`, which holds each contrast's first and second value.
        forward: Whether the move goes from the first value to the second.
        unit: Shared by the two moves of a pair, which are sampled together.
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
        """`[moves, 1]`: what orients every change as from the first value to the second."""
        return np.where(self.forward, 1.0, -1.0)[:, None]

    def take(self, items: Indices) -> "Moves":
        return Moves(
            self.rows[items],
            self.towards[items],
            self.contrast[items],
            self.forward[items],
            self.unit[items],
            self.names,
        )

    def by_contrast(self) -> dict[int, Indices]:
        """The places of the moves of each contrast that has any."""
        order = np.argsort(self.contrast, kind="stable")
        present, starts = np.unique(self.contrast[order], return_index=True)
        return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))

    def without(self, left_out: Flags) -> "Moves":
        """The other moves, and only the contrasts that they hold."""
        kept = self.take(np.flatnonzero(~left_out))
        present, contrast = np.unique(kept.contrast, return_inverse=True)
        return replace(kept, contrast=contrast, names=[self.names[index] for index in present])

    def joined(self, other: "Moves") -> "Moves":
        arrays = ("rows", "towards", "contrast", "forward", "unit")
        return replace(self, **{name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in arrays})  # type: ignore[arg-type]

    def sample(self, units: int, rng: np.random.Generator, among: Flags | None = None) -> Indices:
        """The moves of at most so many units, drawn from the moves that `among` marks."""
        available = np.unique(self.unit if among is None else self.unit[among])
        return np.flatnonzero(np.isin(self.unit, rng.permutation(available)[:units]))


def swaps(pair: Indices, concept: Indices, values: list[Value], numeric: bool) -> Moves:
    """Both directions between every two members of a pair. A number has one contrast, from lower to higher."""
    order = np.lexsort((concept, pair))
    members = np.split(order, np.flatnonzero(np.diff(pair[order])) + 1)
    ends = np.array([two for rows in members for two in combinations(rows.tolist(), 2)], dtype=np.intp)
    names: list[tuple[Value, Value]] = [("lower", "higher")]
    contrast = np.zeros(len(ends), dtype=np.intp)
    if not numeric:
        found, contrast = np.unique(concept[ends[:, 0]] * len(values) + concept[ends[:, 1]], return_inverse=True)
        names = [(values[key // len(values)], values[key % len(values)]) for key in found]
    forward, unit = np.tile([True, False], len(ends)), np.repeat(np.arange(len(ends)), 2)
    return Moves(ends.ravel(), ends[:, ::-1].ravel(), np.repeat(contrast, 2), forward, unit, names)


def shifts(concept: Indices, values: list[Value]) -> Moves:
    """Every row to every other value."""
    rows, towards = np.nonzero(concept[:, None] != np.arange(len(values)))
    first, second = np.triu_indices(len(values), 1)
    number = np.zeros((len(values), len(values)), dtype=np.intp)
    number[first, second] = number[second, first] = np.arange(len(first))
    names = [(values[low], values[high]) for low, high in zip(first, second, strict=True)]
    return Moves(rows, towards, number[concept[rows], towards], concept[rows] < towards, rows, names)
