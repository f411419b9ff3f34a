"""A candidate subspace at a site, with the held-out examples that test it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.causal.moves import Moves
from claimcard.causal.study import Study
from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.core.stats import split_groups, stream
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import Fitter

MOST_TESTED = 256
NO_EFFECT = 1e-4


@dataclass(frozen=True, eq=False)
class Split:
    """The rows to fit on, and the moves to test on, from different groups."""

    fit: Indices
    test: Indices

    @classmethod
    def of(cls, study: Study, seed: int) -> "Split":
        rng = stream(seed, "candidate split")
        held_out = split_groups(study.targets.group, 2, rng) == 1
        return cls(np.flatnonzero(~held_out), study.moves.sample(MOST_TESTED, rng, held_out[study.moves.rows]))


class Trial:
    """What every test of a candidate is given.

    Args:
        after: The logits after each of the study's moves, made at the whole site.
        source: A subspace, or the name of the fit that makes one.
    """

    def __init__(self, study: Study, split: Split, site: Site, after: Floats, source: str | Subspace) -> None:
        self.study, self.split, self.site, self.after, self.source = study, split, site, after, source
        self.moves = study.moves.take(split.test)
        self.targets = study.targets.take(split.fit)
        self.method = source if isinstance(source, str) else "mean_shift"
        self.candidate = self.fitter.fit(source, self.targets.values) if isinstance(source, str) else source
        self.whole = self.in_sigmas(after[split.test] - study.baseline.logits[self.moves.rows])

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(self.study.states(self.site)[self.split.fit], self.targets.label)

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.study.seed, purpose)

    def in_sigmas(self, change: Floats) -> Floats:
        return change / self.study.baseline.sigma[0]

    def patch(self, subspace: Subspace, moves: Moves | None = None, dose: float | None = None) -> Edit:
        """Change the concept within a subspace."""
        return self.study.edit(self.site, self.moves if moves is None else moves, subspace, dose)

    def changes(self, runs: Sequence[Edit | Run], moves: Moves | None = None) -> Floats:
        """`[runs, moves, outputs]`, in σ."""
        return self.in_sigmas(self.study.changes(runs, (self.moves if moves is None else moves).rows))


def size(change: Floats) -> float:
    """The root mean square of the output that moved most."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float | None:
    """How much of `whole` a change reproduces: the slope of one on the other. None if there is nothing to share."""
    return float((part * whole).sum() / (whole**2).sum()) if size(whole) > NO_EFFECT else None
