"""How much do the states shorten a code for the concept? The online code of Voita and Titov (2020)."""

from itertools import pairwise

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes, within
from claimcard.evidence.card.findings import Finding, measured, not_run
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.network.runner import Runner

CUTS = np.array([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100]) / 100
MOST_ROWS = 2000
STRENGTH = 1.0


def check(runner: Runner, experiment: Experiment) -> Finding:
    targets = experiment.observed.targets
    # Groups come in a random order, and each group's rows come together.
    groups = codes(targets.group)
    place_of_group = experiment.observed.rng("description length").permutation(groups.max() + 1)
    rows = np.argsort(place_of_group[groups], kind="stable")[:MOST_ROWS]
    states = within(targets.label, experiment.states)[rows]
    classes = codes(targets.categories[rows])
    if not classes.max() or not states.std():
        return not_run("The states or the concept do not vary.")
    bits = online_bits(states / states.std(), classes)
    uniform_bits = len(rows) * np.log2(classes.max() + 1)
    return measured(
        f"The concept takes {bits:,.0f} bits in place of {uniform_bits:,.0f}, a compression of "
        f"{uniform_bits / bits:.1f}; logistic, L2 with C = {STRENGTH:g}, {len(rows):,} examples.",
        bits=bits,
        compression=uniform_bits / bits,
        examples=len(rows),
    )


def online_bits(states: Floats, classes: Indices) -> float:
    """Each block of rows is coded by a probe that was trained on all the rows before it."""
    from sklearn.linear_model import LogisticRegression  # Slow to import, and most audits skip this.

    class_count = classes.max() + 1
    ends = np.unique(np.maximum((CUTS * len(classes)).astype(int), 2))
    bits = ends[0] * np.log2(class_count)  # The first block has no probe, and takes the uniform code.
    for start, stop in pairwise(ends):
        chances = np.zeros((stop - start, class_count))
        seen = np.unique(classes[:start])
        if len(seen) > 1:
            model = LogisticRegression(C=STRENGTH, max_iter=1000).fit(states[:start], classes[:start])
            chances[:, seen] = model.predict_proba(states[start:stop])
        # One imagined row of each class keeps an unseen one from costing infinitely many bits.
        counts = start * chances + 1
        chances = counts / counts.sum(1, keepdims=True)
        bits -= np.log2(chances[np.arange(stop - start), classes[start:stop]]).sum()
    return float(bits)
