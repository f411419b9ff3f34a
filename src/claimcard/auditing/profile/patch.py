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
    return judged(
        any(shows_use(contrast, margins) or beyond(contrast.logit, contrast, margins) for contrast in effect.decisive),
        f"Changing the concept within the candidate gives M {effect.m:+z.2f}σ and R {effect.r:.2f}σ, and flips "
        f"{effect.flip_rate:.1%} of decisions.",
        "beyond the margin",
        m=effect.m,
        r=effect.r,
        mean=effect.mean,
        low=effect.low,
        high=effect.high,
        flip_rate=effect.flip_rate,
    )
