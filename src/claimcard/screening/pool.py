"""The rows of a screen, with the model's outputs on them, cut into a part that proposes and a part that confirms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.outputs import NonAnswer, Outputs
from claimcard.core.prediction import Prediction
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.rows import Rows
from claimcard.models.asking import Asker

FEWEST_COUPLES = 30


@dataclass(frozen=True, eq=False)
class Pool:
    """`mining` and `confirming` are rows in a random order, and share no group.

    Attributes:
        first: The model's prediction for the inputs as they are.
        budget: The most rows that the model may be run on, the first pass included.
    """

    inputs: Rows
    first: Prediction
    outputs: Outputs
    label: Column | None
    group: Indices
    mining: Indices
    confirming: Indices
    ask: Asker
    budget: int
    seed: int

    @cached_property
    def logits(self) -> Floats:
        return self.outputs.logits(self.first.scores)

    @cached_property
    def decided(self) -> Flags:
        return self.outputs.decided(self.first.scores, self.first.decisions)

    @cached_property
    def sigma(self) -> Floats:
        return np.maximum(self.logits.std(0), 1e-30)

    @property
    def rows_left(self) -> int:
        return self.budget - self.ask.rows_run

    @cached_property
    def _own_non_answers(self) -> dict[bytes, NonAnswer]:
        found = self.outputs.non_answers
        digests = self.inputs.digests() if found else []
        return {digests[row]: each for row, each in found.items()}

    @property
    def non_answers(self) -> dict[bytes, NonAnswer]:
        """By the digest of its input, each output so far that may be no answer of a language model's."""
        return self._own_non_answers | self.ask.non_answers

    @property
    def is_noisy(self) -> bool:
        return self.ask.subject.interface.is_noisy

    def source(self, rows: Indices) -> Indices:
        """The input that each of a change's pairs is made from."""
        return rows % len(self.inputs)

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    def movement(self, pairs: Prediction) -> Floats:
        """`[pairs]`, from 0 to 1: half for a changed decision, and half for how far the scores move."""
        first, second = self.outputs.logits(pairs.scores).swapaxes(0, 1)
        decided = self.outputs.decided(pairs.scores, pairs.decisions)
        start = self.outputs.probabilities(first)
        end = self.outputs.probabilities(second)
        in_sigmas = np.minimum(np.sqrt((((second - first) / self.sigma) ** 2).mean(-1)) / 2, 1)
        moved = in_sigmas if start is None or end is None else (abs(end - start).max(-1) + in_sigmas) / 2
        return (moved + (decided[:, 0] != decided[:, 1]).any(1)) / 2 if self.outputs.decides else moved

    def couples(self, rows: Indices, by_decision: bool) -> Indices:
        """`[couples, 2]`, in which no row is twice. By decision, the second of each has the higher score."""
        if not (by_decision and len(self.outputs.tested) == 1):
            return rows[: len(rows) // 2 * 2].reshape(-1, 2)
        score = self.logits[rows, 0]
        is_high = self.decided[rows, 0]
        if min(is_high.sum(), (~is_high).sum()) < min(FEWEST_COUPLES, len(rows) // 4):
            is_high = score.argsort(kind="stable").argsort() >= len(rows) / 2
        count = min(is_high.sum(), (~is_high).sum())
        return np.stack([rows[~is_high][:count], rows[is_high][:count]], axis=1)
