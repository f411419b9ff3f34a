"""The usual recipe, to compare with: erase the probe's direction, and see whether that beats random directions."""

import numpy as np
from torch import nn

from claimcard.core.arrays import to_floats
from claimcard.core.edits import Erase
from claimcard.core.outputs import Outputs
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.geometry.fits import probe_direction
from claimcard.models.subject import Subject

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
