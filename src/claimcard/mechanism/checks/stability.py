"""Do probes fitted on disjoint halves agree, and does each work on the other's half? Under other splits too?

A user's own subspace is itself the probe: it must read the concept equally well in both halves.
"""

from dataclasses import replace

import numpy as np

from claimcard.core.errors import listing
from claimcard.core.stats import within
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import size
from claimcard.mechanism.candidates.experiment import Experiment, repeat
from claimcard.mechanism.diagnostics import LEAST_AUC, transfer
from claimcard.mechanism.states import split_in_half
from claimcard.network.runner import Runner

AGREEMENT = 0.05
PASS_MARK = f"both above {LEAST_AUC}, and within {AGREEMENT}"


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    split = experiment.fitting.split
    features = experiment.probed_features()
    penalty = experiment.measured.probe.penalty
    on_first = transfer(observed, features, split.held_out, split.fit, penalty)
    on_second = transfer(observed, features, split.fit, split.held_out, penalty)
    if on_first is None or on_second is None:
        return not_run("One half of the groups has a single concept value in each label.")

    first = within(observed.targets.label, on_first.scores).ravel()
    second = within(observed.targets.label, on_second.scores).ravel()
    correlation = first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
    aucs = f"AUC {on_first.auc:.3f} and {on_second.auc:.3f}"
    summary = f"Probes from two halves score {aucs} on each other's, and correlate {correlation:z.2f}."
    if experiment.is_the_users_own:
        summary = f"Your subspace scores {aucs} on two halves."
    return judged(
        min(on_first.auc, on_second.auc) > LEAST_AUC and abs(on_first.auc - on_second.auc) <= AGREEMENT,
        summary,
        PASS_MARK,
        aucs=[on_first.auc, on_second.auc],
        correlation=correlation,
    )


def across_seeds(runner: Runner, experiment: Experiment) -> Finding:
    """The same rows are split and fitted again. That is no new evidence, so it speaks to `stable` alone."""
    fitting = experiment.fitting
    if not fitting.options.seeds:
        return not_run("No other seeds were declared (--replicate-seed).")
    seeds = [seed for seed in dict.fromkeys(fitting.options.seeds) if seed != fitting.options.seed]
    if not seeds:
        return not_run(f"Seed {fitting.options.seed} is the audit's own, and gives the same split. Name others.")
    again = {}
    for seed in seeds:
        resplit = replace(fitting, split=split_in_half(experiment.observed, seed))
        again[f"seed {seed}"] = repeat(runner, experiment, resplit)
    failing = [name for name, each in again.items() if check(runner, each).status != "passed"]
    outcome = f"not under {listing(failing, 4)}" if failing else f"under all {len(seeds)} other seeds"
    shares = [each.held_out.share for each in again.values()]
    return judged(
        not failing,
        f"The halves agree, {outcome}, and the candidate carries {listing(map(str, shares), 4)} of the site's effect. "
        "A new split of the same rows is no replication.",
        f"in each split, AUCs {PASS_MARK}",
        names=list(again),
        effects=[size(each.held_out.within) for each in again.values()],
        shares=[share.value for share in shares],
        shares_low=[share.low for share in shares],
        shares_high=[share.high for share in shares],
        failing=failing,
    )
