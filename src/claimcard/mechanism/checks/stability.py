"""Stability: do probes fitted on disjoint halves agree and transfer to the other half, also under other splits?

A user's own subspace serves as the probe: it must decode the concept equally well in both halves.
"""

from dataclasses import replace

import numpy as np

from claimcard.core.errors import listing
from claimcard.core.stats import within
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.mechanism.candidates.experiment import Experiment, repeat_experiment, replica_figures
from claimcard.mechanism.diagnostics import MIN_AUC, held_out_probe
from claimcard.mechanism.states import split_in_half
from claimcard.network.runner import Runner

MAX_AUC_GAP = 0.05
PASS_MARK = f"both above {MIN_AUC}, and within {MAX_AUC_GAP} of each other"


def check(runner: Runner, experiment: Experiment) -> Finding:
    observed = experiment.observed
    split = experiment.fitting.split
    features = experiment.probed_features()
    penalty = experiment.measured.probe.penalty
    on_first = held_out_probe(observed, features, split.held_out, split.fit, penalty)
    on_second = held_out_probe(observed, features, split.fit, split.held_out, penalty)
    if on_first is None or on_second is None:
        return not_run("One half of the groups has a single concept value in each label.")

    first = within(observed.targets.label, on_first.scores).ravel()
    second = within(observed.targets.label, on_second.scores).ravel()
    correlation = first @ second / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
    aucs = f"AUC {on_first.auc:.3f} and {on_second.auc:.3f}"
    summary = (
        f"Probes fitted on the two halves score {aucs} on the opposite half, and their outputs have a correlation of "
        f"{correlation:z.2f}."
    )
    if experiment.is_user_supplied:
        summary = f"Your subspace scores {aucs} on the two halves."
    return judged(
        min(on_first.auc, on_second.auc) > MIN_AUC and abs(on_first.auc - on_second.auc) <= MAX_AUC_GAP,
        summary,
        PASS_MARK,
        aucs=[on_first.auc, on_second.auc],
        correlation=correlation,
    )


def across_seeds(runner: Runner, experiment: Experiment) -> Finding:
    """Resplit and refit the same rows. This adds no new data, so it counts only towards the `stable` rung."""
    fitting = experiment.fitting
    if not fitting.options.seeds:
        return not_run("No other seeds were declared (--replicate-seed).")
    seeds = [seed for seed in dict.fromkeys(fitting.options.seeds) if seed != fitting.options.seed]
    if not seeds:
        return not_run(
            f"Seed {fitting.options.seed} is the audit's own seed, so it gives the same split. Name other seeds."
        )
    repeats = {}
    for seed in seeds:
        resplit = replace(fitting, split=split_in_half(experiment.observed, seed))
        repeats[f"seed {seed}"] = repeat_experiment(runner, experiment, resplit)
    failing = [name for name, repetition in repeats.items() if check(runner, repetition).status != "passed"]
    outcome = f"disagree under {listing(failing, 4)}" if failing else f"agree under all {len(seeds)} other seeds"
    shares = [repetition.held_out.share for repetition in repeats.values()]
    return judged(
        not failing,
        f"The halves {outcome}, and the candidate carries {listing(map(str, shares), 4)} of the site's effect. "
        "A new split of the same rows is not a replication.",
        f"in each split, AUCs {PASS_MARK}",
        **replica_figures({name: repetition.held_out for name, repetition in repeats.items()}),
        failing=failing,
    )
