"""Keeping the examples that fit a subspace apart from those that test it."""

from dataclasses import dataclass

import numpy as np

from claimcard.causal.study import Study
from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import split_groups, stream

MOST_TESTED = 256


@dataclass(frozen=True, eq=False)
class Split:
    """Rows to fit on, rows of other groups to test on, and a sample of the moves of those."""

    fit: Indices
    held_out: Indices
    test: Indices

    @classmethod
    def of(cls, study: Study, seed: int) -> "Split":
        rng = stream(seed, "candidate split")
        return cls._holding_out(study, split_groups(study.targets.group, 2, rng) == 1, rng)

    def mirrored(self, study: Study) -> "Split":
        """The same halves, with their roles exchanged."""
        return self._holding_out(study, np.isin(study.rows, self.fit), stream(study.seed, "mirrored split"))

    def inner(self, study: Study) -> "Split":
        """The fitting half, split again: two thirds of its groups to fit on, and a third to choose among the fits."""
        rng, groups = stream(study.seed, "inner split"), study.targets.group[self.fit]
        if len(np.unique(groups)) < 2:
            raise InputError("Choosing among candidates needs at least 3 groups. Use finer groups, or one candidate.")
        chooses = split_groups(groups, 3, rng) == 1
        test = study.moves.sample(MOST_TESTED, rng, np.isin(study.moves.rows, self.fit[chooses]))
        return Split(self.fit[~chooses], self.fit[chooses], test)

    @classmethod
    def _holding_out(cls, study: Study, held_out: Flags, rng: np.random.Generator) -> "Split":
        test = study.moves.sample(MOST_TESTED, rng, held_out[study.moves.rows])
        return cls(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)
