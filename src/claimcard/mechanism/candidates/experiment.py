"""A candidate patched on held-out examples, which is the input to every check.

Output changes have shape `[swaps, outputs]`, and are in σ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from claimcard.core import linalg
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.linalg import Matrix
from claimcard.core.site import Site
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import NO_EFFECT, Share, bounded_share, carries, effect_size, relative_miss, share
from claimcard.mechanism.candidates.fitting import Candidate, Fitting, changes_in_sigmas
from claimcard.mechanism.candidates.request import LINEAR_MODEL, VECTOR
from claimcard.mechanism.candidates.sources import fit_candidate
from claimcard.mechanism.diagnostics import HeldOutProbe, held_out_probe
from claimcard.mechanism.interventions import resampled_shifts
from claimcard.mechanism.sites import MeasuredSite
from claimcard.mechanism.states import ObservedStates, with_states
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

RESAMPLES, RESAMPLED_ROWS = 24, 32
MAX_RELATIVE_ERROR = 1 / 3  # Above this relative error, an effect is too close to zero to divide by.


class ShiftError(NamedTuple):
    """Without pairs: the standard errors that result from estimating the mean shift.

    Attributes:
        whole: The error of the site's effect, relative to its size.
        share: The error of the candidate's share.
    """

    whole: float = 0.0
    share: float = 0.0


@dataclass(frozen=True, eq=False)
class Patched:
    """Held-out swaps, with their output changes when patched at the `whole` site and `within` the candidate."""

    swaps: Swaps
    groups: Indices
    whole: Floats
    within: Floats
    error: ShiftError

    def take(self, items: Indices) -> "Patched":
        return Patched(self.swaps.take(items), self.groups[items], self.whole[items], self.within[items], self.error)

    @property
    def share(self) -> Share:
        """The fraction of the site's effect that the candidate carries."""
        if not self.site_has_effect:
            return Share()
        return bounded_share(self.within, self.whole, self.groups, self.error.share)

    @property
    def miss(self) -> float:
        return relative_miss(self.within, self.whole)

    @property
    def carries(self) -> bool:
        return carries(self.share.low, self.miss)

    def share_of(self, change: Floats, reference: Floats | None = None) -> Share:
        """Return the fraction of the site's effect, or of `reference`, that a change on these swaps reproduces."""
        if self.error.whole > MAX_RELATIVE_ERROR:
            return Share()
        reference = self.whole if reference is None else reference
        # This change was not bootstrapped, so its error is treated as that of an independently estimated shift.
        scaling_error = np.sqrt(2) * self.error.whole * share(change, reference)
        return bounded_share(change, reference, self.groups, np.hypot(self.error.share, scaling_error))

    @property
    def main_output(self) -> int:
        """The index of the output that patching the candidate changes most."""
        return int((self.within**2).mean(0).argmax())

    @property
    def site_has_effect(self) -> bool:
        return effect_size(self.whole) > NO_EFFECT and self.error.whole <= MAX_RELATIVE_ERROR

    @property
    def candidate_has_effect(self) -> bool:
        return effect_size(self.within) > NO_EFFECT


@dataclass(frozen=True, eq=False)
class Experiment:
    """A candidate at a site.

    Attributes:
        held_out: The swaps that test the candidate. `few` is a subsample of them, for checks that need many runs.
        site_shows_use: Whether the site's own verdict shows use.
    """

    fitting: Fitting
    candidate: Candidate
    measured: MeasuredSite
    site_shows_use: bool
    held_out: Patched

    @property
    def observed(self) -> ObservedStates:
        return self.fitting.observed

    @property
    def options(self) -> AuditOptions:
        return self.fitting.options

    @property
    def site(self) -> Site:
        return self.fitting.site

    @property
    def subspace(self) -> Subspace:
        return self.candidate.subspace

    @property
    def is_user_supplied(self) -> bool:
        return self.site in self.fitting.request.given

    @property
    def states(self) -> Floats:
        """`[rows, d]`, for all the rows."""
        return self.observed.states(self.site)

    @property
    def check_sample(self) -> Patched:
        observed = self.observed
        return self.held_out.take(
            self.held_out.swaps.sample(observed.effort.check_pairs, observed.rng("control pairs"))
        )

    def coordinates(self) -> Floats:
        """`[rows, k]`: each row's coordinates in the candidate subspace."""
        states = linalg.placed(self.observed.captured[self.site])
        return to_floats(states @ linalg.beside(states, self.subspace.read))

    def probed_features(self) -> Matrix:
        """Return the features for the ladder's probes. A user's subspace is judged on its own coordinates only."""
        return self.coordinates() if self.is_user_supplied else self.observed.captured[self.site]

    def decoding(self, features: Matrix) -> HeldOutProbe | None:
        """Fit a probe for the concept on the fitting rows of `features`, and score it on the held-out rows."""
        split = self.fitting.split
        return held_out_probe(self.observed, features, split.fit, split.held_out, self.measured.probe.penalty)

    @property
    def own_scores(self) -> Floats | None:
        """`[rows]`: the scores of the user's probe of a binary concept. Unlike a subspace, a probe has a sign."""
        origin = self.subspace.origin
        is_probe = self.is_user_supplied and origin and origin.method in (VECTOR, LINEAR_MODEL)
        is_binary = self.subspace.rank == self.observed.targets.classes.shape[1] == 1
        return self.coordinates()[:, 0] if is_probe and is_binary else None

    def later_sites(self) -> list[Site]:
        return self.observed.model.sites_after(self.site, self.observed.sites)


