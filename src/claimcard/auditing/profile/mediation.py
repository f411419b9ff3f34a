"""Does the candidate carry the site's own effect? There must be one to carry."""

from claimcard.auditing.evidence import Verdict
from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.levels import Level, kind_of_use, level
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import share

ORDER, DECISION = 41, None
LEAST_SHARE = 0.5


def run(trial: Trial) -> Finding:
    study = trial.study
    if study.design != "paired":
        return not_run("Mediation needs pairs.")
    effect, margins = study.site_effect(trial.site), study.bounds.margins
    used = trial.site_shows_use
    carried = share(trial.carried, trial.whole)
    summary = f"The candidate carries {carried:z.0%} of the site's effect."
    return judged(
        used and carried >= LEAST_SHARE,
        summary if used else "The whole site shows no use for the candidate to carry.",
        "the site shows use, and the candidate carries at least half of it",
        share=carried,
        site_shows_use=used,
        one_sided=level(effect, margins) is Level.USE
        and kind_of_use(effect, margins, paired=True) is Verdict.REDUNDANT,
    )
