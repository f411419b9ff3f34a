"""Gathering the outputs of many runs, which the engine gives batch by batch and in its own order."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Indices


class ScoreTable:
    """`[runs, rows, outputs]`, filled in any order."""

    scores: Tensor

    def __init__(self, runs: int, rows: int) -> None:
        self._runs = runs
        self._rows = rows
        self._filled = 0

    def fill(self, run_indices: Sequence[int], items: Indices, scores: Tensor) -> None:
        if not self._filled:  # The first scores tell the number of outputs, and their dtype.
            self.scores = scores.new_empty(self._runs, self._rows, scores.shape[2], device="cpu")
        self.scores[np.ix_(np.array(run_indices), items)] = scores.cpu()
        self._filled += len(run_indices) * len(items)

    @property
    def share_filled(self) -> float:
        return min(self._filled / (self._runs * self._rows), 1)  # A batch that ran out of memory is filled again.
