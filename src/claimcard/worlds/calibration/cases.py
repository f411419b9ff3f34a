"""One run of the confusion table: a model, its examples, and what is true of it."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from claimcard.auditing.evidence import Verdict
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.worlds.kinds import KINDS, NOISE
from claimcard.worlds.learned import LEARNED, learned
from claimcard.worlds.planted import Planted, Population, strength_for, truth, with_concept
from claimcard.worlds.truth import Truth

WIDTHS = (6, 64, 256)
NEAR_SHARE = 0.6
TRAINED_SEEDS = 3


@dataclass(frozen=True, eq=False)
class Case:
    """`truths` has the input's and each site's. `name` is the verdict due to the card, or to the site `main`."""

    model: nn.Module
    examples: Examples
    truths: dict[str, Truth]
    name: Verdict | None = None
    steering: dict[str, Tensor] | None = None


def setting(index: int) -> tuple[Population, bool]:
    """Twelve runs in a row cover every width, with and without confounding, rotated and sheared."""
    return Population(WIDTHS[index % 3], confounded=bool(index // 3 % 2)), bool(index // 6 % 2)


def make_case(name: str, index: int, size: int, paired: bool, seed: int) -> Case:
    """Strong and null effects are equally likely, and most lie as near the margin as the error rates allow."""
    rng = stream(seed, f"{name} {index} {size} {paired}")
    if name in LEARNED:
        found = learned(name, 0.98 if index % 2 else 0.5, index // 2 % TRAINED_SEEDS)
        return Case(found.model, found.pairs(size, rng), {"input": found.truth})
    kind, (population, sheared) = KINDS[name], setting(index)
    strong, near = kind.strong is not None and rng.random() < 0.5, rng.random() < NEAR_SHARE
    if strong:
        multiple = rng.uniform(2, 2.5) if near else rng.uniform(2.5, 3.5)
        strength = strength_for(kind, multiple, population.confounded, *kind.dial)
    else:
        multiple = rng.uniform(0.4, 0.5) if near else 0.0
        strength = strength_for(kind, multiple, population.confounded, "input", "logit", "probability")
    model = Planted(kind, strength, population.width, sheared, rng)
    places = ["input", "main", "side"] if kind.side else ["input"]
    return Case(
        model,
        population.pairs(size, rng) if paired else unpaired_examples(population, size, rng),
        {place: truth(kind, strength, population.confounded, place) for place in places},
        kind.strong if strong else kind.quiet,
        {"main": model.main.matrix[NOISE]} if kind.quiet is Verdict.CONTROLLABLE else None,
    )


def unpaired_examples(population: Population, size: int, rng: np.random.Generator) -> Examples:
    inputs, concept, label = population.singles(size, rng)
    return Examples(with_concept(inputs, concept), concept, label)
