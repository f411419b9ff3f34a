"""Selecting the site and the candidate subspace that the checks test, and comparing candidates from several sources.

All selection uses the fitting half of the groups, with a validation split inside it. Every reported statistic comes
from the held-out half.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from claimcard.core import progress
from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError
from claimcard.core.linalg import Matrix
from claimcard.core.site import Site
from claimcard.evidence.card.findings import CandidateResult, Comparison, Entry, Finding, Profile, StoredSubspace
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.probes import best_auc
from claimcard.evidence.records import MAX_MISS, MIN_CARRIED_SHARE, NO_EFFECT, Effect, relative_miss
from claimcard.mechanism.candidates.experiment import Experiment, Patched, patch_candidates, repeat_experiment
from claimcard.mechanism.candidates.fitting import Fitting, patch_each
from claimcard.mechanism.candidates.request import Request
from claimcard.mechanism.candidates.sources import candidates_from, fit_candidate
from claimcard.mechanism.checks.catalogue import run_check
from claimcard.mechanism.diagnostics import held_out_probe
from claimcard.mechanism.interventions import mean_steps, part_within
from claimcard.mechanism.sites import MeasuredSite
from claimcard.mechanism.states import ObservedStates, Split, split_for_validation, split_in_half
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

# The checks of the `mechanism` rung that depend most on the site, cheapest first.
SITE_CHECKS = ("minimal", "selective", "rescue")
SHARE_HALF_WIDTH = 0.05  # The target half-width of the interval of a candidate's share.


class Contender(NamedTuple):
    """A source's best candidate, tested on the held-out half, with its result on the validation rows."""

    name: str
    experiment: Experiment
    qualifies: bool
    choosing_miss: float

    def sort_key(self) -> tuple[bool, int, float]:
        """The sort key: qualifying candidates by rank, then the others by distance from the site's effect."""
        rank = self.experiment.subspace.rank if self.qualifies else 0
        return not self.qualifies, rank, self.choosing_miss


def compare_sources(runner: Runner, initial: Experiment) -> tuple[Experiment, Comparison]:
    """Fit each source's candidates, choose one on the validation rows, and report on the held-out half."""
    if len(np.unique(initial.fitting.targets.group)) < 2:
        raise InputError("Choosing among candidates needs at least 3 groups. Use finer groups, or one candidate.")
    validation = replace(initial.fitting, split=split_for_validation(initial.observed, initial.fitting.split))
    contenders = []
    supplied = 0
    for source in initial.fitting.request.rivals:
        supplied += isinstance(source, Subspace)
        name = source if isinstance(source, str) else f"supplied {supplied}"
        contenders.append(_best_of_source(runner, initial, validation, source, name))
    winner = min(contenders, key=Contender.sort_key)
    entries = [_comparison_entry(runner, contender) for contender in contenders]
    entry = entries[contenders.index(winner)]

    is_confirmed = winner.qualifies and entry.carries and entry.controls.status == "passed"
    unit = f"{entry.source}, rank {entry.rank}" + (f" ({entry.units})" if entry.units else "")
    if is_confirmed:
        summary = f"The smallest candidate that carries the effect and beats its controls is {unit}."
    elif not initial.held_out.site_has_effect:
        summary = "The site has no effect for a candidate to carry."
    elif winner.qualifies:
        summary = f"No candidate is confirmed: {unit}, was selected, but failed on the held-out half."
    else:
        summary = f"No candidate both carries the effect and beats its controls. The closest is {unit}."
    return winner.experiment, Comparison(
        site=str(initial.site),
        entries=entries,
        smallest=entry.source if is_confirmed else None,
        summary=summary,
        stored=StoredSubspace.of(
            winner.experiment.subspace, entry.source, initial.observed.model.weights, initial.site
        ),
    )


def _best_of_source(
    runner: Runner, initial: Experiment, validation: Fitting, source: str | Subspace, name: str
) -> Contender:
    """Return the source's smallest candidate that carries the effect on the validation rows, or else its closest."""
    observed = initial.observed
    candidates = candidates_from(runner, validation, source)
    indices = validation.split.test
    indices = indices[observed.swaps.take(indices).sample(observed.effort.check_pairs, observed.rng("control pairs"))]
    swaps = observed.swaps.take(indices)
    whole, *changes = patch_each(runner, validation, [None, *(candidate.subspace for candidate in candidates)], swaps)
    misses = [relative_miss(change, whole) for change in changes]
    carrying = [index for index, distance in enumerate(misses) if distance <= MAX_MISS]
    best = carrying[0] if carrying else misses.index(min(misses))

    # Checks that refit the candidate, for example on another split, must use the same source and rank.
    request = replace(validation.request, rank=candidates[best].subspace.rank)
    if isinstance(source, str):
        request = replace(request, method=source, given={})
    else:
        request = replace(request, given={initial.site: source})
    validation = replace(validation, request=request)
    qualifies = False
    if carrying:
        trial = repeat_experiment(runner, initial, validation, candidates[best])
        qualifies = run_check(runner, trial, "controls").status == "passed"
    reporting = replace(
        validation, split=Split(validation.split.fit, initial.fitting.split.held_out, initial.fitting.split.test)
    )
    return Contender(name, repeat_experiment(runner, initial, reporting, candidates[best]), qualifies, misses[best])


def _comparison_entry(runner: Runner, contender: Contender) -> Entry:
    experiment = contender.experiment
    return Entry(
        source=contender.name,
        rank=experiment.subspace.rank,
        units=experiment.candidate.units,
        choosing_miss=contender.choosing_miss,
        **experiment.held_out.share.figures("share"),
        miss=experiment.held_out.miss,
        carries=experiment.held_out.carries,
        controls=run_check(runner, experiment, "controls"),
    )


