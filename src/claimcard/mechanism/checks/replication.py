"""Does the candidate's result hold on other data or other weights: in groups that its fit never saw, or checkpoints?"""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import listing
from claimcard.core.stats import membership, ratio
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import size
from claimcard.mechanism.candidates.experiment import Experiment, Patched, patch_candidates, repeat
from claimcard.mechanism.candidates.fitting import Fitting
from claimcard.mechanism.candidates.request import Request
from claimcard.mechanism.candidates.sources import check_request, fit_candidate
from claimcard.mechanism.fits import FITS
from claimcard.mechanism.sites import Aim, probe_and_patch
from claimcard.mechanism.states import ObservedStates, Split, connect, observe_states, split_in_half
from claimcard.network.runner import Runner

FEWEST_UNITS = 4
MOST_GROUPS = 20
LEAST_SHARE = 0.5


def across_groups(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    fitting = experiment.fitting
    columns = list(observed.examples.by)
    if observed.examples.group and len(observed.examples.group.values) <= MOST_GROUPS:
        columns.append(observed.examples.group)
    if not columns:
        return not_run(f"No groups were declared. Name columns (--by), or give at most {MOST_GROUPS} groups.")

    replicas = {}
    too_small = 0
    for column in columns:
        for code, value in enumerate(column.values):
            split = _leaving_out(observed, column.codes == code)
            if split is None:
                too_small += 1
            else:
                replica = repeat(runner, experiment, replace(fitting, split=split))
                replicas[f"{column.name} = {value}"] = replica.held_out
    if len(replicas) < 2:
        return not_run("Fewer than two groups have enough examples to test, with others left to fit on.")
    remark = " Each was left out of the fit that it tests."
    if experiment.is_the_users_own:
        remark = " They are a replication only if your subspace was fitted on other data."
    if too_small:
        remark += f" {too_small} more had too few examples to test."
    return _compare(experiment, replicas, "groups", remark)


def _leaving_out(observed: ObservedStates, in_group: Flags) -> Split | None:
    """Test on a group's swaps, and fit on rows that none of them touches. None if either side is too small."""
    swaps = observed.swaps
    tested = in_group[observed.anchors(swaps)]
    held_out = in_group.copy()
    held_out[swaps.rows[tested]] = True
    for part in (held_out, ~held_out):
        has_every_value = len(np.unique(observed.concept[part])) > observed.concept.max()
        if swaps.take(part[swaps.rows]).units < FEWEST_UNITS or not (observed.is_paired or has_every_value):
            return None
    test = observed.sample(observed.effort.tested[1], tested)
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test) if len(test) else None


def across_checkpoints(runner: Runner, experiment: Experiment) -> Finding:
    checkpoints = experiment.options.checkpoints
    if not checkpoints:
        return not_run("No other checkpoints were declared (--checkpoint).")
    replicas = {}
    known = [(experiment.observed.model.weights, experiment.observed.logits)]
    request = _request_elsewhere(experiment)
    for number, checkpoint in enumerate(checkpoints, start=1):
        subject = experiment.observed.model.subject.sibling(checkpoint)
        with connect(subject, experiment.observed.examples, [experiment.site], seed=experiment.options.seed) as (
            their_runner,
            setup,
        ):
            check_request(setup, request)
            observed = observe_states(their_runner, setup, experiment.options)
            # Outputs count too, since two models can differ in their code alone.
            same_weights = [logits for weights, logits in known if weights == observed.model.weights]
            if not any(observed.is_rounding(logits - observed.logits) for logits in same_weights):
                known.append((observed.model.weights, observed.logits))
                replica = _in_another_model(their_runner, observed, request, experiment.options)
                replicas[f"checkpoint {number} ({subject.name})"] = replica
    if not replicas:
        return not_run("The checkpoints have the audited model's own weights, so they replicate nothing. Name others.")
    repeated = len(checkpoints) - len(replicas)
    remark = f" {repeated} more had the same weights as another, and were left out." if repeated else ""
    if request.given:
        remark += " Your subspace was tested as it is, which presumes that the checkpoints share a basis."
    return _compare(experiment, replicas, "checkpoints", remark)


def _request_elsewhere(experiment: Experiment) -> Request:
    """Each checkpoint has its own basis, so it gets its own fit, by the same method.

    A user's subspace that we cannot fit again is tested as it is. A fit of ours would not replicate theirs.
    """
    request = replace(experiment.fitting.request, given={}, autoencoder=None)
    origin = experiment.subspace.origin
    if not experiment.is_the_users_own:
        return request
    if origin and origin.method in FITS:
        return replace(request, method=origin.method)
    return replace(request, given={experiment.site: experiment.subspace.transfer()})


def _in_another_model(runner: Runner, observed: ObservedStates, request: Request, options: AuditOptions) -> Patched:
    one_look = Aim(is_decided=lambda _: True, shows_use=lambda _: True)  # The site gets no verdict of its own here.
    sites = probe_and_patch(runner, observed, one_look)
    fitting = Fitting(observed, sites[0].site, split_in_half(observed, options.seed), request, options)
    (there,) = patch_candidates(runner, [fitting], [fit_candidate(runner, fitting)], sites, [False])
    return there.held_out


def _compare(experiment: Experiment, replicas: dict[str, Patched], kind: str, remark: str = "") -> Finding:
    faults = {}
    for name, replica in replicas.items():
        if fault := _fault(experiment, replica):
            faults[name] = fault
    outcome = f"It holds in all {len(replicas)} {kind}."
    if faults:
        outcome = f"It does not hold in {listing(faults, 4)}: in the first, {next(iter(faults.values()))}."
    sizes = [size(replica.within) for replica in replicas.values()]
    return judged(
        not faults,
        f"{outcome} The candidate's effect runs from {min(sizes):.2f}σ to {max(sizes):.2f}σ.{remark}",
        "in each: beyond the margin, with the same sign, and at least half of the site's effect",
        names=list(replicas),
        effects=sizes,
        shares=[replica.share.value for replica in replicas.values()],
        shares_low=[replica.share.low for replica in replicas.values()],
        shares_high=[replica.share.high for replica in replicas.values()],
        failing=list(faults),
    )


def _fault(experiment: Experiment, replica: Patched) -> str | None:
    """Why the result does not hold in a replica, if it does not."""
    observed = experiment.observed
    most_moved_output = int((experiment.held_out.within**2).mean(0).argmax())
    mean_margin, size_margin = observed.bounds.margins.in_sigmas(observed.sigma[most_moved_output])
    signed = _signed_effects(replica)
    if not (abs(signed).max() > mean_margin or size(replica.within) > size_margin):
        return f"its effect of {size(replica.within):.2f}σ is inside the margin"
    if np.vdot(signed, _signed_effects(experiment.held_out)) <= 0:
        return "its effect has the opposite sign"
    if replica.share.value < LEAST_SHARE:
        return f"it carries {replica.share} of the site's effect"
    return None


def _signed_effects(patched: Patched) -> Floats:
    """`[contrasts, outputs]`: the candidate's mean effect, from the first value to the second."""
    in_contrast = membership(patched.swaps.contrast, len(patched.swaps.names))
    return ratio(in_contrast @ (patched.within * patched.swaps.signs), in_contrast.sum(1)[:, None])
