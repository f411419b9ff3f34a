"""Replication: does the result hold in groups that were left out of the fit, and in other checkpoints?"""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import listing
from claimcard.core.stats import membership, ratio
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import effect_size
from claimcard.mechanism.candidates.experiment import (
    Experiment,
    Patched,
    patch_candidates,
    repeat_experiment,
    replica_figures,
)
from claimcard.mechanism.candidates.fitting import Fitting
from claimcard.mechanism.candidates.request import Request
from claimcard.mechanism.candidates.sources import check_request, fit_candidate
from claimcard.mechanism.fits import FITS
from claimcard.mechanism.sites import StoppingRule, probe_and_patch
from claimcard.mechanism.states import ObservedStates, Split, connect, observe_states, split_in_half
from claimcard.network.runner import Runner

MIN_UNITS = 4
MAX_GROUPS = 20
MIN_SHARE = 0.5


def across_groups(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    fitting = experiment.fitting
    columns = list(observed.examples.by)
    if observed.examples.group and len(observed.examples.group.values) <= MAX_GROUPS:
        columns.append(observed.examples.group)
    if not columns:
        return not_run(f"No groups were declared. Name columns (--by), or give at most {MAX_GROUPS} groups.")

    replicas = {}
    too_small = 0
    for column in columns:
        for code, value in enumerate(column.values):
            split = _leave_group_out(observed, column.codes == code)
            if split is None:
                too_small += 1
            else:
                replica = repeat_experiment(runner, experiment, replace(fitting, split=split))
                replicas[f"{column.name} = {value}"] = replica.held_out
    if len(replicas) < 2:
        return not_run("Fewer than two groups have enough examples to test while leaving enough to fit on.")
    remark = " Each group was tested with a fit that excluded it."
    if experiment.is_user_supplied:
        remark = " This is a replication only if your subspace was fitted on other data."
    if too_small:
        remark += f" {too_small} more had too few examples to test."
    return _compare_replicas(experiment, replicas, "groups", remark)


def _leave_group_out(observed: ObservedStates, in_group: Flags) -> Split | None:
    """Return a split that tests a group's swaps and fits on the remaining rows. None if either side is too small."""
    swaps = observed.swaps
    tested = in_group[observed.anchors(swaps)]
    held_out = in_group.copy()
    held_out[swaps.rows[tested]] = True
    for part in (held_out, ~held_out):
        has_every_value = len(np.unique(observed.concept[part])) > observed.concept.max()
        if swaps.take(part[swaps.rows]).units < MIN_UNITS or not (observed.is_paired or has_every_value):
            return None
    test = observed.sample(observed.effort.candidate_pairs[1], tested)
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test) if len(test) else None


def across_checkpoints(runner: Runner, experiment: Experiment) -> Finding:
    checkpoints = experiment.options.checkpoints
    if not checkpoints:
        return not_run("No other checkpoints were declared (--checkpoint).")
    replicas = {}
    known = [(experiment.observed.model.weights, experiment.observed.logits)]
    request = _checkpoint_request(experiment)
    for number, checkpoint in enumerate(checkpoints, start=1):
        subject = experiment.observed.model.subject.sibling(checkpoint)
        connection = connect(subject, experiment.observed.examples, [experiment.site], seed=experiment.options.seed)
        with connection as (checkpoint_runner, setup):
            check_request(setup, request)
            observed = observe_states(checkpoint_runner, setup, experiment.options)
            # Compare the outputs too, since models with equal weights can differ in their code.
            same_weights = [logits for weights, logits in known if weights == observed.model.weights]
            if not any(observed.is_rounding(logits - observed.logits) for logits in same_weights):
                known.append((observed.model.weights, observed.logits))
                replica = _test_in_checkpoint(checkpoint_runner, observed, request, experiment.options)
                replicas[f"checkpoint {number} ({subject.name})"] = replica
    if not replicas:
        return not_run(
            "The checkpoints have the same weights as the audited model. Name checkpoints with different weights."
        )
    repeated = len(checkpoints) - len(replicas)
    remark = f" {repeated} more had the same weights as another, and were left out." if repeated else ""
    if request.given:
        remark += " Your subspace was not refitted, which assumes that the checkpoints share a basis."
    return _compare_replicas(experiment, replicas, "checkpoints", remark)


def _checkpoint_request(experiment: Experiment) -> Request:
    """Return the request for another checkpoint, which has its own basis and so is refitted by the same method.

    A user's subspace that cannot be refitted is tested unchanged, since a different fit would not replicate it.
    """
    request = replace(experiment.fitting.request, given={}, autoencoder=None)
    origin = experiment.subspace.origin
    if not experiment.is_user_supplied:
        return request
    if origin and origin.method in FITS:
        return replace(request, method=origin.method)
    return replace(request, given={experiment.site: experiment.subspace.transfer()})


def _test_in_checkpoint(runner: Runner, observed: ObservedStates, request: Request, options: AuditOptions) -> Patched:
    # The site needs no verdict here, so one analysis is enough.
    single_analysis = StoppingRule(is_decided=lambda _: True, shows_use=lambda _: True)
    sites = probe_and_patch(runner, observed, single_analysis)
    fitting = Fitting(observed, sites[0].site, split_in_half(observed, options.seed), request, options)
    (replica_experiment,) = patch_candidates(runner, [fitting], [fit_candidate(runner, fitting)], sites, [False])
    return replica_experiment.held_out


def _compare_replicas(experiment: Experiment, replicas: dict[str, Patched], kind: str, remark: str = "") -> Finding:
    failures = {}
    for name, replica in replicas.items():
        if reason := _failure_reason(experiment, replica):
            failures[name] = reason
    outcome = f"The result holds in all {len(replicas)} {kind}."
    if failures:
        outcome = f"The result does not hold in {listing(failures, 4)}: in the first, {next(iter(failures.values()))}."
    figures = replica_figures(replicas)
    sizes = figures["effects"]
    return judged(
        not failures,
        f"{outcome} The candidate's effect ranges from {min(sizes):.2f}σ to {max(sizes):.2f}σ.{remark}",
        "in each, an effect beyond the margin, with the same sign, and at least half of the site's effect",
        **figures,
        failing=list(failures),
    )


def _failure_reason(experiment: Experiment, replica: Patched) -> str | None:
    """Return why the result does not hold in a replica, or None if it holds."""
    observed = experiment.observed
    mean_margin, size_margin = observed.bounds.margins.in_sigmas(observed.sigma[experiment.held_out.main_output])
    signed = _signed_effects(replica)
    if not (abs(signed).max() > mean_margin or effect_size(replica.within) > size_margin):
        return f"the effect of {effect_size(replica.within):.2f}σ is within the margin"
    if np.vdot(signed, _signed_effects(experiment.held_out)) <= 0:
        return "the effect has the opposite sign"
    if replica.share.value < MIN_SHARE:
        return f"the candidate carries {replica.share} of the site's effect"
    return None


def _signed_effects(patched: Patched) -> Floats:
    """`[contrasts, outputs]`: the candidate's mean effect, from the first value to the second."""
    in_contrast = membership(patched.swaps.contrast, len(patched.swaps.names))
    return ratio(in_contrast @ (patched.within * patched.swaps.signs), in_contrast.sum(1)[:, None])
