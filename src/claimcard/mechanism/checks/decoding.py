"""Baselines for a probe's score: shuffled labels, a control task, a nonlinear probe, and a probe on the raw input."""

from dataclasses import replace

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.stats import codes
from claimcard.evidence.card.findings import Finding, judged, measured, not_run
from claimcard.evidence.probes import probe, quadratic_probe
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.diagnostics import DECODABLE_PASS_MARK
from claimcard.network.inspection import input_features, token_types
from claimcard.network.runner import Runner

INPUT_CLUSTERS = 32
MIN_TYPES = 4


def shuffled_labels(runner: Runner, experiment: Experiment) -> Finding:
    """Does a held-out probe beat the same probe on concept values shuffled within the task label?"""
    score = experiment.decoding(experiment.probed_features())
    if score is None:
        return not_run("The held-out half has a single concept value in each label.")
    split = experiment.fitting.split
    probe_name = "your subspace" if experiment.is_user_supplied else "ridge"
    decoder = f"a ridge probe fitted on {len(split.fit):,} examples"
    if experiment.is_user_supplied:
        decoder = "only the coordinates in your subspace"
    return judged(
        score.is_decodable,
        f"AUC {score.auc:.3f} (lower bound {score.low:.3f}) on {len(split.held_out):,} held-out examples, and "
        f"{score.shuffled_auc:.3f} with shuffled labels, using {decoder}.",
        DECODABLE_PASS_MARK,
        auc=score.auc,
        low=score.low,
        high=score.high,
        shuffled_auc=score.shuffled_auc,
        probe=probe_name,
        penalty=experiment.measured.probe.penalty,
        examples=len(split.held_out),
        folds=1,
    )


def control_task(runner: Runner, experiment: Experiment) -> Finding:
    """Can the probe learn an arbitrary label for each type of input equally well (Hewitt and Liang 2019)?

    There is no pass mark: a concept that is a property of words ties with its control task, and may still be used.
    """
    observed = experiment.observed
    targets = experiment.observed.targets
    types, kind = _input_types(experiment)
    type_count = types.max() + 1
    if type_count < MIN_TYPES:
        return not_run(f"The inputs have fewer than {MIN_TYPES} distinct types to label.")
    # Each type gets one row's value. The rows are evenly spaced over the sorted values, to preserve their frequencies.
    evenly_spaced = np.linspace(0, len(types) - 1, type_count).astype(int)
    representatives = np.lexsort(targets.values.T)[evenly_spaced]
    donors = observed.rng("control task").permutation(representatives)[types]
    task = replace(targets, values=targets.values[donors], classes=targets.classes[donors], label=0 * targets.label)
    score = probe(experiment.states, task, observed.seed)
    selectivity = experiment.measured.probe.auc - score.auc
    return measured(
        f"Arbitrary labels on {type_count} {kind} are decoded with AUC {score.auc:.2f}, so the selectivity is "
        f"{selectivity:+z.2f}; {score.description}.",
        auc=score.auc,
        selectivity=selectivity,
        types=type_count,
    )


def _input_types(experiment: Experiment) -> tuple[Indices, str]:
    """Return each input's type (its word for texts, and otherwise its cluster), and what the types are called."""
    observed = experiment.observed
    words = token_types(observed.model.inputs, experiment.site, observed.rows)
    if words is not None:
        return codes(words), "words"
    from sklearn.cluster import KMeans  # Slow to import, and most audits skip this.

    features = input_features(observed.model.inputs, observed.rows)
    clusters = min(INPUT_CLUSTERS, len(np.unique(features, axis=0)))
    return codes(KMeans(clusters, n_init=1, random_state=observed.seed % 2**32).fit_predict(features)), "input clusters"


def nonlinear_probe(runner: Runner, experiment: Experiment) -> Finding:
    """Does a nonlinear probe decode the concept better than the linear one?"""
    score = quadratic_probe(experiment.states, experiment.observed.targets, experiment.observed.seed)
    return measured(
        f"AUC {score.auc:.2f}, compared with {experiment.measured.probe.auc:.2f} for the linear probe; "
        f"{score.description}.",
        **dict(score),
    )


def input_alone(runner: Runner, experiment: Experiment) -> Finding:
    """Does the representation add information, or can the same probe decode the concept from the raw input?"""
    observed = experiment.observed
    score = probe(input_features(observed.model.inputs, observed.rows), observed.targets, observed.seed)
    gain = experiment.measured.probe.auc - score.auc
    return measured(
        f"The input alone gives AUC {score.auc:.2f}, so the model adds {gain:+z.2f}; {score.description}.",
        auc=score.auc,
        gain=gain,
    )
