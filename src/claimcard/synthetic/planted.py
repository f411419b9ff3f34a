"""Planted models, their examples, and their true effects."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.stats import ortho_group
from torch import Tensor, nn

from claimcard.core.arrays import Flags
from claimcard.data.examples import Examples
from claimcard.synthetic.kinds import CONCEPT, FEATURES, NOISE, SIGN, SPARE, TASK, Kind, put
from claimcard.synthetic.truth import Truth, true_effect

TRUTH_PAIRS = 40_000
STRENGTHS = np.concatenate([[0], np.geomspace(0.004, 40, 48)])


class Basis(nn.Module):
    """A site: features written in a rotated or sheared basis."""

    matrix: Tensor
    inverse: Tensor

    def __init__(self, width: int, sheared: bool, rng: np.random.Generator) -> None:
        super().__init__()
        matrix = ortho_group.rvs(width, random_state=rng)
        if sheared:
            mixing = np.eye(width) + np.triu(rng.normal(size=(width, width)), 1) * 1.5 / np.sqrt(width)
            matrix = (mixing * np.exp(rng.normal(0, 0.5, width))).T @ matrix
        self.register_buffer("matrix", torch.tensor(matrix, dtype=torch.float32))
        self.register_buffer("inverse", torch.tensor(np.linalg.inv(matrix), dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.matrix

    def features(self, state: Tensor) -> Tensor:
        return state @ self.inverse


class Planted(nn.Module):
    """The sites `main` and perhaps `side` feed `later`, which holds the two parts of the logit apart."""

    def __init__(self, kind: Kind, strength: float, width: int, sheared: bool, rng: np.random.Generator) -> None:
        super().__init__()
        self.kind = kind
        self.strength = strength
        self.main = Basis(width, sheared, rng)
        self.later = Basis(width, sheared, rng)
        self.side = Basis(width, sheared, rng) if kind.side else None

    def forward(self, x: Tensor) -> Tensor:
        main = side = self.main.features(self.main(self.kind.main(x)))
        if self.side and self.kind.side:
            side = self.side.features(self.side(self.kind.side(x)))
        parts = put(main, (TASK, self.kind.task(main)), (SPARE, self.strength * self.kind.effect(main, side)))
        later = self.later.features(self.later(parts))
        return later[:, TASK] + later[:, SPARE]


@dataclass(frozen=True)
class Population:
    """Where inputs come from. With confounding, the concept goes with the label."""

    width: int = FEATURES
    confounded: bool = False

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Inputs with the concept's feature at its neutral value, and their labels."""
        label = rng.choice([-1.0, 1.0], rows)
        inputs = rng.normal(size=(rows, self.width))
        inputs[:, TASK] = label + 0.5 * inputs[:, TASK]
        inputs[:, CONCEPT] = rng.uniform(-0.3, 0.3, rows) + 0.4 * self.confounded * label
        inputs[:, SIGN] = np.sign(inputs[:, SIGN])
        return torch.tensor(inputs, dtype=torch.float32), torch.tensor(label)

    def pairs(self, count: int, rng: np.random.Generator, group_size: int = 1) -> Examples:
        """Each input under both values. The pairs of a group share their task feature and most of their noise."""
        inputs, label = self.draw(count, rng)
        group = torch.arange(count) // group_size * group_size
        if group_size > 1:
            shared = 0.8 * torch.tensor(rng.normal(size=count))[group] + 0.6 * inputs[:, NOISE]
            inputs, label = put(inputs, (TASK, inputs[group, TASK]), (NOISE, shared)), label[group]
        ids = torch.arange(count).repeat_interleave(2)
        concept = torch.tensor([-1, 1]).repeat(count)
        return Examples(with_concept(inputs[ids], concept), concept, label[ids], ids, group[ids])

    def singles(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Neutral inputs, concept values and labels. Confounded values agree with the label 80% of the time."""
        inputs, label = self.draw(count, rng)
        return (
            inputs,
            torch.where(torch.tensor(rng.random(count)) < (0.8 if self.confounded else 0.5), label, -label),
            label,
        )


def with_concept(inputs: Tensor, concept: Tensor | float) -> Tensor:
    return put(inputs, (CONCEPT, inputs[:, CONCEPT] + concept))


@cache
def _parts(kind: Kind, confounded: bool, pairs: int) -> dict[tuple[int, int], tuple[Tensor, Tensor]]:
    """The logit's two parts on a large sample, for each concept value at `main` and each at `side`."""
    inputs = Population(FEATURES, confounded).draw(pairs, np.random.default_rng(0))[0].double()
    mains = [kind.main(with_concept(inputs, value)) for value in (-1, 1)]
    sides = [kind.side(with_concept(inputs, value)) for value in (-1, 1)] if kind.side else mains
    return {(m, s): (kind.task(mains[m]), kind.effect(mains[m], sides[s])) for m in (0, 1) for s in (0, 1)}


@cache
def _labels(confounded: bool, pairs: int) -> Flags:
    return Population(FEATURES, confounded).draw(pairs, np.random.default_rng(0))[1].numpy() > 0


@lru_cache(maxsize=256)
def truth(kind: Kind, strength: float, confounded: bool, place: str = "input", pairs: int = TRUTH_PAIRS) -> Truth:
    """The effect of changing the concept at `input`, `main`, `side` or `later`, straight from the kind's formulas."""
    logit = {key: (task + strength * effect).numpy() for key, (task, effect) in _parts(kind, confounded, pairs).items()}
    label = _labels(confounded, pairs)
    raised = {"main": (1, 0), "side": (0, 1)}.get(place, (1, 1)) if kind.side else (1, 1)
    return true_effect(logit[0, 0], logit[1, 1], logit[raised], logit[1 - raised[0], 1 - raised[1]], label=label)


@cache
def _curve(kind: Kind, confounded: bool, place: str) -> list[Truth]:
    return [truth(kind, strength, confounded, place) for strength in STRENGTHS]


def strength_for(kind: Kind, multiple: float, confounded: bool, place: str, *scales: str) -> float:
    """The strength at which the effect is this multiple of the margin, on whichever of the scales it is largest."""
    reached = [max(found.multiple(scale) for scale in scales) >= multiple for found in _curve(kind, confounded, place)]
    if not multiple or reached[0]:
        return 0.0
    step = reached.index(True)

    def excess(strength: float) -> float:
        found = truth(kind, strength, confounded, place)
        return max(found.multiple(scale) for scale in scales) - multiple

    return float(brentq(excess, STRENGTHS[step - 1], STRENGTHS[step], rtol=1e-3))
