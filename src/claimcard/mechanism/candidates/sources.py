"""The sources of candidate subspaces. To add a source, write its function and list it in `SOURCES`.

A candidate is a closed-form fit, a subspace learned by distributed alignment search, or a small set of units: neurons,
attention heads, principal components or sparse autoencoder features.
"""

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
from claimcard.evidence.records import relative_miss
from claimcard.mechanism.candidates.fitting import Candidate, Fitting, against_refits, patch_each
from claimcard.mechanism.candidates.request import LINEAR_MODEL, VECTOR, Request
from claimcard.mechanism.sae.autoencoder import provenance_of
from claimcard.mechanism.sae.training import train_autoencoder
from claimcard.mechanism.states import SiteSetup
from claimcard.mechanism.subspace_learning import Minibatch, search_with_controls
from claimcard.network.edits import Erase
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import loss_scores

ALIGNMENT_RANKS = (1, 2, 4)
ALIGNMENT_STEPS = 100
ALIGNMENT_BATCH_SIZE = 16

SET_SIZES = (1, 2, 4, 8, 16)
RANKING_PAIRS = 32
DRAWS_PER_CONTROL = 8

# Maps unit indices to the subspace that those units span.
Span = Callable[[Sequence[int]], Subspace]

MAX_FEATURES = 256
ACTIVE_FEATURES = 4
AUTOENCODER_STEPS = 1000


def check_pairs(setup: SiteSetup, request: Request) -> None:
    if setup.data.examples.pair is None:
        raise InputError("Alignment search needs pairs. Pass pair ids (--pair), or choose another candidate.")


