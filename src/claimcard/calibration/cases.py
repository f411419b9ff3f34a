"""The cases of the confusion table. Each is a model, its examples, and its ground truth."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from claimcard.calibration.deployed import (
    DEPLOYMENTS,
    Deployed,
    Deployment,
    strength_near,
    true_error_change,
    true_flip_rate,
    true_scores,
)
from claimcard.calibration.planted import (
    DECISION_MARGIN,
    KINDS,
    NOISE,
    Planted,
    Population,
    Truth,
    strength_for,
    truth,
    with_concept,
)
from claimcard.calibration.trained import TRAINED_MODELS, trained_model
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.evidence.measurements import Verdict
from claimcard.model.subject import Subject

WIDTHS = (6, 64, 256)
AGREEMENTS = (0.5, 0.52, 0.55, 0.6, 0.75, 0.98)
TRAINED_SEEDS = 4
NO_EFFECT_FRACTION = 0.1
MIN_MULTIPLE = 0.1
MAX_MULTIPLE = 6.0
BINARY = Deployment(lambda x, c: x)  # The default operating point, at which a positive logit is a positive decision.


@dataclass(frozen=True, eq=False)
class Case:
    """A model with its examples and its ground truth.

    Attributes:
        share: The true flip rate: the maximum over the whole population, each class and each subgroup.
        scores: The true effect on the other scales that can show use, as a multiple of their margin.
        errors: If there are labels, the true net change in false positives or false negatives.
        sites: The true effect at each site, if known. `input` applies to every site that all paths go through.
        name: The special verdict that is expected for the card, or for the site `main`.
    """

    subject: Subject
    examples: Examples
    share: float
    scores: float
    deployment: Deployment = BINARY
    sites: dict[str, Truth] = field(default_factory=dict)
    name: Verdict | None = None
    errors: float = 0.0
    steering: dict[str, Tensor] | None = None


def run_setting(index: int) -> tuple[Population, bool]:
    """Return the population of a run, and whether its basis is sheared. Twelve runs cover every combination."""
    return Population(WIDTHS[index % 3], confounded=bool(index // 3 % 2)), bool(index // 6 % 2)


def make_case(name: str, index: int, size: int, paired: bool, seed: int) -> Case:
    """Draw a case. A tenth of the planted effects are zero, and the rest are log-uniform around the margin."""
    rng = stream(seed, f"{name} {index} {size} {paired}")
    if name in TRAINED_MODELS:
        fit = trained_model(name, AGREEMENTS[index % len(AGREEMENTS)], index // len(AGREEMENTS) % TRAINED_SEEDS)
        true = fit.truth
        pairs = fit.pairs(size, rng)
        return Case(Subject(fit.model), pairs, true.share, true.in_scores, sites={"input": true}, errors=true.errors)
    multiple = float(np.exp(rng.uniform(np.log(MIN_MULTIPLE), np.log(MAX_MULTIPLE))))
    multiple *= rng.random() >= NO_EFFECT_FRACTION
    if name in DEPLOYMENTS:
        return deployed_case(DEPLOYMENTS[name], strength_near(DEPLOYMENTS[name], multiple), index, size, rng)
    return _planted_case(name, multiple, index, size, paired, rng)


def deployed_case(kind: Deployment, strength: float, index: int, size: int, rng: np.random.Generator) -> Case:
    width = WIDTHS[index % 2]
    subject = Subject(Deployed(kind, strength, width, sheared=bool(index // 2 % 2), rng=rng), output=kind.output)
    return Case(
        subject,
        kind.pairs(kind.inputs(size, width, rng), rng),
        true_flip_rate(kind, strength),
        true_scores(kind, strength),
        kind,
        errors=true_error_change(kind, strength),
    )


def _planted_case(name: str, multiple: float, index: int, size: int, paired: bool, rng: np.random.Generator) -> Case:
    kind = KINDS[name]
    population, sheared = run_setting(index)
    place, scale = kind.calibrated_on
    strength = strength_for(kind, multiple, population.confounded, "input", "decisions", scale)
    model = Planted(kind, strength, population.width, sheared, rng)
    places = ["input", "main", "side"] if kind.side else ["input"]
    truths = {place: truth(kind, strength, population.confounded, place) for place in places}
    true = truths["input"]
    expected = None
    if truths[place].multiple(scale) >= 2:
        expected = kind.strong
    elif max(map(true.multiple, ("decisions", "logit", "probability"))) <= 0.5 and true.errors <= DECISION_MARGIN / 2:
        expected = kind.null_verdict
    return Case(
        Subject(model),
        population.pairs(size, rng) if paired else unpaired_examples(population, size, rng),
        true.share,
        true.in_scores,
        sites=truths,
        name=expected,
        errors=true.errors,
        steering={"main": model.main.matrix[NOISE]} if kind.null_verdict is Verdict.CONTROLLABLE else None,
    )


def unpaired_examples(population: Population, size: int, rng: np.random.Generator) -> Examples:
    inputs, concept, label = population.singles(size, rng)
    return Examples(with_concept(inputs, concept), concept, label)
