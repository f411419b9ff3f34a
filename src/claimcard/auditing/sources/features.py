"""A few features of the user's sparse autoencoder, or of a small one trained on the fitting rows."""

import numpy as np

from claimcard.auditing.offers import Offer
from claimcard.auditing.plan import Plan
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import unit_offers
from claimcard.causal.study import Study
from claimcard.core.arrays import to_floats
from claimcard.discovery.autoencoder import provenance_of
from claimcard.discovery.dictionary import train_autoencoder

MOST_FEATURES, ACTIVE, STEPS = 256, 4, 1000


def check(study: Study, plan: Plan) -> None:
    if plan.autoencoder:
        for site in study.sites:
            provenance_of(plan.autoencoder).check(study.session, site)
            plan.autoencoder.encode(np.zeros(study.session.tap(site).width))


def offers(trial: Trial, name: str) -> list[Offer]:
    states, moves = trial.states[trial.split.fit], trial.fitting_moves(512)
    if not states.std(0).any():
        return []
    count = int(np.clip(min(4 * states.shape[1], len(states) // 4), 2 * ACTIVE, MOST_FEATURES))
    found = trial.plan.autoencoder or train_autoencoder(states, count, ACTIVE, steps=STEPS, seed=trial.study.seed)
    before = trial.states[moves.rows]
    steps = found.encode(before + trial.study.steps(trial.site, moves)) - found.encode(before)
    return unit_offers(
        trial, name, found.subspace, to_floats(steps.square().mean(0) * found.directions.square().sum(1))
    )
