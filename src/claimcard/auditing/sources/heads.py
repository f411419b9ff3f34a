"""A few attention heads, at a site where a layer's heads lie side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from claimcard.auditing.offers import Offer
from claimcard.auditing.plan import Plan
from claimcard.auditing.trial import Trial
from claimcard.auditing.units import fitting_steps, unit_offers
from claimcard.causal.study import Study
from claimcard.core.errors import InputError
from claimcard.core.subspace import Subspace
from claimcard.models.heads import attention_sites
from claimcard.models.taps import heads_side_by_side


def check(study: Study, plan: Plan) -> None:
    survey = study.session.survey
    places = [heads_side_by_side(survey, attention)[0] for attention in attention_sites(survey)]
    for site in study.sites:
        if replace(site, position=None) not in places:
            raise InputError(
                f"{str(site)!r} does not hold heads side by side. Name the input of an attention's output projection, "
                f"such as --site {replace(places[-1], position=site.position)}. `claimcard scan --over heads` finds "
                f"the layer."
            )


def offers(trial: Trial, name: str) -> list[Offer]:
    steps, (_, size) = fitting_steps(trial), heads_side_by_side(trial.study.session.survey, trial.site)
    heads = np.arange(steps.shape[1]).reshape(-1, size)

    def span(units: Sequence[int]) -> Subspace:
        return Subspace.units(heads.size, heads[list(units)].ravel(), trial.fitter.centre)

    return unit_offers(trial, name, span, (steps**2).mean(0)[heads].sum(1))
