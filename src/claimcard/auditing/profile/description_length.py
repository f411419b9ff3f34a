"""How much do the states shorten a code for the concept? The online code of Voita and Titov (2020)."""

from itertools import pairwise

import numpy as np

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes, within

ORDER, DECISION = 23, "record"
CUTS = np.array([0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100]) / 100
MOST_ROWS = 2000
STRENGTH = 1.0


def online_bits(states: Floats, classes: Indices) -> float:
    """Each block of rows is coded by a probe that was trained on all the rows before it."""
    from sklearn.linear_model import LogisticRegression  # Slow to import, and most audits skip this.

    count = classes.max() + 1
    ends = np.unique(np.maximum((CUTS * len(classes)).astype(int), 2))
    bits = ends[0] * np.log2(count)
    for start, stop in pairwise(ends):
        chances = np.zeros((stop - start, count))
        if len(seen := np.unique(classes[:start])) > 1:
            model = LogisticRegression(C=STRENGTH, max_iter=1000).fit(states[:start], classes[:start])
            chances[:, seen] = model.predict_proba(states[start:stop])
        # One imagined row of each class keeps an unseen one from costing infinitely many bits.
        chances = (start * chances + 1) / (start * chances + 1).sum(1, keepdims=True)
        bits -= np.log2(chances[np.arange(stop - start), classes[start:stop]]).sum()
    return float(bits)


def run(trial: Trial) -> Finding:
    targets = trial.study.targets
    groups = codes(targets.group)
    rows = np.argsort(trial.rng("description length").permutation(groups.max() + 1)[groups], kind="stable")[:MOST_ROWS]
    states = within(targets.label, trial.states)[rows]
    classes = codes(targets.categories[rows])
    if not classes.max() or not states.std():
        return not_run("The states or the concept do not vary.")
    bits, uniform = online_bits(states / states.std(), classes), len(rows) * np.log2(classes.max() + 1)
    return measured(
        f"The concept takes {bits:,.0f} bits in place of {uniform:,.0f}, a compression of {uniform / bits:.1f}; "
        f"logistic, L2 with C = {STRENGTH:g}, {len(rows):,} examples.",
        bits=bits,
        compression=uniform / bits,
        examples=len(rows),
    )
