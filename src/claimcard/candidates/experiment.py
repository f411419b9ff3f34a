"""A candidate, patched on held-out examples. This is what every check is given.

Changes of the output are `[swaps, outputs]`, in σ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from claimcard.candidates.fitting import Candidate, Fitting, changes_in_sigmas
from claimcard.candidates.sources import fit_candidate
from claimcard.core.arrays import Floats, Indices
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.measure.observed import Observed, with_states
from claimcard.measure.shares import NO_EFFECT, share, size
from claimcard.measure.sites import MeasuredSite
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner

PAIRS_IN_A_SWEEP = 64


@dataclass(frozen=True, eq=False)
class Patched:
    """Some held-out swaps, and what they do when they are made at the `whole` site and `within` the candidate."""

    swaps: Swaps
    whole: Floats
    within: Floats

    def take(self, items: Indices) -> "Patched":
        return Patched(self.swaps.take(items), self.whole[items], self.within[items])

    @property
    def share(self) -> float:
        """The part of the site's effect that the candidate carries."""
        return share(self.within, self.whole)

    @property
    def site_has_effect(self) -> bool:
        return size(self.whole) > NO_EFFECT

    @property
    def candidate_has_effect(self) -> bool:
        return size(self.within) > NO_EFFECT


@dataclass(frozen=True, eq=False)
class Experiment:
    """A candidate at a site.

    Attributes:
        held_out: The swaps that test it. `few` is a smaller sample of them, for checks that make many runs.
        site_shows_use: Whether the site's own verdict is one of use.
    """

    fitting: Fitting
    candidate: Candidate
    measured: MeasuredSite
    site_shows_use: bool
    held_out: Patched

    @property
    def observed(self) -> Observed:
        return self.fitting.observed

    @property
    def site(self) -> Site:
        return self.fitting.site

    @property
    def subspace(self) -> Subspace:
        return self.candidate.subspace

    @property
    def states(self) -> Floats:
        """`[rows, d]`, for all the rows."""
        return self.observed.states(self.site)

    @property
    def few(self) -> Patched:
        return self.held_out.take(self.held_out.swaps.sample(PAIRS_IN_A_SWEEP, self.observed.rng("control pairs")))

    def later_sites(self) -> list[Site]:
        return self.observed.model.sites_after(self.site, self.observed.sites)


def patch_candidates(
    runner: Runner,
    fittings: Sequence[Fitting],
    candidates: Sequence[Candidate],
    sites: Sequence[MeasuredSite],
    show_use: Sequence[bool],
) -> list[Experiment]:
    """Patch each candidate at its site. The fittings share one split, so the patches share their passes."""
    observed = fittings[0].observed
    test = fittings[0].split.test
    swaps = observed.swaps.take(test)
    edits = [fitting.patch(swaps, each.subspace) for fitting, each in zip(fittings, candidates, strict=True)]
    changes = changes_in_sigmas(runner, observed, edits, swaps)
    experiments = []
    for index, site in enumerate(sites):
        whole = (site.after[test] - observed.logits[swaps.rows]) / observed.sigma
        held_out = Patched(swaps, whole, changes[index])
        experiments.append(Experiment(fittings[index], candidates[index], site, show_use[index], held_out))
    return experiments


def repeat(runner: Runner, experiment: Experiment, fitting: Fitting, candidate: Candidate | None = None) -> Experiment:
    """The same experiment on another split: with this candidate, or with one that is fitted anew."""
    candidate = candidate or fit_candidate(runner, fitting)
    return patch_candidates(runner, [fitting], [candidate], [experiment.measured], [experiment.site_shows_use])[0]


def fits_elsewhere(runner: Runner, experiment: Experiment, sites: Sequence[Site]) -> list[Subspace]:
    """A closed-form fit at each of some other sites, unless the user gave a subspace there."""
    fitting = experiment.fitting
    observed = with_states(runner, experiment.observed, sites)
    request = replace(fitting.request, method=fitting.request.fit)
    elsewhere = [replace(fitting, observed=observed, site=site, request=request) for site in sites]
    return [fit_candidate(runner, each).subspace for each in elsewhere]
