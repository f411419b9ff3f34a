"""A candidate subspace at a site, with the held-out examples that test it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.auditing.plan import Plan
from claimcard.causal.moves import Moves
from claimcard.causal.study import Study
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.core.stats import split_groups, stream
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import Fitter
from claimcard.geometry.records import Decoding
from claimcard.models.defaults import sites_after

MOST_TESTED = 256
MOST_IN_A_SWEEP = 64
NO_EFFECT = 1e-3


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

    @classmethod
    def _holding_out(cls, study: Study, held_out: Flags, rng: np.random.Generator) -> "Split":
        test = study.moves.sample(MOST_TESTED, rng, held_out[study.moves.rows])
        return cls(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)


class Trial:
    """What every test of a candidate is given. Changes of the output are `[moves, outputs]`, in σ.

    Attributes:
        moves: The held-out moves.
        targets: The concept on the rows that the candidate was fitted on.
    """

    def __init__(self, study: Study, split: Split, site: Site, plan: Plan) -> None:
        self.study, self.split, self.site, self.plan = study, split, site, plan
        self.moves = study.moves.take(split.test)
        self.targets = study.targets.take(split.fit)
        source = plan.source(site)
        self.candidate = self.fitter.fit(source, self.targets.values) if isinstance(source, str) else source

    @property
    def states(self) -> Floats:
        return self.study.states(self.site)

    @cached_property
    def fitter(self) -> Fitter:
        return Fitter(self.states[self.split.fit], self.targets.label)

    @property
    def decoding(self) -> Decoding:
        return self.study.decoding(self.site)

    @cached_property
    def whole(self) -> Floats:
        """What the moves do when they are made at the whole site."""
        if (known := self.study.known_change(self.site)) is None:
            return self.changes([self.patch(None)])[0]
        return (known.after[self.split.test] - self.study.baseline.logits[self.moves.rows]) / self.sigma

    @cached_property
    def carried(self) -> Floats:
        """What they do when they are made within the candidate."""
        return self.changes([self.patch(self.candidate)])[0]

    @cached_property
    def few(self) -> Indices:
        """The places of a smaller sample of the moves, for tests that make many runs."""
        return self.moves.sample(MOST_IN_A_SWEEP, self.rng("control pairs"))

    @cached_property
    def later_sites(self) -> list[Site]:
        return sites_after(self.study.session, self.site, self.study.sites)

    @property
    def sigma(self) -> Floats:
        return self.study.baseline.sigma[0]

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.study.seed, purpose)

    def fitting_moves(self, most: int) -> Moves:
        """A sample of the moves of the rows that the candidate was fitted on."""
        moves = self.study.moves
        return moves.take(moves.sample(most, self.rng("fitting moves"), np.isin(moves.rows, self.split.fit)))

    def refit(self, site: Site) -> Subspace:
        """The same kind of candidate at another site."""
        return Trial(self.study, self.split, site, self.plan).candidate

    def patch(self, subspace: Subspace | None, moves: Moves | None = None, dose: float | None = None) -> Edit:
        """Change the concept within a subspace, or at the whole site."""
        return self.study.edit(self.site, self.moves if moves is None else moves, subspace, dose)

    def changes(self, runs: Sequence[Edit | Run], moves: Moves | None = None) -> Floats:
        return self.study.changes(runs, (self.moves if moves is None else moves).rows) / self.sigma

    def patched(self, subspaces: Sequence[Subspace]) -> Floats:
        """The changes under a patch of each subspace, on the smaller sample."""
        moves = self.moves.take(self.few)
        return self.changes([self.patch(subspace, moves) for subspace in subspaces], moves)

    def part(self, steps: Floats, subspace: Subspace | None = None) -> Floats:
        """The part of some changes of state that lies in the candidate."""
        subspace = subspace or self.candidate
        return steps @ to_floats(subspace.read) @ to_floats(subspace.write).T


def size(change: Floats) -> float:
    """The root mean square of the output that moved most."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float:
    """How much of `whole` a change reproduces: the slope of one on the other. 0 if there is nothing to share."""
    return float((part * whole).sum() / (whole**2).sum()) if size(whole) > NO_EFFECT else 0.0
