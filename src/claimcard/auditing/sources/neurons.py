"""A few of the site's own neurons or channels."""

from functools import partial

from claimcard.auditing.offers import Offer
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import fitting_steps, unit_offers
from claimcard.core.subspace import Subspace


def offers(trial: Trial, name: str) -> list[Offer]:
    moved = (fitting_steps(trial) ** 2).mean(0)
    return unit_offers(trial, name, partial(Subspace.units, len(moved), centre=trial.fitter.centre), moved)
