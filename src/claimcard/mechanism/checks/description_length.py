"""Minimum description length: how well do the activations compress the concept (Voita and Titov 2020)?"""

from itertools import pairwise

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes, within
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner

BLOCK_ENDS = np.array([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100]) / 100
MAX_ROWS = 2000
INVERSE_PENALTY = 1.0


def check(runner: Runner, experiment: Experiment) -> Finding:
    targets = experiment.observed.targets
    # Shuffle the groups, and keep each group's rows adjacent.
    groups = codes(targets.group)
    group_order = experiment.observed.rng("description length").permutation(groups.max() + 1)
    rows = np.argsort(group_order[groups], kind="stable")[:MAX_ROWS]
    states = within(targets.label, experiment.states)[rows]
    classes = codes(targets.categories[rows])
    if not classes.max() or not states.std():
        return not_run("The activations or the concept do not vary.")
    bits = online_bits(states / states.std(), classes)
    uniform_bits = len(rows) * np.log2(classes.max() + 1)
    return measured(
        f"The concept's code length is {bits:,.0f} bits, against {uniform_bits:,.0f} for a uniform code: a compression "
        f"of {uniform_bits / bits:.1f}; logistic, L2 with C = {INVERSE_PENALTY:g}, {len(rows):,} examples.",
        bits=bits,
        compression=uniform_bits / bits,
        examples=len(rows),
    )


def online_bits(states: Floats, classes: Indices) -> float:
    """Return the online code length: each block of rows is coded by a probe trained on all the rows before it."""
    from sklearn.linear_model import LogisticRegression  # Slow to import, and most audits skip this.

    class_count = classes.max() + 1
    ends = np.unique(np.maximum((BLOCK_ENDS * len(classes)).astype(int), 2))
    bits = ends[0] * np.log2(class_count)  # The first block has no probe, so it uses the uniform code.
    for start, stop in pairwise(ends):
        probabilities = np.zeros((stop - start, class_count))
        seen = np.unique(classes[:start])
        if len(seen) > 1:
            model = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000).fit(states[:start], classes[:start])
            probabilities[:, seen] = model.predict_proba(states[start:stop])
        # Add-one smoothing, so that an unseen class has a finite code length.
        counts = start * probabilities + 1
        probabilities = counts / counts.sum(1, keepdims=True)
        bits -= np.log2(probabilities[np.arange(stop - start), classes[start:stop]]).sum()
    return float(bits)
