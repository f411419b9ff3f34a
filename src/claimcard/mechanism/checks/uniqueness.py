"""Uniqueness: is the concept also carried outside the candidate, by a second subspace or a nonlinear code?"""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import to_floats
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.evidence.probes import quadratic_probe
from claimcard.evidence.records import Share
from claimcard.mechanism.candidates.experiment import Experiment, repeat_experiment
from claimcard.mechanism.fits import Fitter
from claimcard.mechanism.sites import probe_rows
from claimcard.mechanism.states import split_by_mask
from claimcard.network.runner import Runner


def second_subspace(runner: Runner, experiment: Experiment) -> Finding:
    """Remove the candidate and refit: is the concept still decodable, and does that fit carry the effect too?"""
    observed = experiment.observed
    fitting = experiment.fitting
    rest = to_floats(experiment.subspace.erase(experiment.states))
    rows = fitting.split.held_out
    score = probe_rows(observed, rest, rows)
    if score is None:
        return not_run("Too few groups are held out to probe.")
    # A mean shift or LEACE leaves no linear signal on its own fitting rows, so the two halves exchange roles.
    targets = observed.targets.take(rows)
    second = Fitter(rest[rows], targets.label).fit(fitting.request.fit, targets.values)
    exchanged = split_by_mask(observed, np.isin(observed.rows, fitting.split.fit), observed.effort.check_pairs)
    second_experiment = repeat_experiment(
        runner, experiment, replace(fitting, split=exchanged), replace(experiment.candidate, subspace=second)
    )
    second_share = second_experiment.held_out.share
    return measured(
        f"Without the candidate the concept is {'still' if score.decodable else 'not'} decodable (AUC "
        f"{score.auc:.2f}), and a second subspace carries {second_share} of the site's effect.",
        auc=score.auc,
        decodable=score.decodable,
        **second_share.figures("second_share"),
    )


def nonlinear_reader(runner: Runner, experiment: Experiment) -> Finding:
    """Is the concept encoded and used nonlinearly, so that a linear subspace is the wrong unit of analysis?"""
    rest = to_floats(experiment.subspace.erase(experiment.states))
    score = probe_rows(experiment.observed, rest, experiment.fitting.split.held_out, quadratic_probe)
    if score is None:
        return not_run("Too few groups are held out to probe.")
    missed = experiment.held_out.share.rest if experiment.held_out.site_has_effect else Share()
    return measured(
        f"Outside the candidate a nonlinear probe scores AUC {score.auc:.2f}, and {missed} of the site's effect "
        f"bypasses the candidate; {score.description}.",
        auc=score.auc,
        decodable=score.decodable,
        **missed.figures("missed"),
    )
