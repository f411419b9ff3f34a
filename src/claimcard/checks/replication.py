"""Does the candidate's result hold elsewhere: in each declared group, under other seeds, and in other checkpoints?"""

from dataclasses import replace

import numpy as np

from claimcard.candidates.experiment import Experiment, Patched, patch_candidates, repeat
from claimcard.candidates.fitting import Fitting
from claimcard.candidates.sources import fit_candidate
from claimcard.card.findings import Finding, judged, not_run
from claimcard.core.arrays import Floats
from claimcard.core.errors import listing
from claimcard.core.stats import membership, ratio
from claimcard.measure.connect import connect
from claimcard.measure.observed import observe
from claimcard.measure.shares import size
from claimcard.measure.sites import probe_and_patch
from claimcard.measure.split import mirrored, split_in_half
from claimcard.models.runner import Runner
from claimcard.models.subject import Subject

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

    # Each half is tested with the other's candidate, so that every group is tested on rows that were not fitted.
    first = experiment.held_out
    second = repeat(runner, experiment, replace(fitting, split=mirrored(observed, fitting.split))).held_out
    both = Patched(
        first.swaps.joined(second.swaps),
        np.concatenate([first.whole, second.whole]),
        np.concatenate([first.within, second.within]),
    )
    replicas = {}
    too_small = 0
    for column in columns:
        for code, value in enumerate(column.values):
            part = both.take(np.flatnonzero(column.codes[observed.anchors(both.swaps)] == code))
            if part.swaps.units < FEWEST_UNITS:
                too_small += 1
            else:
                replicas[f"{column.name} = {value}"] = part
    return _compare(
        experiment, replicas, "groups", f" {too_small} more had too few examples to test." if too_small else ""
    )


def across_seeds(runner: Runner, experiment: Experiment) -> Finding:
    """The examples are split and fitted again."""
    fitting = experiment.fitting
    if not fitting.options.seeds:
        return not_run("No other seeds were declared (--replicate-seed).")
    replicas = {}
    for seed in fitting.options.seeds:
        resplit = replace(fitting, split=split_in_half(experiment.observed, seed))
        replicas[f"seed {seed}"] = repeat(runner, experiment, resplit).held_out
    return _compare(experiment, replicas, "seeds")


def across_checkpoints(runner: Runner, experiment: Experiment) -> Finding:
    """Each checkpoint has its own basis, so each gets its own fit."""
    checkpoints = experiment.fitting.options.checkpoints
    if not checkpoints:
        return not_run("No other checkpoints were declared (--checkpoint).")
    replicas = {}
    for number, checkpoint in enumerate(checkpoints, start=1):
        subject = experiment.observed.model.subject.sibling(checkpoint)
        replicas[f"checkpoint {number} ({subject.name})"] = _in_another_model(subject, experiment)
    return _compare(experiment, replicas, "checkpoints")


def _in_another_model(subject: Subject, experiment: Experiment) -> Patched:
    options = experiment.fitting.options
    request = replace(experiment.fitting.request, given={}, autoencoder=None)
    with connect(subject, experiment.observed.examples, [experiment.site]) as (runner, setup):
        observed = observe(runner, setup, options)
        sites = probe_and_patch(runner, observed)
        fitting = Fitting(observed, experiment.site, split_in_half(observed, options.seed), request, options)
        (there,) = patch_candidates(runner, [fitting], [fit_candidate(runner, fitting)], sites, [False])
    return there.held_out


def _compare(experiment: Experiment, replicas: dict[str, Patched], kind: str, remark: str = "") -> Finding:
    if not replicas:
        return not_run(f"None of the {kind} has enough examples to test.")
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
        shares=[replica.share for replica in replicas.values()],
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
    if replica.share < LEAST_SHARE:
        return f"it carries {replica.share:z.1%} of the site's effect"
    return None


def _signed_effects(patched: Patched) -> Floats:
    """`[contrasts, outputs]`: the candidate's mean effect, from the first value to the second."""
    in_contrast = membership(patched.swaps.contrast, len(patched.swaps.names))
    return ratio(in_contrast @ (patched.within * patched.swaps.signs), in_contrast.sum(1)[:, None])
