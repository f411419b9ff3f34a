"""Choosing the site, and the candidate there, that the checks are spent on.

Every choice is made within the fitting half of the groups. The other half gives every figure that is reported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from claimcard.auditing.rivals import compare_rivals
from claimcard.candidates.experiment import Experiment, Patched, patch_candidates
from claimcard.candidates.fitting import Fitting
from claimcard.candidates.request import Request
from claimcard.candidates.sources import fit_candidate
from claimcard.card.findings import Comparison, Finding, Profile
from claimcard.checks.catalogue import run_check
from claimcard.core import progress
from claimcard.core.site import Site
from claimcard.measure.shares import NO_EFFECT
from claimcard.measure.sites import MeasuredSite
from claimcard.measure.split import Split, split_again, split_in_half
from claimcard.measure.states import ObservedStates
from claimcard.measure.transfer import transfer
from claimcard.models.runner import Runner
from claimcard.options import AuditOptions
from claimcard.verdict.candidate import CARRIES_MOST

# The checks of `mechanism` that depend most on the site, from the cheapest up.
SITE_CHECKS = ("minimal", "selective", "rescue")
SHARE_WITHIN = 0.05


@dataclass(frozen=True, eq=False)
class Selection:
    """The `chosen` candidate, all those that were `tested` on the held-out half, and how any rivals did."""

    chosen: Experiment
    tested: list[Experiment]
    comparison: Comparison | None = None


def select(
    runner: Runner,
    observed: ObservedStates,
    sites: Sequence[MeasuredSite],
    show_use: Sequence[bool],
    request: Request,
    options: AuditOptions,
    wants_mechanism: bool = False,
) -> Selection:
    split = split_in_half(observed, options.seed)
    fittings = [Fitting(observed, measured.site, split, request, options) for measured in sites]
    # Where the user gave subspaces, no fit of ours stands in at the other sites.
    eligible = [index for index, each in enumerate(sites) if each.site in request.given or not request.given]

    def tested_at(places: Sequence[int], on: Split) -> list[Experiment]:
        chosen = [replace(fittings[place], split=on) for place in places]
        candidates = [fit_candidate(runner, fitting) for fitting in chosen]
        measured = [sites[place] for place in places]
        with progress.stage("Patching candidates"):
            return patch_candidates(runner, chosen, candidates, measured, [show_use[place] for place in places])

    using = [place for place in eligible if show_use[place]]
    best, *others = using or eligible
    least, pairs = observed.effort.tested
    if others:
        choosing = split_again(observed, split, observed.effort.few)
        if using:
            trials = tested_at(using, choosing)
            place = _best_carrier(runner, trials, wants_mechanism)
            best = using[place]
            pairs = int(np.clip(_pairs_needed(trials[place].held_out), least, pairs))
        else:
            best = max(eligible, key=lambda place: _decodability(observed, sites[place], request, choosing))
    if not using and not request.given:  # Where no site shows use, our own fit has nothing to carry.
        pairs = least

    (chosen,) = tested_at([best], split_in_half(observed, options.seed, pairs))
    if request.rivals:
        chosen, comparison = compare_rivals(runner, chosen)
        return Selection(chosen, [chosen], comparison)
    others = [place for place in eligible if place != best]
    if not (request.given or options.controls):
        others = [place for place in others if sites[place].effect.r > NO_EFFECT]
    pairs_elsewhere = observed.effort.few if options.controls else observed.effort.few // 2
    on_few = split if request.given else split_in_half(observed, options.seed, pairs_elsewhere)
    return Selection(chosen, [chosen, *(tested_at(others, on_few) if others else ())])


def _pairs_needed(trial: Patched) -> float:
    """For an interval of the wanted width. It is set by the choosing rows, so the held-out ones are looked at once."""
    share = trial.share
    return trial.swaps.units * ((share.high - share.low) / 2 / SHARE_WITHIN) ** 2


def controls_at_each_site(runner: Runner, selection: Selection, profile: Profile) -> dict[Site, Finding]:
    """The chosen candidate's controls, and with the option `controls` those of the candidate at every other site."""
    controls = {selection.chosen.site: profile["controls"]}
    for experiment in selection.tested:
        if experiment.options.controls and experiment is not selection.chosen:
            controls[experiment.site] = run_check(runner, experiment, "controls")
    return controls


def _best_carrier(runner: Runner, experiments: Sequence[Experiment], wants_mechanism: bool) -> int:
    """The place of the best of these candidates, each of which was tested on the choosing rows."""

    def merit(place: int) -> tuple[bool, float]:
        """A probe must read it, for any rung. Then the nearer to all of the effect, the better."""
        experiment = experiments[place]
        decoding = experiment.decoding(experiment.probed_features())
        return bool(decoding and decoding.is_decodable), -abs(1 - experiment.held_out.share.value)

    best_first = sorted(range(len(experiments)), key=merit, reverse=True)
    if wants_mechanism:
        # The last layers carry the most, since the answer's direction carries everything, so look further back.
        for place in best_first:
            experiment = experiments[place]
            statuses = (run_check(runner, experiment, name).status for name in SITE_CHECKS)
            if experiment.held_out.share.value > CARRIES_MOST and all(status == "passed" for status in statuses):
                return place
    return best_first[0]


def _decodability(observed: ObservedStates, measured: MeasuredSite, request: Request, choosing: Split) -> float:
    states = observed.states(measured.site)
    if measured.site in request.given:
        states = request.given[measured.site].coordinates(states).double().numpy()
    decoding = transfer(observed, states, choosing.fit, choosing.held_out, measured.probe.penalty)
    return decoding.auc if decoding else 0.0
