"""Mediation: does the site show use, and does the candidate carry most of the site's effect?"""

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.measurements import Verdict
from claimcard.evidence.verdict.levels import Level, effect_level, kind_of_use
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    if not experiment.observed.is_paired:
        return not_run("Mediation needs pairs.")
    effect = experiment.measured.effect
    margins = experiment.observed.bounds.margins
    share = experiment.held_out.share
    summary = f"The candidate carries {share} of the site's effect, and misses it by {experiment.held_out.miss:.2f}."
    if not experiment.site_shows_use:
        summary = "The site shows no use, so there is no effect for the candidate to carry."
    return judged(
        experiment.site_shows_use and experiment.held_out.carries,
        summary,
        "the site shows use, the lower bound of the candidate's share is above half, and its miss is at most 0.5",
        **share.figures("share"),
        miss=experiment.held_out.miss,
        site_shows_use=experiment.site_shows_use,
        one_sided=effect_level(effect, margins) is Level.USE
        and kind_of_use(effect, margins, True) is Verdict.REDUNDANT,
    )
