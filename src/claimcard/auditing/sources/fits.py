"""Closed-form fits: the mean shift, LEACE and a probe's direction."""

from claimcard.auditing.offers import Offer, against_refits
from claimcard.auditing.trial import Trial


def offers(trial: Trial, name: str) -> list[Offer]:
    return [against_refits(trial, trial.fitter.fit(name, trial.targets.values), name)]
