"""A candidate subspace at a site, with the held-out examples that test it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from claimcard.auditing.levels import Level, level
from claimcard.auditing.offers import Offer, against_refits
from claimcard.auditing.plan import Plan
from claimcard.auditing.sources import all_sources
from claimcard.causal.illusion import GRADIENT_ROWS, illusion_test
from claimcard.causal.moves import Moves
from claimcard.causal.records import Illusion
from claimcard.causal.split import Split
from claimcard.causal.study import Study
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import Fitter
from claimcard.geometry.records import Decoding
from claimcard.models.defaults import sites_after
from claimcard.models.gradients import output_gradients

MOST_IN_A_SWEEP = 64


class Trial:
    """What every test of a candidate is given. Changes of the output are `[moves, outputs]`, in σ.

    Attributes:
        moves: The held-out moves.
        targets: The concept on the rows that the candidate was fitted on.
    """

    def __init__(self, study: Study, split: Split, site: Site, plan: Plan, offer: Offer | None = None) -> None:
        self.study, self.split, self.site, self.plan = study, split, site, plan
        self.moves = study.moves.take(split.test)
        self.targets = study.targets.take(split.fit)
        offers = [offer] if offer else self.offers(plan.source(site)) or [self.nothing]
        self.offer = min(offers, key=lambda found: abs(found.subspace.rank - (plan.rank or 0)))
        self.candidate = self.offer.subspace

    def offers(self, source: str | Subspace) -> list[Offer]:
        """What a source finds on the fitting rows, from the smallest up."""
        if isinstance(source, Subspace):
            return [against_refits(self, source, self.plan.fit)]
        return all_sources()[source].offers(self, source)

    @property
    def nothing(self) -> Offer:
        """What stands in where a source finds nothing."""
        return against_refits(self, Subspace(*np.zeros((2, self.states.shape[1], 0))), self.plan.fit)

    @property
    def states(self) -> Floats:
        return self.study.states(self.site)

    @property
    def fitter(self) -> Fitter:
        return self.study.fitter(self.site, self.split.fit)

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
    def site_shows_use(self) -> bool:
        """An audit sets this from the site's verdict, which also knows of use in decisions and in groups."""
        return level(self.study.site_effect(self.site), self.study.bounds.margins) is Level.USE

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
        """A closed-form fit at another site, unless the user gave a subspace there."""
        return Trial(self.study, self.split, site, replace(self.plan, method=self.plan.fit)).candidate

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

    def illusion(self, candidate: Subspace) -> Illusion:
        study, output = self.study, int((self.patched([candidate])[0] ** 2).mean(0).argmax())
        rows = self.rng("gradient rows").permutation(self.split.fit)[:GRADIENT_ROWS]
        gradients = output_gradients(study.session, self.site, rows, study.outputs.raw_weights(output))
        steps = study.steps(self.site, self.fitting_moves(512)), study.steps(self.site, self.moves)
        return illusion_test(candidate, self.patched, self.states[self.split.fit], steps, gradients)
