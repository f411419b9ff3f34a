"""Where candidate subspaces come from. To add a source, write its function and list it here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.evidence.records import miss
from claimcard.mechanism.candidates.fitting import Candidate, Fitting, against_refits, patch_each
from claimcard.mechanism.candidates.request import LINEAR_MODEL, VECTOR, Request
from claimcard.mechanism.sae.autoencoder import provenance_of
from claimcard.mechanism.sae.training import train_autoencoder
from claimcard.mechanism.states import SiteSetup
from claimcard.mechanism.subspace_learning import Minibatch, search_beside_controls
from claimcard.network.edits import Erase
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import loss_scores

# MERGED: Distributed alignment search: learn the subspace whose patch does what the whole site's does (Geiger et al. 2023).
# MERGED: A search can often make a subspace do anything. So the same search is run for an arbitrary aim, the opposite of the real
# MERGED: effect, and the result counts only if that one fails and the illusion test passes.


RANKS = (1, 2, 4)
ALIGNMENT_STEPS = 100
BATCH = 16


def check_pairs(setup: SiteSetup, request: Request) -> None:
    if setup.data.examples.pair is None:
        raise InputError("Alignment search needs pairs. Pass pair ids (--pair), or choose another candidate.")


def learned_subspaces(runner: Runner, fitting: Fitting) -> list[Candidate]:
    outputs = fitting.observed.outputs
    swaps = fitting.swaps()
    rng = fitting.observed.rng("search")
    ranks = [rank for rank in RANKS if rank < fitting.width and fitting.request.rank in (None, rank)]
    before, after = loss_scores(outputs, runner.run([(), (fitting.patch(swaps, None),)], swaps.rows))
    scale = (after - before).square().mean()
    if not (ranks and scale):
        return []
    opposite = 2 * before - after  # [swaps, outputs]

    def next_batch() -> Minibatch:
        items = rng.integers(len(swaps), size=BATCH)
        batch = swaps.take(items)
        return Minibatch(batch.rows, lambda subspace: (fitting.patch(batch, subspace),), after[items], opposite[items])

    def squared_error(raw: Tensor, aims: Tensor) -> Tensor:
        errors = loss_scores(outputs, raw) - aims  # [searches, swaps, outputs]
        return errors.square().mean((1, 2)).sum() / scale

    centre = fitting.states.mean(0)
    candidates = []
    for real, arbitrary in search_beside_controls(
        runner, fitting.width, ranks, next_batch, squared_error, ALIGNMENT_STEPS, rng
    ):
        subspace = Subspace(real.read, real.write, centre).marked("das")
        candidates.append(replace(against_refits(fitting, subspace, "mean_shift"), arbitrary=arbitrary))
    return candidates


# MERGED: Candidates made of a few units of a dictionary: neurons, attention heads or principal components.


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


# MERGED: A few features of the user's sparse autoencoder, or of a small one that is trained on the fitting rows.


MOST_FEATURES = 256
ACTIVE = 4
AUTOENCODER_STEPS = 1000


def check_autoencoder(setup: SiteSetup, request: Request) -> None:
    if request.autoencoder:
        for site in setup.sites:
            provenance_of(request.autoencoder).check(setup.model, site)
            request.autoencoder.encode(np.zeros(setup.model.at(site).width))


def autoencoder_features(runner: Runner, fitting: Fitting) -> list[Candidate]:
    states = fitting.states
    if not states.std(0).any():
        return []
    autoencoder = fitting.request.autoencoder
    if autoencoder is None:
        count = int(np.clip(min(4 * fitting.width, len(states) // 4), 2 * ACTIVE, MOST_FEATURES))
        autoencoder = train_autoencoder(states, count, ACTIVE, steps=AUTOENCODER_STEPS, seed=fitting.observed.seed)
    before = fitting.observed.states(fitting.site, fitting.swaps().rows)
    activation_steps = autoencoder.encode(before + fitting.steps()) - autoencoder.encode(before)
    # A feature moves the state by its change of activation times the length of its direction.
    moved = activation_steps.square().mean(0) * autoencoder.directions.square().sum(1)
    return sets_of_units(runner, fitting, autoencoder.subspace, to_floats(moved), source="features")


@dataclass(frozen=True)
class Source:
    """`find` gives candidates from the smallest up, from the fitting rows alone. `check` refuses before long work."""

    find: Callable[[Runner, Fitting], list[Candidate]]
    check: Callable[[SiteSetup, Request], None] | None = None


def closed_form(fit: str, runner: Runner, fitting: Fitting) -> list[Candidate]:
    return [against_refits(fitting, fitting.fitter().fit(fit, fitting.targets.values), fit)]


SOURCES = {
    "mean_shift": Source(partial(closed_form, "mean_shift")),
    "leace": Source(partial(closed_form, "leace")),
    "probe": Source(partial(closed_form, "probe")),
    "pca": Source(principal_components),
    "neurons": Source(neurons),
    "heads": Source(heads, check_heads),
    "features": Source(autoencoder_features, check_autoencoder),
    "das": Source(learned_subspaces, check_pairs),
}


def candidates_from(runner: Runner, fitting: Fitting, source: str | Subspace) -> Sequence[Candidate]:
    """What a source finds. Where it finds nothing, an empty subspace stands in."""
    if isinstance(source, Subspace):
        if source.origin and source.origin.method in (VECTOR, LINEAR_MODEL) and source.origin.model is None:
            # A bare direction has no centre. Erasing it should leave a typical state, so it takes the states' mean.
            source = replace(source, centre=fitting.states.mean(0))
        return [against_refits(fitting, source, fitting.request.fit)]
    empty = Subspace(*np.zeros((2, fitting.width, 0)))
    return SOURCES[source].find(runner, fitting) or [against_refits(fitting, empty, fitting.request.fit)]


def fit_candidate(runner: Runner, fitting: Fitting) -> Candidate:
    """The requested candidate at a site: the one nearest the requested rank, or else the smallest."""
    found = candidates_from(runner, fitting, fitting.request.source(fitting.site))
    return min(found, key=lambda candidate: abs(candidate.subspace.rank - (fitting.request.rank or 0)))


def check_request(setup: SiteSetup, request: Request) -> None:
    """Refuse subspaces and sources that do not fit the model or the examples."""
    erasures = [Erase(site, subspace) for site, subspace in request.given.items()]
    for rival in request.rivals:
        if isinstance(rival, Subspace):
            erasures += [Erase(site, rival) for site in request.given]
        elif check := SOURCES[rival].check:
            check(setup, request)
    setup.model.check([tuple(erasures)])