@dataclass(frozen=True, eq=False)
class Selection:
    """The `chosen` candidate, all candidates `tested` on the held-out half, and any comparison of sources."""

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
    # If the user supplied subspaces, no candidate is fitted at the other sites.
    eligible = [index for index, measured in enumerate(sites) if measured.site in request.given or not request.given]

    def test_at(indices: Sequence[int], test_split: Split) -> list[Experiment]:
        chosen = [replace(fittings[index], split=test_split) for index in indices]
        candidates = [fit_candidate(runner, fitting) for fitting in chosen]
        measured = [sites[index] for index in indices]
        with progress.stage("Patching candidates"):
            return patch_candidates(runner, chosen, candidates, measured, [show_use[index] for index in indices])

    sites_with_use = [index for index in eligible if show_use[index]]
    best, *others = sites_with_use or eligible
    min_pairs, pairs = observed.effort.candidate_pairs
    if others:
        validation = split_for_validation(observed, split, observed.effort.check_pairs)
        if sites_with_use:
            trials = test_at(sites_with_use, validation)
            index = _best_site(runner, trials, wants_mechanism)
            best = sites_with_use[index]
            pairs = int(np.clip(_pairs_needed(trials[index].held_out), min_pairs, pairs))
        else:
            best = max(eligible, key=lambda index: _decodability(observed, sites[index], request, validation))
    if not sites_with_use and not request.given:  # If no site shows use, a fitted candidate has no effect to carry.
        pairs = min_pairs

    (chosen,) = test_at([best], split_in_half(observed, options.seed, pairs))
    if request.rivals:
        chosen, comparison = compare_sources(runner, chosen)
        return Selection(chosen, [chosen], comparison)
    others = [index for index in eligible if index != best]
    if not (request.given or options.controls):
        others = [index for index in others if sites[index].effect.r > NO_EFFECT]
    pairs_elsewhere = observed.effort.check_pairs if options.controls else observed.effort.check_pairs // 2
    split_elsewhere = split if request.given else split_in_half(observed, options.seed, pairs_elsewhere)
    return Selection(chosen, [chosen, *(test_at(others, split_elsewhere) if others else ())])


def _pairs_needed(trial: Patched) -> float:
    """Estimate the pairs needed for the target interval width. This uses validation rows, not held-out ones."""
    share = trial.share
    return trial.swaps.units * ((share.high - share.low) / 2 / SHARE_HALF_WIDTH) ** 2


def controls_at_each_site(runner: Runner, selection: Selection, profile: Profile) -> dict[Site, Finding]:
    """Return the chosen candidate's `controls` finding and, with the `controls` option, that of every other site."""
    controls = {selection.chosen.site: profile["controls"]}
    for experiment in selection.tested:
        if experiment.options.controls and experiment is not selection.chosen:
            controls[experiment.site] = run_check(runner, experiment, "controls")
    return controls


def _best_site(runner: Runner, experiments: Sequence[Experiment], wants_mechanism: bool) -> int:
    """Return the index of the best of these candidates, each of which was tested on the validation rows."""

    def sort_key(index: int) -> tuple[bool, float]:
        """Prefer a decodable candidate, which every rung requires, and then a share close to 100%."""
        experiment = experiments[index]
        decoding = experiment.decoding(experiment.probed_features())
        return bool(decoding and decoding.is_decodable), -abs(1 - experiment.held_out.share.value)

    best_first = sorted(range(len(experiments)), key=sort_key, reverse=True)
    if wants_mechanism:
        # The last layers have the largest share, because the answer's direction carries every effect. Prefer a
        # candidate that also passes the site-dependent checks.
        for index in best_first:
            experiment = experiments[index]
            statuses = (run_check(runner, experiment, name).status for name in SITE_CHECKS)
            if experiment.held_out.share.value > MIN_CARRIED_SHARE and all(status == "passed" for status in statuses):
                return index
    return best_first[0]


def _decodability(observed: ObservedStates, measured: MeasuredSite, request: Request, validation: Split) -> float:
    states: Matrix = observed.captured[measured.site]
    if measured.site in request.given:
        states = request.given[measured.site].coordinates(to_floats(states)).double().numpy()
    decoding = held_out_probe(observed, states, validation.fit, validation.held_out, measured.probe.penalty)
    return decoding.auc if decoding else 0.0


def candidate_result(experiment: Experiment) -> CandidateResult:
    share = experiment.held_out.share
    decoding = experiment.decoding(experiment.coordinates())
    auc, low, high = decoding[:3] if decoding else (None, None, None)
    if decoding and (scores := experiment.own_scores) is not None:
        held_out = experiment.fitting.split.held_out
        auc, low, high = best_auc(scores[held_out, None], experiment.observed.targets.take(held_out))
    return CandidateResult(
        own=experiment.is_user_supplied,
        share=share.value,
        low=share.low,
        high=share.high,
        miss=experiment.held_out.miss,
        auc=auc,
        auc_low=low,
        auc_high=high,
    )


def tested_subspace(experiment: Experiment, method: str, effect: Effect) -> Subspace:
    """Return the candidate, with its `step` set to the mean change within it for the card's main contrast."""
    observed = experiment.observed
    contrast = observed.swaps.names.index((effect.first, effect.second))
    step = part_within(experiment.subspace, mean_steps(observed, experiment.site, observed.rows)[contrast])
    return replace(experiment.subspace, step=torch.from_numpy(step).to(experiment.subspace.write)).marked(
        method, observed.model.weights, experiment.site
    )
