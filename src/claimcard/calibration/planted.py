"""Planted models, their examples, and their true effects."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import ortho_group
from torch import Tensor, nn

from claimcard.core.arrays import Flags, Floats
from claimcard.data.examples import Examples
from claimcard.evidence.measurements import Verdict

# MERGED: The kinds of planted model, each as formulas on named features.
# MERGED: An input's first columns are the task feature, the concept's feature, a sign and a standard normal number. All the
# MERGED: others are filler. A model stores features at its sites, and its logit is the task's part plus the concept's part.


TASK, CONCEPT, SIGN, NOISE, SPARE = range(5)
FEATURES = 6
PENTAGON = torch.tensor([[math.cos(0.4 * math.pi * k), math.sin(0.4 * math.pi * k)] for k in range(5)])

Code = Callable[[Tensor], Tensor]


def put(features: Tensor, *columns: tuple[int, Tensor | float]) -> Tensor:
    """A copy of the features with some columns replaced."""
    features = features.clone()
    for column, values in columns:
        features[:, column] = values
    return features


@dataclass(frozen=True)
class Kind:
    """A planted mechanism.

    Attributes:
        effect: The concept's part of the logit at strength 1, from the features at the sites `main` and `side`.
        main, side: What those sites store. Most kinds have no `side`.
        task: The rest of the logit, from `main`.
        strong: The verdict when the effect is well beyond the margin. None if it only ever leaks, inside the margin.
        quiet: The verdict of the site `main` when the effect is inside the margin, where that is special.
        dial: The place and scale on which a strong effect is set.
    """

    effect: Callable[[Tensor, Tensor], Tensor] = lambda main, side: main[:, CONCEPT]
    main: Code = lambda x: x
    side: Code | None = None
    task: Code = lambda main: 2 * main[:, TASK]
    strong: Verdict | None = Verdict.USED
    quiet: Verdict | None = None
    dial: tuple[str, str] = ("input", "probability")


def _clear(height: float) -> Code:
    """A task whose examples are all far from the boundary."""
    return lambda main: height * main[:, TASK].sign() + main[:, TASK]


def _superposed(x: Tensor) -> Tensor:
    """Five sparse features in two dimensions. The concept is the first; each of the others is on for 10% of inputs."""
    other = (torch.special.ndtr(x[:, NOISE]) * 10).long()
    plane = x[:, CONCEPT, None].relu() * PENTAGON[0] + (other < 4)[:, None] * PENTAGON[1 + other % 4]
    return put(x, (CONCEPT, plane[:, 0]), (NOISE, plane[:, 1]))


def _with_knob(main: Tensor) -> Tensor:
    """The task, and a feature that the model reads but that no input moves."""
    return 2 * main[:, TASK] + 2 * main[:, NOISE]


KINDS = {
    "archive": Kind(lambda main, side: side[:, CONCEPT], lambda x: put(x, (CONCEPT, 0)), lambda x: x, strong=None),
    "shortcut": Kind(),
    "xor": Kind(lambda main, side: main[:, CONCEPT] * main[:, SIGN], strong=Verdict.CONDITIONAL),
    "redundant": Kind(
        lambda main, side: torch.maximum(main[:, CONCEPT], side[:, CONCEPT]),
        side=lambda x: x,
        strong=Verdict.REDUNDANT,
        dial=("main", "probability"),
    ),
    "weak gate": Kind(
        lambda main, side: main[:, CONCEPT].tanh(),
        main=lambda x: put(x, (CONCEPT, 0.3 * x[:, CONCEPT] + x[:, NOISE]), (NOISE, 0)),
    ),
    "reconstruction": Kind(
        lambda main, side: main[:, NOISE] * main[:, SIGN], main=lambda x: put(x, (NOISE, x[:, CONCEPT] * x[:, SIGN]))
    ),
    "nonlinear code": Kind(
        lambda main, side: main[:, CONCEPT].abs() - 2,
        main=lambda x: put(x, (CONCEPT, (2 + x[:, CONCEPT]) * x[:, SIGN])),
    ),
    "superposed": Kind(lambda main, side: (main[:, CONCEPT] - 0.3).relu(), main=_superposed),
    "steerable": Kind(main=lambda x: put(x, (NOISE, 0)), task=_with_knob, strong=None, quiet=Verdict.CONTROLLABLE),
    "off manifold": Kind(
        task=lambda main: 2 * main[:, TASK] + 3 * (main[:, CONCEPT].abs() - 2).relu(),
        strong=None,
        quiet=Verdict.OFF_MANIFOLD,
    ),
    "dormant": Kind(
        lambda main, side: main[:, SPARE], main=lambda x: put(x, (NOISE, 0), (SPARE, x[:, CONCEPT])), task=_with_knob
    ),
    "gain": Kind(
        lambda main, side: _clear(6)(main) * main[:, CONCEPT].sign(),
        task=_clear(6),
        strong=Verdict.CONFIDENCE_ONLY,
        dial=("input", "logit"),
    ),
    "clear cases": Kind(task=_clear(14), dial=("input", "gain_free")),
}

# For the checks of intervals and power: an effect that differs from input to input.
VARIED = Kind(lambda main, side: main[:, CONCEPT] * (1 + main[:, NOISE]))


# MERGED: True effects from a whole population, computed plainly and apart from the audit's own statistics.


MARGINS = {"logit": (0.1, 0.2), "probability": (0.1, 0.2), "gain_free": (0.2, 0.4)}
DECISION_MARGIN = 0.05


@dataclass(frozen=True)
class Truth:
    """The mean change of logit, (M, R) on each scale, the flip rate, and the net change of errors."""

    mean: float
    scales: dict[str, tuple[float, float]]
    share: float
    errors: float = 0.0

    def multiple(self, scale: str) -> float:
        """The effect, as a multiple of the default margin on that scale."""
        if scale == "decisions":
            return self.share / DECISION_MARGIN
        return max(abs(value) / margin for value, margin in zip(self.scales[scale], MARGINS[scale], strict=True))

    @property
    def in_scores(self) -> float:
        """The multiple of the margin on whichever other scale can show a classifier's use."""
        return max(self.multiple("probability"), min(self.multiple("logit"), self.multiple("gain_free")))


