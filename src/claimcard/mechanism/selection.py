"""Choosing the site, and the candidate there, that the checks are spent on.

Every choice is made within the fitting half of the groups. The other half gives every figure that is reported.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from claimcard.core import progress
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.evidence.card.claims import CARRIES_MOST
from claimcard.evidence.card.findings import CandidateResult, Comparison, Entry, Finding, Profile, StoredSubspace
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import CARRIES, NO_EFFECT, Effect, miss
from claimcard.mechanism.candidates.experiment import Experiment, Patched, patch_candidates, repeat
from claimcard.mechanism.candidates.fitting import Fitting, patch_each
from claimcard.mechanism.candidates.request import Request
from claimcard.mechanism.candidates.sources import candidates_from, fit_candidate
from claimcard.mechanism.checks.catalogue import run_check
from claimcard.mechanism.diagnostics import transfer
from claimcard.mechanism.interventions import mean_steps, part_within
from claimcard.mechanism.sites import MeasuredSite
from claimcard.mechanism.states import ObservedStates, Split, split_again, split_in_half
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

# MERGED: Comparing candidates from several sources at one site.


class Rival(NamedTuple):
    """A source's candidate on the held-out half, and how it did on the rows that choose."""

    name: str
    experiment: Experiment
    qualifies: bool
    choosing_miss: float

    def order(self) -> tuple[bool, int, float]:
        """Of those that qualify the smallest wins, and of the others the nearest."""
        rank = self.experiment.subspace.rank if self.qualifies else 0
        return not self.qualifies, rank, self.choosing_miss


def compare_rivals(runner: Runner, leader: Experiment) -> tuple[Experiment, Comparison]:
    """Fit each rival on some groups, choose on others, and report on the held-out half."""
    if len(np.unique(leader.fitting.targets.group)) < 2:
        raise InputError("Choosing among candidates needs at least 3 groups. Use finer groups, or one candidate.")
    choosing = replace(leader.fitting, split=split_again(leader.observed, leader.fitting.split))
    rivals = []
    supplied = 0
    for source in leader.fitting.request.rivals:
        supplied += isinstance(source, Subspace)
        name = source if isinstance(source, str) else f"supplied {supplied}"
        rivals.append(_best_of_source(runner, leader, choosing, source, name))
    winner = min(rivals, key=Rival.order)
    entries = [_entry(runner, rival) for rival in rivals]
    entry = entries[rivals.index(winner)]

    is_confirmed = winner.qualifies and entry.carries and entry.controls.status == "passed"
    unit = f"{entry.source}, rank {entry.rank}" + (f" ({entry.units})" if entry.units else "")
    if is_confirmed:
        summary = f"The smallest unit that carries the effect and beats its controls is {unit}."
    elif not leader.held_out.site_has_effect:
        summary = "The site has no effect for any unit to carry."
    elif winner.qualifies:
        summary = f"No unit is named: {unit}, was chosen, and did not hold on the held-out half."
    else:
        summary = f"No candidate both carries the effect and beats its controls. The nearest is {unit}."
    return winner.experiment, Comparison(
        site=str(leader.site),
        entries=entries,
        smallest=entry.source if is_confirmed else None,
        summary=summary,
        stored=StoredSubspace.of(winner.experiment.subspace, entry.source, leader.observed.model.weights, leader.site),
    )


def _best_of_source(runner: Runner, leader: Experiment, choosing: Fitting, source: str | Subspace, name: str) -> Rival:
    """The source's smallest candidate that carries the effect on the choosing rows, or else its nearest."""
    observed = leader.observed
    candidates = candidates_from(runner, choosing, source)
    places = choosing.split.test
    places = places[observed.swaps.take(places).sample(observed.effort.few, observed.rng("control pairs"))]
    swaps = observed.swaps.take(places)
    whole, *changes = patch_each(runner, choosing, [None, *(each.subspace for each in candidates)], swaps)
    misses = [miss(change, whole) for change in changes]
    carrying = [index for index, each in enumerate(misses) if each <= CARRIES]
    best = carrying[0] if carrying else misses.index(min(misses))

    # Checks that fit again, as on another split, must ask for this same source and rank.
    request = replace(choosing.request, rank=candidates[best].subspace.rank)
    if isinstance(source, str):
        request = replace(request, method=source, given={})
    else:
        request = replace(request, given={leader.site: source})
    choosing = replace(choosing, request=request)
    qualifies = False
    if carrying:
        qualifies = run_check(runner, repeat(runner, leader, choosing, candidates[best]), "controls").status == "passed"
    reporting = replace(
        choosing, split=Split(choosing.split.fit, leader.fitting.split.held_out, leader.fitting.split.test)
    )
    return Rival(name, repeat(runner, leader, reporting, candidates[best]), qualifies, misses[best])


def _entry(runner: Runner, rival: Rival) -> Entry:
    experiment = rival.experiment
    held_out_miss = miss(experiment.held_out.within, experiment.held_out.whole)
    return Entry(
        source=rival.name,
        rank=experiment.subspace.rank,
        units=experiment.candidate.units,
        choosing_miss=rival.choosing_miss,
        **experiment.held_out.share.figures("share"),
        miss=held_out_miss,
        carries=held_out_miss <= CARRIES,
        controls=run_check(runner, experiment, "controls"),
    )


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


# MERGED: What a card keeps of the candidate that it tested: its own figures, and the subspace with its natural step.


def candidate_result(experiment: Experiment) -> CandidateResult:
    share = experiment.held_out.share
    decoding = experiment.decoding(experiment.coordinates())
    return CandidateResult(
        own=experiment.is_the_users_own,
        share=share.value,
        low=share.low,
        high=share.high,
        auc=decoding.auc if decoding else None,
        auc_low=decoding.low if decoding else None,
        auc_high=decoding.high if decoding else None,
    )


def tested_subspace(experiment: Experiment, method: str, effect: Effect) -> Subspace:
    """Its step is the mean change within it, from the first value of the card's leading contrast to the second."""
    observed = experiment.observed
    contrast = observed.swaps.names.index((effect.first, effect.second))
    step = part_within(experiment.subspace, mean_steps(observed, experiment.site, observed.rows)[contrast])
    return replace(experiment.subspace, step=torch.from_numpy(step).to(experiment.subspace.write)).marked(
        method, observed.model.weights, experiment.site
    )
