"""Two simpler methods that the audit is compared with: a bootstrapped swap test, and erasing a probe's direction."""

from itertools import combinations

import numpy as np
import torch
from torch import nn

from claimcard.calibration.cases import Case
from claimcard.calibration.planted import DECISION_MARGIN, flips_and_eligible
from claimcard.core.arrays import Flags, Indices, to_floats
from claimcard.core.stats import codes, ratio
from claimcard.data.examples import Examples
from claimcard.mechanism.fits import probe_direction
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.edits import Erase
from claimcard.network.subspace import Subspace

RESAMPLES = 400
RANDOM_DIRECTIONS = 59
MAX_PROBE_ROWS = 1000
TEST_ROWS = 128


def bootstrap_swap_outcome(case: Case, rng: np.random.Generator) -> str:
    """Decide by the strongest simple alternative: swap the input, count the flips, and bootstrap the flip rate.

    The result is `use` if any flip rate's 95% interval is above the margin, and `clear` if every one-sided 95% upper
    bound is below it. This baseline gets the same information as the audit: the operating point, the margin, the
    classes, the subgroups and the groups to resample. It skips pairs whose members are identical.
    """
    examples = case.examples
    deployment = case.deployment
    assert examples.pair is not None
    with torch.no_grad():
        raw = to_floats(case.subject.module(torch.as_tensor(examples.inputs.items))).reshape(len(examples), -1)
    decided = deployment.decided(np.diff(raw) if raw.shape[1] == 2 else raw)
    members = np.lexsort((examples.pair.codes, examples.concept.codes)).reshape(len(examples.concept.values), -1)
    digests = np.array(examples.inputs.digests())
    bounds = []
    for first, second in combinations(members, 2):
        differ = digests[first] != digests[second]
        subgroups = [column.codes[first] == code for column in examples.by for code in range(len(column.values))]
        for mask in (differ, *(differ & subgroup for subgroup in subgroups)):
            changed, eligible = flips_and_eligible(
                decided[first[mask]], decided[second[mask]], deployment.output == "logits"
            )
            bounds += _bootstrap(changed, eligible, (examples.group or examples.pair).codes[first[mask]], rng)
    lower, upper = np.max(bounds, axis=0)
    return "use" if lower > DECISION_MARGIN else "clear" if upper < DECISION_MARGIN else "inconclusive"


def _bootstrap(changed: Flags, eligible: Flags, group: Indices, rng: np.random.Generator) -> list[list[float]]:
    """Return bootstrap lower and upper bounds on each output's flip rate."""
    group = codes(group)
    draws = rng.multinomial(group.max() + 1, np.full(group.max() + 1, 1 / (group.max() + 1)), RESAMPLES)
    weights = draws[:, group].astype(float)
    return np.percentile(ratio(weights @ changed, weights @ eligible), [2.5, 95], axis=0).T.tolist()


def probe_erasure_says_used(model: nn.Module, examples: Examples, site: str, rng: np.random.Generator) -> bool:
    """Decide by the common method: erase a probe's direction, and compare the effect with random directions.

    The concept counts as used if the mean change of probability is above the random directions' 95th percentile.
    """
    subject = Subject(model)
    rows = rng.permutation(len(examples))[:MAX_PROBE_ROWS]
    inputs = examples.inputs.batch(rows)
    probe = probe_direction(subject.capture(inputs, [site])[site], examples.concept.codes[rows])
    baselines = [
        Subspace.orthogonal(direction, probe.centre) for direction in rng.normal(size=(RANDOM_DIRECTIONS, probe.width))
    ]
    raw = to_floats(subject.run(inputs[:TEST_ROWS], [(), *(Erase(site, subspace) for subspace in (probe, *baselines))]))
    outputs = Outputs.of(raw[0], "logits")
    probabilities = outputs.probabilities(outputs.logits(raw))
    assert probabilities is not None
    effect, *controls = abs(probabilities[1:] - probabilities[0]).mean((1, 2))
    return bool(effect > np.percentile(controls, 95))
