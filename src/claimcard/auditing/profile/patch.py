"""Does changing the concept within the candidate alone move the output beyond the margin?"""

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.levels import beyond, shows_use
from claimcard.auditing.trial import Trial

ORDER, DECISION = 40, None


def run(trial: Trial) -> Finding:
    study, margins = trial.study, trial.study.bounds.margins
    effect = study.effect_of(trial.moves, trial.carried * trial.sigma)
    if effect is None:
        return not_run("Too few examples are held out.")
    m_floor = max(contrast.logit.m.floor for contrast in effect.decisive)
    r_floor = max(contrast.logit.r.floor for contrast in effect.decisive)
    mean, size = margins.in_sigmas(effect.sigma)
    return judged(
        any(shows_use(contrast, margins) or beyond(contrast.logit, contrast, margins) for contrast in effect.decisive),
        f"Changing the concept within the candidate gives M {effect.m:+z.2f}σ and R {effect.r:.2f}σ, and flips "
        f"{effect.flip_rate:.1%} of decisions. The lower bounds are {m_floor:.3f}σ and {r_floor:.3f}σ.",
        f"a lower bound beyond its margin, {mean:.3g}σ for M or {size:.3g}σ for R",
        m_floor=m_floor,
        r_floor=r_floor,
        m=effect.m,
        r=effect.r,
        mean=effect.mean,
        low=effect.low,
        high=effect.high,
        flip_rate=effect.flip_rate,
    )
