"""The strongest simple alternative: swap the input, count the flips, and bootstrap them.

It is given all that the audit is: the operating point, the margin, the classes, the named groups and the groups to
resample. It leaves out pairs that repeat an input.
"""

from itertools import combinations

import numpy as np
import torch
from torch import nn

from claimcard.calibration.cases import Case
from claimcard.calibration.planted import DECISION_MARGIN, stakes
from claimcard.core.arrays import Flags, Indices, to_floats
from claimcard.core.stats import codes, ratio
from claimcard.data.examples import Examples
from claimcard.mechanism.fits import probe_direction
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.edits import Erase
from claimcard.network.subspace import Subspace

RESAMPLES = 400


def plain_swap_answer(case: Case, rng: np.random.Generator) -> str:
    """`use` if any share's 95% interval lies above the margin, and `clear` if every one-sided 95% bound is below."""
    examples = case.examples
    kind = case.deployment
    assert examples.pair is not None
    with torch.no_grad():
        raw = to_floats(case.subject.module(torch.as_tensor(examples.inputs.items))).reshape(len(examples), -1)
    decided = kind.decided(np.diff(raw) if raw.shape[1] == 2 else raw)
    members = np.lexsort((examples.pair.codes, examples.concept.codes)).reshape(len(examples.concept.values), -1)
    digests = np.array(examples.inputs.digests())
    bounds = []
    for first, second in combinations(members, 2):
        differ = digests[first] != digests[second]
        named = [column.codes[first] == code for column in examples.by for code in range(len(column.values))]
        for among in (differ, *(differ & inside for inside in named)):
            changed, at_stake = stakes(decided[first[among]], decided[second[among]], kind.output == "logits")
            bounds += _bootstrap(changed, at_stake, (examples.group or examples.pair).codes[first[among]], rng)
    lower, upper = np.max(bounds, axis=0)
    return "use" if lower > DECISION_MARGIN else "clear" if upper < DECISION_MARGIN else "inconclusive"


def _bootstrap(changed: Flags, at_stake: Flags, group: Indices, rng: np.random.Generator) -> list[list[float]]:
    """A lower and an upper bound on the share of each output."""
    group = codes(group)
    draws = rng.multinomial(group.max() + 1, np.full(group.max() + 1, 1 / (group.max() + 1)), RESAMPLES)
    weights = draws[:, group].astype(float)
    return np.percentile(ratio(weights @ changed, weights @ at_stake), [2.5, 95], axis=0).T.tolist()


# MERGED: The usual recipe, to compare with: erase the probe's direction, and see whether that beats random directions.


DIRECTIONS = 59
MOST_ROWS = 1000
TESTED_ROWS = 128


def usual_recipe_says_used(model: nn.Module, examples: Examples, site: str, rng: np.random.Generator) -> bool:
    """Whether the mean change of probability is above the 95th percentile of those of random directions."""
    subject = Subject(model)
    rows = rng.permutation(len(examples))[:MOST_ROWS]
    inputs = examples.inputs.batch(rows)
    found = probe_direction(subject.capture(inputs, [site])[site], examples.concept.codes[rows])
    others = [Subspace.orthogonal(direction, found.centre) for direction in rng.normal(size=(DIRECTIONS, found.width))]
    raw = to_floats(subject.run(inputs[:TESTED_ROWS], [(), *(Erase(site, subspace) for subspace in (found, *others))]))
    outputs = Outputs.of(raw[0], "logits")
    probabilities = outputs.probabilities(outputs.logits(raw))
    assert probabilities is not None
    own, *controls = abs(probabilities[1:] - probabilities[0]).mean((1, 2))
    return bool(own > np.percentile(controls, 95))
