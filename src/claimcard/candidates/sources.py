"""Where candidate subspaces come from. To add a source, write its function and list it here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from claimcard.candidates import alignment, features, units
from claimcard.candidates.directions import LINEAR_MODEL, VECTOR
from claimcard.candidates.fitting import Candidate, Fitting, against_refits
from claimcard.candidates.request import Request
from claimcard.core.edits import Erase
from claimcard.core.subspace import Subspace
from claimcard.measure.states import SiteSetup
from claimcard.models.runner import Runner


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
    "pca": Source(units.principal_components),
    "neurons": Source(units.neurons),
    "heads": Source(units.heads, units.check_heads),
    "features": Source(features.autoencoder_features, features.check_autoencoder),
    "das": Source(alignment.learned_subspaces, alignment.check_pairs),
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
