"""Does changing the concept within the candidate alone move the output beyond the margin?"""

import numpy as np

from claimcard.candidates.experiment import Experiment
from claimcard.card.findings import Finding, judged, not_run
from claimcard.measure.input_effect import effect_of
from claimcard.models.runner import Runner
from claimcard.verdict.levels import beyond, shows_use


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    swaps = experiment.held_out.swaps
    after = observed.logits[swaps.rows] + experiment.held_out.within * observed.sigma
    contrasts = {}
    for contrast, items in swaps.by_contrast().items():
        in_each_direction = np.bincount(swaps.forward[items], minlength=2)
        if in_each_direction.min() >= 2:
            contrasts[contrast] = observed.baseline.of_contrast(swaps.take(items), after[items])
    if not contrasts:
        return not_run("Too few examples are held out.")

    effect = effect_of(observed, contrasts, swaps.units)
    margins = observed.bounds.margins
    mean_margin, size_margin = margins.in_sigmas(effect.sigma)
    m_floor = max(contrast.logit.m.floor for contrast in effect.decisive)
    r_floor = max(contrast.logit.r.floor for contrast in effect.decisive)
    return judged(
        any(shows_use(contrast, margins) or beyond(contrast.logit, contrast, margins) for contrast in effect.decisive),
        f"Changing the concept within the candidate gives M {effect.m:+z.2f}σ and R {effect.r:.2f}σ, and flips "
        f"{effect.flip_rate:.1%} of decisions. The lower bounds are {m_floor:.3f}σ and {r_floor:.3f}σ.",
        f"a lower bound beyond its margin, {mean_margin:.3g}σ for M or {size_margin:.3g}σ for R",
        m_floor=m_floor,
        r_floor=r_floor,
        m=effect.m,
        r=effect.r,
        mean=effect.mean,
        low=effect.low,
        high=effect.high,
        flip_rate=effect.flip_rate,
    )
