"""The vectors that steering adds: the user's own, or those of the heads that best tell a concept."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.edits import Add, Erase, Run, step_at
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.core.tensors import finite_tensor
from claimcard.geometry.probes import probe
from claimcard.measure.interventions import mean_steps
from claimcard.measure.states import ObservedStates, with_states
from claimcard.models.runner import Runner

Vectors = dict[Site, Tensor]


def checked_vectors(vectors: Mapping[Any, Any] | Subspace) -> Vectors:
    checked = {}
    for site, vector in _by_site(vectors).items():
        if site.position not in (None, "all", "last"):
            raise InputError(
                f"New tokens have no position {site.position!r}. Use '@last', or leave the position out, as in "
                f"{{{str(replace(site, position=None))!r}: ...}}."
            )
        checked[site] = (
            step_at(site, vector) if isinstance(vector, Subspace) else finite_tensor(vector, "vector").flatten()
        )
    return checked


def belonging_checks(vectors: Mapping[Any, Any] | Subspace) -> Run:
    """Edits that are never run. Checking them refuses a subspace that was fitted on other weights."""
    edits = []
    for site, vector in _by_site(vectors).items():
        if isinstance(vector, Subspace) and vector.origin:
            edits.append(Erase(site, vector.marked(vector.origin.method, vector.origin.model)))
    return tuple(edits)


def _by_site(vectors: Mapping[Any, Any] | Subspace) -> dict[Site, Any]:
    if isinstance(vectors, Subspace) and vectors.origin and vectors.origin.site:
        vectors = {vectors.origin.site: vectors}
    if not isinstance(vectors, Mapping) or not vectors:
        raise InputError("Give a card's subspace, or a vector for each site, as in {'transformer.h.6@last': vector}.")
    return {Site.parse(site): vector for site, vector in vectors.items()}


def additions(vectors: Vectors, dose: float) -> Run:
    return tuple(Add(site, vector, dose) for site, vector in vectors.items())


def mean_step_vector(observed: ObservedStates, rows: Indices) -> Vectors:
    """The mean step from the first concept value to the second, at the site two thirds of the way up."""
    site = observed.sites[2 * (len(observed.sites) - 1) // 3]
    return checked_vectors({site: mean_steps(observed, site, rows)[0]})


class _Head(NamedTuple):
    site: Site
    auc: float
    step_in_sigmas: float
    vector: Floats


def top_head_vectors(runner: Runner, observed: ObservedStates, rows: Indices, count: int) -> Vectors:
    """One standard deviation along the mean step, for each of the heads with the best cross-validated AUC."""
    at_least(1, heads=count)
    heads: list[_Head] = []
    with progress.stage("Probing heads"):
        layers = [replace(site, position="last") for site in observed.model.attention_sites()]
        places = [observed.model.heads_side_by_side(layer) for layer in layers]
        observed = with_states(runner, observed, [site for site, _ in places])
        for layer, (site, head_width) in zip(layers, places, strict=True):
            heads += _moved_heads(observed, layer, site, head_width, rows)
    if count > len(heads):
        raise InputError(f"The concept moves {len(heads)} heads, and {count} were asked for. Ask for fewer.")
    # Many heads may reach an AUC of 1, and then the larger step goes first.
    heads.sort(key=lambda head: (head.auc, head.step_in_sigmas), reverse=True)
    return checked_vectors({head.site: head.vector for head in heads[:count]})


def _moved_heads(observed: ObservedStates, layer: Site, site: Site, head_width: int, rows: Indices) -> Iterator[_Head]:
    """Those of a layer's heads that the concept moves. `site` holds their outputs side by side."""
    layer_states = observed.states(site, rows)  # [rows, heads × head_width]
    layer_step = mean_steps(observed, site, rows)[0]
    for head, features in enumerate(np.arange(len(layer_step)).reshape(-1, head_width)):
        states = layer_states[:, features]
        step = layer_step[features]
        length = np.linalg.norm(step)
        if not length:
            continue
        sigma = (states @ step).std() / length
        if sigma:
            auc = probe(states, observed.targets.take(rows), observed.seed).auc
            yield _Head(replace(layer, head=head), auc, length / sigma, sigma * step / length)
