"""Does patching the concept within the candidate alone change the output by more than the margin?"""

import numpy as np

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import MIN_CARRIED_SHARE
from claimcard.evidence.score_tests import Measured
from claimcard.evidence.verdict.levels import Level, effect_level, exceeds_margin, shows_use, within_margin
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.interventions import placebo_logits, shift_contrasts
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    contrasts = _contrasts(runner, experiment)
    if not contrasts:
        return not_run("Too few examples are held out.")

    effect = observed.bounds.effect_of(contrasts, experiment.held_out.swaps.units)
    margins = observed.bounds.margins
    mean_margin, size_margin = margins.in_sigmas(effect.sigma)
    m_floor = max(contrast.logit.m.floor for contrast in effect.decisive)
    r_floor = max(contrast.logit.r.floor for contrast in effect.decisive)
    passed = any(
        shows_use(contrast, margins) or exceeds_margin(contrast.logit, contrast, margins)
        for contrast in effect.decisive
    )
    summary = (
        f"Changing the concept within the candidate gives M {effect.m:+z.2f}σ and R {effect.r:.2f}σ, and flips "
        f"{effect.flip_rate:.1%} of decisions. The lower bounds are {m_floor:.3f}σ and {r_floor:.3f}σ."
    )
    pass_mark = f"a lower bound beyond its margin, {mean_margin:.3g}σ for M or {size_margin:.3g}σ for R"
    if experiment.site_shows_use and effect_level(experiment.measured.effect, margins) is not Level.USE:
        # The site's use shows in decisions or in one group, and is too small to appear in the overall mean.
        passed |= experiment.held_out.share.low > MIN_CARRIED_SHARE
        summary += (
            f" The candidate carries {experiment.held_out.share} of an effect that shows use in decisions or in a "
            "group."
        )
        pass_mark += ", or a share of that effect whose lower bound is above half"
    return judged(
        passed,
        summary,
        pass_mark,
        m_floor=m_floor,
        r_floor=r_floor,
        m=effect.m,
        r=effect.r,
        mean=effect.mean,
        low=effect.low,
        high=effect.high,
        flip_rate=effect.flip_rate,
        inside=all(within_margin(contrast.logit, contrast, margins) for contrast in effect.decisive),
    )


def _contrasts(runner: Runner, experiment: Experiment) -> dict[int, Measured]:
    """Measure each contrast that has enough swaps, including the placebo's noise or the mean shift's error."""
    observed = experiment.observed
    held_out = experiment.held_out
    enough = []
    for items in held_out.swaps.by_contrast().values():
        in_each_direction = np.bincount(held_out.swaps.forward[items], minlength=2)
        if in_each_direction.min() >= 2:
            enough.append(items)
    if not enough:
        return {}
    tested = held_out.take(np.sort(np.concatenate(enough)))
    swaps = tested.swaps
    after = observed.logits[swaps.rows] + tested.within * observed.share_unit

    if observed.is_paired:
        placebo = placebo_logits(runner, observed, experiment.site, swaps.rows, experiment.subspace)
        measured = observed.baseline.measure_contrasts(swaps, after, placebo)
    else:
        rows = experiment.fitting.mean_shift_rows(swaps)
        measured = shift_contrasts(runner, observed, experiment.site, swaps, after, rows, experiment.subspace)
    return dict(zip(swaps.by_contrast(), measured, strict=True))
