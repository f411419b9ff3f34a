"""Candidates made of a few units of a dictionary: neurons, attention heads or principal components."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np

from claimcard.candidates.fitting import Candidate, Fitting, patch_each
from claimcard.candidates.request import Request
from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, listing
from claimcard.core.subspace import Subspace
from claimcard.measure.shares import miss
from claimcard.measure.states import SiteSetup
from claimcard.models.runner import Runner

SIZES = (1, 2, 4, 8, 16)
RANKING_PAIRS = 32
DRAWS_FOR_EACH_CONTROL = 8

# From the indices of some units to the subspace that they span.
Span = Callable[[Sequence[int]], Subspace]


def neurons(runner: Runner, fitting: Fitting) -> list[Candidate]:
    span = partial(Subspace.units, fitting.width, centre=fitting.states.mean(0))
    return sets_of_units(runner, fitting, span, moved=(fitting.steps() ** 2).mean(0), source="neurons")


def principal_components(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """Components of the states within labels."""
    fitter = fitting.fitter()
    _, _, axes = fitter.factors

    def span(units: Sequence[int]) -> Subspace:
        return Subspace(axes[:, units], axes[:, units], fitter.centre)

    moved = ((fitting.steps() @ axes) ** 2).mean(0)
    return sets_of_units(runner, fitting, span, moved, source="pca", kind="components")


def heads(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """At a site where a layer's heads lie side by side."""
    _, head_width = fitting.observed.model.heads_side_by_side(fitting.site)
    features_of_head = np.arange(fitting.width).reshape(-1, head_width)
    centre = fitting.states.mean(0)

    def span(units: Sequence[int]) -> Subspace:
        return Subspace.units(fitting.width, features_of_head[list(units)].ravel(), centre)

    moved = (fitting.steps() ** 2).mean(0)[features_of_head].sum(1)
    return sets_of_units(runner, fitting, span, moved, source="heads")


def check_heads(setup: SiteSetup, request: Request) -> None:
    places = [setup.model.heads_side_by_side(attention)[0] for attention in setup.model.attention_sites()]
    for site in setup.sites:
        if replace(site, position=None) not in places:
            raise InputError(
                f"{str(site)!r} does not hold heads side by side. Name the input of an attention's output projection, "
                f"such as --site {replace(places[-1], position=site.position)}. `claimcard scan --over heads` finds "
                "the layer."
            )


def best_neuron(runner: Runner, fitting: Fitting) -> int:
    moved = (fitting.steps() ** 2).mean(0)
    return _ranked(runner, fitting, partial(Subspace.units, fitting.width), moved, most=8)[0]


def sets_of_units(
    runner: Runner, fitting: Fitting, span: Span, moved: Floats, source: str, kind: str | None = None
) -> list[Candidate]:
    """The best 1, 2, 4, ... units. `moved` is each unit's mean square change under a swap."""
    order = _ranked(runner, fitting, span, moved, most=2 * SIZES[-1])

    wanted = fitting.options.control_count
    # Controls come from the other units that the concept moves most, which are the hardest to beat.
    others_in_order = order + [unit for unit in np.argsort(-moved, kind="stable").tolist() if unit not in order]

    def controls_for(size: int, rank: int) -> list[Subspace]:
        """Other sets of as many units, no two alike. Where the units run out, random subspaces make up the number."""
        others = others_in_order[size : size + max(2 * SIZES[-1], 2 * wanted)]
        rng = fitting.observed.rng("other units")
        controls: list[Subspace] = []
        for units in _different_sets(others, size, wanted, rng):
            if len(controls) < wanted and (subspace := _spanned(span, units)):
                controls.append(subspace)
        while len(controls) < wanted:
            controls.append(Subspace.orthogonal(rng.normal(size=(fitting.width, rank))))
        return controls

    candidates = []
    for size in SIZES:
        subspace = _spanned(span, order[:size]) if 2 * size <= len(order) else None
        if subspace:
            controls = cache(partial(controls_for, size, subspace.rank))
            against = f"other sets of {kind or source}"
            if math.comb(len(moved) - size, size) < wanted:
                against += " and random subspaces"
            candidates.append(Candidate(subspace.marked(source), controls, against, units=listing(order[:size], 4)))
    return candidates


def _different_sets(units: list[int], size: int, wanted: int, rng: np.random.Generator) -> list[list[int]]:
    """All the sets of this size if they are few, and otherwise several times as many as are wanted, at random."""
    draws = DRAWS_FOR_EACH_CONTROL * wanted
    if math.comb(len(units), size) <= draws:
        return [list(members) for members in combinations(units, size)]
    drawn = (tuple(sorted(rng.choice(units, size, replace=False).tolist())) for _ in range(draws))
    return [list(members) for members in dict.fromkeys(drawn)]


def _ranked(runner: Runner, fitting: Fitting, span: Span, moved: Floats, most: int) -> list[int]:
    """The units that the concept moves most, in order of how near each one's patch comes to the whole site's."""
    alone = {}
    for unit in np.argsort(-moved, kind="stable")[:most].tolist():
        if subspace := _spanned(span, [unit]):
            alone[unit] = subspace
    whole, *changes = patch_each(runner, fitting, [None, *alone.values()], fitting.swaps(RANKING_PAIRS))
    misses = {unit: miss(change, whole) for unit, change in zip(alone, changes, strict=True)}
    return sorted(misses, key=misses.__getitem__)


def _spanned(span: Span, units: Any) -> Subspace | None:
    try:
        return span(units)
    except InputError:  # A dictionary's features can be dead, or depend on one another.
        return None
