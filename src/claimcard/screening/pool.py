"""The rows of a screen, with the model's outputs on them, cut into a part that proposes and a part that confirms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.outputs import NonAnswer, Outputs
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.inputs import Inputs
from claimcard.models.asking import Asker

FEWEST_COUPLES = 30


@dataclass(frozen=True, eq=False)
class Pool:
    """`mining` and `confirming` are rows in a random order, and share no group.

    Attributes:
        input_names: A table's columns, if they have names.
        budget: The most rows that the model may be run on, the first pass included.
    """

    inputs: Inputs
    input_names: list[str]
    raw: Floats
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
        return self.outputs.logits(self.raw)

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

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    def flips(self, first: Floats, second: Floats) -> Flags:
        """`[rows]`, from two sets of logits."""
        return (self.outputs.decisions(first) != self.outputs.decisions(second)).any(-1)

    def movement(self, first: Floats, second: Floats) -> Floats:
        """`[rows]`, from 0 to 1: half for a changed decision, and half for how far the scores move."""
        start = self.outputs.probabilities(first)
        end = self.outputs.probabilities(second)
        in_sigmas = np.minimum(np.sqrt((((second - first) / self.sigma) ** 2).mean(-1)) / 2, 1)
        moved = in_sigmas if start is None or end is None else (abs(end - start).max(-1) + in_sigmas) / 2
        return (moved + self.flips(first, second)) / 2 if self.outputs.decides else moved

    def couples(self, rows: Indices, by_decision: bool) -> Indices:
        """`[couples, 2]`, in which no row is twice. By decision, the second of each has the higher score."""
        if not (by_decision and len(self.outputs.tested) == 1):
            return rows[: len(rows) // 2 * 2].reshape(-1, 2)
        score = self.logits[rows, 0]
        is_high = self.outputs.decisions(self.logits[rows])[:, 0] > 0
        if min(is_high.sum(), (~is_high).sum()) < min(FEWEST_COUPLES, len(rows) // 4):
            is_high = score.argsort(kind="stable").argsort() >= len(rows) / 2
        count = min(is_high.sum(), (~is_high).sum())
        return np.stack([rows[~is_high][:count], rows[is_high][:count]], axis=1)
