"""Comparing candidates from several sources at one site."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from claimcard.candidates.experiment import Experiment, repeat
from claimcard.candidates.fitting import Fitting, patch_each
from claimcard.candidates.sources import candidates_from
from claimcard.card.findings import Comparison, Entry
from claimcard.checks.catalogue import run_check
from claimcard.core.errors import InputError
from claimcard.core.stored import StoredSubspace
from claimcard.core.subspace import Subspace
from claimcard.measure.shares import CARRIES, miss
from claimcard.measure.split import Split, split_again
from claimcard.models.runner import Runner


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