def patch_candidates(
    runner: Runner,
    fittings: Sequence[Fitting],
    candidates: Sequence[Candidate],
    sites: Sequence[MeasuredSite],
    show_use: Sequence[bool],
) -> list[Experiment]:
    """Patch each candidate at its site. The fittings share one split, so the patches share forward passes."""
    observed = fittings[0].observed
    test = fittings[0].split.test
    swaps = observed.swaps.take(test)
    edits = [fitting.patch(swaps, candidate.subspace) for fitting, candidate in zip(fittings, candidates, strict=True)]
    # Without pairs, the site's shift was estimated from all the rows. It shares sampling noise with the candidate,
    # which would inflate the candidate's share, so it is re-estimated from the held-out rows alone.
    unmeasured = [index for index, site in enumerate(sites) if not (observed.is_paired and site.is_patched[test].all())]
    changes = changes_in_sigmas(
        runner, observed, [*edits, *(fittings[index].patch(swaps, None) for index in unmeasured)], swaps
    )
    within = changes[: len(edits)]
    whole = (np.stack([site.after[test] for site in sites]) - observed.logits[swaps.rows]) / observed.share_unit
    whole[unmeasured] = changes[len(edits) :]

    experiments = []
    for index, (fitting, candidate) in enumerate(zip(fittings, candidates, strict=True)):
        error = ShiftError() if observed.is_paired else _shift_error(runner, fitting, candidate.subspace, swaps)
        held_out = Patched(swaps, observed.targets.group[swaps.rows], whole[index], within[index], error)
        experiments.append(Experiment(fitting, candidate, sites[index], show_use[index], held_out))
    return experiments


def _shift_error(runner: Runner, fitting: Fitting, subspace: Subspace, swaps: Swaps) -> ShiftError:
    observed = fitting.observed
    rows = fitting.mean_shift_rows(swaps)
    if len(rows) == len(observed.rows):  # The held-out rows lack a concept value, so they cannot give a shift.
        return ShiftError(whole=np.inf)
    swaps = swaps.take(swaps.sample(RESAMPLED_ROWS, observed.rng("resampled shifts")))
    whole, within = (
        changes_in_sigmas(
            runner, observed, resampled_shifts(observed, fitting.site, swaps, rows, part, RESAMPLES), swaps
        )
        for part in (None, subspace)
    )  # Each [1 + resamples, swaps, outputs], on the same resamples.
    length = np.linalg.norm(whole[0])
    if not length:
        return ShiftError()
    whole_error = np.linalg.norm(whole[1:] - whole[0]) / np.sqrt(RESAMPLES)
    shares = np.array([share(part, reference) for part, reference in zip(within, whole, strict=True)])
    share_error = np.linalg.norm(shares[1:] - shares[0]) / np.sqrt(RESAMPLES)
    return ShiftError(float(whole_error / length), float(share_error))


def repeat_experiment(
    runner: Runner, experiment: Experiment, fitting: Fitting, candidate: Candidate | None = None
) -> Experiment:
    """Repeat the experiment on another split, with the given candidate or a newly fitted one."""
    candidate = candidate or fit_candidate(runner, fitting)
    return patch_candidates(runner, [fitting], [candidate], [experiment.measured], [experiment.site_shows_use])[0]


def fit_at_sites(runner: Runner, experiment: Experiment, sites: Sequence[Site]) -> list[Subspace]:
    """Return a closed-form fit at each of these sites, or the user's subspace where one was supplied."""
    fitting = experiment.fitting
    observed = with_states(runner, experiment.observed, sites)
    request = replace(fitting.request, method=fitting.request.fit)
    elsewhere = [replace(fitting, observed=observed, site=site, request=request) for site in sites]
    return [fit_candidate(runner, other).subspace for other in elsewhere]


def replica_figures(replicas: Mapping[str, Patched]) -> dict[str, Any]:
    """Return the values that a finding stores for named repetitions of the experiment."""
    shares = [replica.share for replica in replicas.values()]
    return {
        "names": list(replicas),
        "effects": [effect_size(replica.within) for replica in replicas.values()],
        "shares": [estimate.value for estimate in shares],
        "shares_low": [estimate.low for estimate in shares],
        "shares_high": [estimate.high for estimate in shares],
    }