def true_effect(
    low: Floats, high: Floats, raised: Floats, lowered: Floats, among: Flags | None = None, label: Flags | None = None
) -> Truth:
    """From the logits at each concept value, and those of low runs patched up and of high runs patched down.

    `among` marks a group of the pairs. Its effect is still in the σ of them all.
    """
    unedited = np.concatenate([low, high])
    inside = slice(None) if among is None else np.tile(among, 2)
    start = np.concatenate([low, lowered])[inside]
    end = np.concatenate([raised, high])[inside]
    middle = (start + end) / 2
    gain = np.cov(end - start, middle)[0, 1] / middle.var(ddof=1) if middle.var() > 1e-12 else 0.0
    changes = {
        "logit": (end - start) / unedited.std(),
        "probability": (expit(end) - expit(start)) / max(expit(unedited).std(), 0.1),
        "gain_free": (end - start - gain * middle) / unedited.std(),
    }
    scales = {scale: (float(change.mean()), float(np.sqrt((change**2).mean()))) for scale, change in changes.items()}
    errors = 0.0 if label is None else error_change(start > 0, end > 0, np.tile(label, 2)[inside])
    return Truth(float((end - start).mean()), scales, largest_share(start[:, None] > 0, end[:, None] > 0), errors)


def error_change(first: Flags, second: Flags, label: Flags) -> float:
    """The larger net change of the false positives or the false negatives, over the cases that are ever wrong."""
    first, second = first != label, second != label
    return max(abs((1 * second - first)[own].sum()) / max((first | second)[own].sum(), 1) for own in (label, ~label))


def stakes(first: Flags, second: Flags, rivals: bool = False) -> tuple[Flags, Flags]:
    """From decisions `[pairs, outputs]` under each value: whether each changes, and whether it is at stake.

    Unless the outputs are rival classes, each is a yes or a no, and the rarer is the one at stake.
    """
    is_yes = rivals | (first.mean(0) + second.mean(0) <= 1)
    return first != second, np.where(is_yes, first | second, ~(first & second))


def largest_share(first: Flags, second: Flags, rivals: bool = False, groups: Iterable[Flags] = ()) -> float:
    """The largest share at stake that changes: in any one output over all the pairs, or pooled in any one group."""
    changed, at_stake = stakes(first, second, rivals)
    shares = list(changed.sum(0) / np.maximum(at_stake.sum(0), 1))
    for group in groups:
        changed, at_stake = stakes(first[group], second[group], rivals)
        shares.append(changed.sum() / max(at_stake.sum(), 1))
    return float(max(shares))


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
