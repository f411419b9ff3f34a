"""A few features of the user's sparse autoencoder, or of a small one that is trained on the fitting rows."""

import numpy as np

from claimcard.candidates.fitting import Candidate, Fitting
from claimcard.candidates.request import Request
from claimcard.candidates.units import sets_of_units
from claimcard.core.arrays import to_floats
from claimcard.measure.states import SiteSetup
from claimcard.models.runner import Runner
from claimcard.sae.autoencoder import provenance_of
from claimcard.sae.training import train_autoencoder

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
