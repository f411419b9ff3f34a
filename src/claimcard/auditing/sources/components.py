"""A few principal components of the states, within labels."""

from collections.abc import Sequence

from claimcard.auditing.offers import Offer
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import fitting_steps, unit_offers
from claimcard.core.subspace import Subspace


def offers(trial: Trial, name: str) -> list[Offer]:
    axes = trial.fitter.factors[2]

    def span(units: Sequence[int]) -> Subspace:
        return Subspace(axes[:, units], axes[:, units], trial.fitter.centre)

    return unit_offers(trial, name, span, ((fitting_steps(trial) @ axes) ** 2).mean(0), "components")