def learned_subspaces(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """Learn subspaces whose patch reproduces the whole site's, by distributed alignment search (Geiger et al. 2023).

    A search can often make a subspace fit any target, so the same search is run for an arbitrary target: the opposite
    of the real effect. The result counts only if that control fails and the illusion test passes.
    """
    outputs = fitting.observed.outputs
    swaps = fitting.swaps()
    rng = fitting.observed.rng("search")
    ranks = [rank for rank in ALIGNMENT_RANKS if rank < fitting.width and fitting.request.rank in (None, rank)]
    before, after = loss_scores(outputs, runner.run([(), (fitting.patch(swaps, None),)], swaps.rows))
    scale = (after - before).square().mean()
    if not (ranks and scale):
        return []
    opposite = 2 * before - after  # [swaps, outputs]

    def next_batch() -> Minibatch:
        items = rng.integers(len(swaps), size=ALIGNMENT_BATCH_SIZE)
        batch = swaps.take(items)
        return Minibatch(batch.rows, lambda subspace: (fitting.patch(batch, subspace),), after[items], opposite[items])

    def squared_error(raw: Tensor, targets: Tensor) -> Tensor:
        errors = loss_scores(outputs, raw) - targets  # [searches, swaps, outputs]
        return errors.square().mean((1, 2)).sum() / scale

    centre = fitting.states.mean(0)
    candidates = []
    for real, arbitrary in search_with_controls(
        runner, fitting.width, ranks, next_batch, squared_error, ALIGNMENT_STEPS, rng
    ):
        subspace = Subspace(real.read, real.write, centre).marked("das")
        candidates.append(replace(against_refits(fitting, subspace, "mean_shift"), arbitrary=arbitrary))
    return candidates


def neurons(runner: Runner, fitting: Fitting) -> list[Candidate]:
    span = partial(Subspace.units, fitting.width, centre=fitting.states.mean(0))
    return sets_of_units(runner, fitting, span, variation=(fitting.steps() ** 2).mean(0), source="neurons")


def principal_components(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """Return sets of principal components of the within-label activations."""
    fitter = fitting.fitter()
    _, _, axes = fitter.factors

    def span(units: Sequence[int]) -> Subspace:
        return Subspace(axes[:, units], axes[:, units], fitter.centre)

    variation = ((fitting.steps() @ axes) ** 2).mean(0)
    return sets_of_units(runner, fitting, span, variation, source="pca", kind="components")


def heads(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """Return sets of attention heads, at a site that holds the concatenated outputs of a layer's heads."""
    _, head_width = fitting.observed.model.concatenated_heads(fitting.site)
    features_of_head = np.arange(fitting.width).reshape(-1, head_width)
    centre = fitting.states.mean(0)

    def span(units: Sequence[int]) -> Subspace:
        return Subspace.units(fitting.width, features_of_head[list(units)].ravel(), centre)

    variation = (fitting.steps() ** 2).mean(0)[features_of_head].sum(1)
    return sets_of_units(runner, fitting, span, variation, source="heads")


def check_heads(setup: SiteSetup, request: Request) -> None:
    head_sites = [setup.model.concatenated_heads(attention)[0] for attention in setup.model.attention_sites()]
    for site in setup.sites:
        if replace(site, position=None) not in head_sites:
            raise InputError(
                f"{str(site)!r} does not hold concatenated attention heads. Name the input of an attention output "
                f"projection, such as --site {replace(head_sites[-1], position=site.position)}. Use `claimcard scan "
                "--over heads` to find the layer."
            )


def best_neuron(runner: Runner, fitting: Fitting) -> int:
    variation = (fitting.steps() ** 2).mean(0)
    return _rank_units(runner, fitting, partial(Subspace.units, fitting.width), variation, max_units=8)[0]


def sets_of_units(
    runner: Runner, fitting: Fitting, span: Span, variation: Floats, source: str, kind: str | None = None
) -> list[Candidate]:
    """Return the best 1, 2, 4, ... units as candidates. `variation` is each unit's mean squared change under a swap."""
    order = _rank_units(runner, fitting, span, variation, max_units=2 * SET_SIZES[-1])

    control_count = fitting.options.control_count
    # Controls use the other units that vary most with the concept, because those are the hardest to beat.
    others_in_order = order + [unit for unit in np.argsort(-variation, kind="stable").tolist() if unit not in order]

    def controls_for(size: int, rank: int) -> list[Subspace]:
        """Return distinct sets of `size` other units, padded with random subspaces if there are too few."""
        others = others_in_order[size : size + max(2 * SET_SIZES[-1], 2 * control_count)]
        rng = fitting.observed.rng("other units")
        controls: list[Subspace] = []
        for units in _distinct_sets(others, size, control_count, rng):
            if len(controls) < control_count and (subspace := _try_span(span, units)):
                controls.append(subspace)
        while len(controls) < control_count:
            controls.append(Subspace.orthogonal(rng.normal(size=(fitting.width, rank))))
        return controls

    candidates = []
    for size in SET_SIZES:
        subspace = _try_span(span, order[:size]) if 2 * size <= len(order) else None
        if subspace:
            controls = cache(partial(controls_for, size, subspace.rank))
            against = f"other sets of {kind or source}"
            if math.comb(len(variation) - size, size) < control_count:
                against += " and random subspaces"
            candidates.append(Candidate(subspace.marked(source), controls, against, units=listing(order[:size], 4)))
    return candidates


def _distinct_sets(units: list[int], size: int, control_count: int, rng: np.random.Generator) -> list[list[int]]:
    """Return all sets of this size if there are few, and otherwise several random sets per control."""
    draws = DRAWS_PER_CONTROL * control_count
    if math.comb(len(units), size) <= draws:
        return [list(members) for members in combinations(units, size)]
    drawn = (tuple(sorted(rng.choice(units, size, replace=False).tolist())) for _ in range(draws))
    return [list(members) for members in dict.fromkeys(drawn)]


def _rank_units(runner: Runner, fitting: Fitting, span: Span, variation: Floats, max_units: int) -> list[int]:
    """Rank the units that vary most with the concept by how closely each reproduces the whole site."""
    subspaces = {}
    for unit in np.argsort(-variation, kind="stable")[:max_units].tolist():
        if subspace := _try_span(span, [unit]):
            subspaces[unit] = subspace
    whole, *changes = patch_each(runner, fitting, [None, *subspaces.values()], fitting.swaps(RANKING_PAIRS))
    misses = {unit: relative_miss(change, whole) for unit, change in zip(subspaces, changes, strict=True)}
    return sorted(misses, key=misses.__getitem__)


def _try_span(span: Span, units: Any) -> Subspace | None:
    try:
        return span(units)
    except InputError:  # Autoencoder features can be dead or linearly dependent.
        return None


def check_autoencoder(setup: SiteSetup, request: Request) -> None:
    if request.autoencoder:
        for site in setup.sites:
            provenance_of(request.autoencoder).check(setup.model, site)
            request.autoencoder.encode(np.zeros(setup.model.at(site).width))


def autoencoder_features(runner: Runner, fitting: Fitting) -> list[Candidate]:
    """Return sets of features of the user's sparse autoencoder, or of a small one trained on the fitting rows."""
    states = fitting.states
    if not states.std(0).any():
        return []
    autoencoder = fitting.request.autoencoder
    if autoencoder is None:
        count = int(np.clip(min(4 * fitting.width, len(states) // 4), 2 * ACTIVE_FEATURES, MAX_FEATURES))
        autoencoder = train_autoencoder(
            states, count, ACTIVE_FEATURES, steps=AUTOENCODER_STEPS, seed=fitting.observed.seed
        )
    before = fitting.observed.states(fitting.site, fitting.swaps().rows)
    activation_steps = autoencoder.encode(before + fitting.steps()) - autoencoder.encode(before)
    # A feature's contribution is its change in activation times the norm of its decoder direction.
    variation = activation_steps.square().mean(0) * autoencoder.directions.square().sum(1)
    return sets_of_units(runner, fitting, autoencoder.subspace, to_floats(variation), source="features")


@dataclass(frozen=True)
class Source:
    """A source of candidates.

    Attributes:
        find: Returns the candidates in order of rank, using only the fitting rows.
        check: Raises an error for an unsuitable model or examples, before any expensive work.
    """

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
    """Return a source's candidates, or one empty subspace if it finds none."""
    if isinstance(source, Subspace):
        if source.origin and source.origin.method in (VECTOR, LINEAR_MODEL) and source.origin.model is None:
            # A plain direction has no centre. Use the mean, so that erasing it leaves a typical activation.
            source = replace(source, centre=fitting.states.mean(0))
        return [against_refits(fitting, source, fitting.request.fit)]
    empty = Subspace(*np.zeros((2, fitting.width, 0)))
    return SOURCES[source].find(runner, fitting) or [against_refits(fitting, empty, fitting.request.fit)]


def fit_candidate(runner: Runner, fitting: Fitting) -> Candidate:
    """Fit the requested candidate at a site: the one closest to the requested rank, or else the smallest."""
    candidates = candidates_from(runner, fitting, fitting.request.source(fitting.site))
    return min(candidates, key=lambda candidate: abs(candidate.subspace.rank - (fitting.request.rank or 0)))


def check_request(setup: SiteSetup, request: Request) -> None:
    """Raise an error if a requested subspace or source is incompatible with the model or the examples."""
    erasures = [Erase(site, subspace) for site, subspace in request.given.items()]
    for source in request.rivals:
        if isinstance(source, Subspace):
            erasures += [Erase(site, source) for site in request.given]
        elif check := SOURCES[source].check:
            check(setup, request)
    setup.model.check([tuple(erasures)])
