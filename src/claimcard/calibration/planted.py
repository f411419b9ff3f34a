"""Planted models, their examples, and their true effects.

Each kind of planted model is a set of formulas on named features. An input's first columns are the task feature, the
concept feature, a random sign and a standard normal value, and the rest are filler. A model stores features at its
sites, and its logit is a task term plus a concept term.

True effects are computed from these formulas on a large sample, independently of the audit's own statistics.
"""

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

TASK, CONCEPT, SIGN, NOISE, SPARE = range(5)
FEATURES = 6
PENTAGON = torch.tensor([[math.cos(0.4 * math.pi * k), math.sin(0.4 * math.pi * k)] for k in range(5)])
MARGINS = {"logit": (0.1, 0.2), "probability": (0.1, 0.2), "gain_free": (0.2, 0.4)}
DECISION_MARGIN = 0.05
TRUTH_PAIRS = 40_000
STRENGTHS = np.concatenate([[0], np.geomspace(0.004, 40, 48)])

Transform = Callable[[Tensor], Tensor]


def with_columns(features: Tensor, *columns: tuple[int, Tensor | float]) -> Tensor:
    """Return a copy of the features with some columns replaced."""
    features = features.clone()
    for column, values in columns:
        features[:, column] = values
    return features


@dataclass(frozen=True)
class Kind:
    """A planted mechanism.

    Attributes:
        effect: The concept term of the logit at strength 1, from the features at the sites `main` and `side`.
        main, side: The features that those sites store. Most kinds have no `side`.
        task: The rest of the logit, from the features at `main`.
        strong: The expected verdict for an effect well beyond the margin. None if the kind is meant only as a leak
            within the margin.
        null_verdict: The special verdict, if any, expected at the site `main` for an effect within the margin.
        calibrated_on: The site and scale on which the size of a strong effect is set.
    """

    effect: Callable[[Tensor, Tensor], Tensor] = lambda main, side: main[:, CONCEPT]
    main: Transform = lambda x: x
    side: Transform | None = None
    task: Transform = lambda main: 2 * main[:, TASK]
    strong: Verdict | None = Verdict.USED
    null_verdict: Verdict | None = None
    calibrated_on: tuple[str, str] = ("input", "probability")


def _easy_task(height: float) -> Transform:
    """Return a task term that puts every example far from the decision boundary."""
    return lambda main: height * main[:, TASK].sign() + main[:, TASK]


def _superposed(x: Tensor) -> Tensor:
    """Encode five sparse features in two dimensions: the concept, and four that are each active for 10% of inputs."""
    other = (torch.special.ndtr(x[:, NOISE]) * 10).long()
    plane = x[:, CONCEPT, None].relu() * PENTAGON[0] + (other < 4)[:, None] * PENTAGON[1 + other % 4]
    return with_columns(x, (CONCEPT, plane[:, 0]), (NOISE, plane[:, 1]))


def _steerable_task(main: Tensor) -> Tensor:
    """Return the task term, plus a feature that the model reads but that no input changes."""
    return 2 * main[:, TASK] + 2 * main[:, NOISE]


KINDS = {
    "archive": Kind(
        lambda main, side: side[:, CONCEPT], lambda x: with_columns(x, (CONCEPT, 0)), lambda x: x, strong=None
    ),
    "shortcut": Kind(),
    "xor": Kind(lambda main, side: main[:, CONCEPT] * main[:, SIGN], strong=Verdict.CONDITIONAL),
    "redundant": Kind(
        lambda main, side: torch.maximum(main[:, CONCEPT], side[:, CONCEPT]),
        side=lambda x: x,
        strong=Verdict.REDUNDANT,
        calibrated_on=("main", "probability"),
    ),
    "weak gate": Kind(
        lambda main, side: main[:, CONCEPT].tanh(),
        main=lambda x: with_columns(x, (CONCEPT, 0.3 * x[:, CONCEPT] + x[:, NOISE]), (NOISE, 0)),
    ),
    "reconstruction": Kind(
        lambda main, side: main[:, NOISE] * main[:, SIGN],
        main=lambda x: with_columns(x, (NOISE, x[:, CONCEPT] * x[:, SIGN])),
    ),
    "nonlinear code": Kind(
        lambda main, side: main[:, CONCEPT].abs() - 2,
        main=lambda x: with_columns(x, (CONCEPT, (2 + x[:, CONCEPT]) * x[:, SIGN])),
    ),
    "superposed": Kind(lambda main, side: (main[:, CONCEPT] - 0.3).relu(), main=_superposed),
    "steerable": Kind(
        main=lambda x: with_columns(x, (NOISE, 0)), task=_steerable_task, strong=None, null_verdict=Verdict.CONTROLLABLE
    ),
    "off manifold": Kind(
        task=lambda main: 2 * main[:, TASK] + 3 * (main[:, CONCEPT].abs() - 2).relu(),
        strong=None,
        null_verdict=Verdict.OFF_MANIFOLD,
    ),
    "dormant": Kind(
        lambda main, side: main[:, SPARE],
        main=lambda x: with_columns(x, (NOISE, 0), (SPARE, x[:, CONCEPT])),
        task=_steerable_task,
    ),
    "gain": Kind(
        lambda main, side: _easy_task(6)(main) * main[:, CONCEPT].sign(),
        task=_easy_task(6),
        strong=Verdict.CONFIDENCE_ONLY,
        calibrated_on=("input", "logit"),
    ),
    "clear cases": Kind(task=_easy_task(14), calibrated_on=("input", "gain_free")),
}

# An effect that varies between inputs, for the checks of coverage and power.
VARIED = Kind(lambda main, side: main[:, CONCEPT] * (1 + main[:, NOISE]))


@dataclass(frozen=True)
class Truth:
    """A true effect: the mean change in logit, (M, R) on each scale, the flip rate, and the net change in errors."""

    mean: float
    scales: dict[str, tuple[float, float]]
    share: float
    errors: float = 0.0

    def multiple(self, scale: str) -> float:
        """Return the effect as a multiple of the default margin on that scale."""
        if scale == "decisions":
            return self.share / DECISION_MARGIN
        return max(abs(value) / margin for value, margin in zip(self.scales[scale], MARGINS[scale], strict=True))

    @property
    def in_scores(self) -> float:
        """The effect as a multiple of the margin, on the score scales that can show a classifier's use."""
        return max(self.multiple("probability"), min(self.multiple("logit"), self.multiple("gain_free")))


def true_effect(
    low: Floats, high: Floats, raised: Floats, lowered: Floats, among: Flags | None = None, label: Flags | None = None
) -> Truth:
    """Compute the true effect from the logits under each concept value, before and after patching.

    `raised` is the `low` rows patched with the high value, and `lowered` is the reverse. `among` selects a subgroup of
    the pairs, whose effect is still measured in the σ of all pairs.
    """
    unedited = np.concatenate([low, high])
    selected = slice(None) if among is None else np.tile(among, 2)
    start = np.concatenate([low, lowered])[selected]
    end = np.concatenate([raised, high])[selected]
    middle = (start + end) / 2
    gain = np.cov(end - start, middle)[0, 1] / middle.var(ddof=1) if middle.var() > 1e-12 else 0.0
    changes = {
        "logit": (end - start) / unedited.std(),
        "probability": (expit(end) - expit(start)) / max(expit(unedited).std(), 0.1),
        "gain_free": (end - start - gain * middle) / unedited.std(),
    }
    scales = {scale: (float(change.mean()), float(np.sqrt((change**2).mean()))) for scale, change in changes.items()}
    errors = 0.0 if label is None else error_change(start > 0, end > 0, np.tile(label, 2)[selected])
    return Truth(float((end - start).mean()), scales, max_flip_rate(start[:, None] > 0, end[:, None] > 0), errors)


def error_change(first: Flags, second: Flags, label: Flags) -> float:
    """Return the larger net change in false positives or false negatives, among cases wrong under either value."""
    first, second = first != label, second != label
    return max(abs((1 * second - first)[rows].sum()) / max((first | second)[rows].sum(), 1) for rows in (label, ~label))


def flips_and_eligible(first: Flags, second: Flags, exclusive: bool = False) -> tuple[Flags, Flags]:
    """Return two `[pairs, outputs]` masks: whether a decision flips, and whether it counts towards the flip rate.

    A pair is eligible if it gets the decision under either value. Unless the outputs are mutually `exclusive` classes,
    each output is a yes or a no, and the decision that counts is the rarer of the two.
    """
    is_yes = exclusive | (first.mean(0) + second.mean(0) <= 1)
    return first != second, np.where(is_yes, first | second, ~(first & second))


def max_flip_rate(first: Flags, second: Flags, exclusive: bool = False, groups: Iterable[Flags] = ()) -> float:
    """Return the largest flip rate: of any one output over all pairs, or of all outputs pooled in any one group."""
    changed, eligible = flips_and_eligible(first, second, exclusive)
    rates = list(changed.sum(0) / np.maximum(eligible.sum(0), 1))
    for group in groups:
        changed, eligible = flips_and_eligible(first[group], second[group], exclusive)
        rates.append(changed.sum() / max(eligible.sum(), 1))
    return float(max(rates))


class Basis(nn.Module):
    """A site that stores features in a rotated or sheared basis."""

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
    """A model whose site `main`, and optionally `side`, feeds `later`, which stores the logit's terms separately."""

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
        terms = with_columns(main, (TASK, self.kind.task(main)), (SPARE, self.strength * self.kind.effect(main, side)))
        later = self.later.features(self.later(terms))
        return later[:, TASK] + later[:, SPARE]


@dataclass(frozen=True)
class Population:
    """A distribution of inputs. If it is confounded, the concept is correlated with the label."""

    width: int = FEATURES
    confounded: bool = False

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Draw inputs with the concept feature at its neutral value, and their labels."""
        label = rng.choice([-1.0, 1.0], rows)
        inputs = rng.normal(size=(rows, self.width))
        inputs[:, TASK] = label + 0.5 * inputs[:, TASK]
        inputs[:, CONCEPT] = rng.uniform(-0.3, 0.3, rows) + 0.4 * self.confounded * label
        inputs[:, SIGN] = np.sign(inputs[:, SIGN])
        return torch.tensor(inputs, dtype=torch.float32), torch.tensor(label)

    def pairs(self, count: int, rng: np.random.Generator, group_size: int = 1) -> Examples:
        """Draw each input under both values. The pairs of a group share their task feature and most of their noise."""
        inputs, label = self.draw(count, rng)
        group = torch.arange(count) // group_size * group_size
        if group_size > 1:
            shared = 0.8 * torch.tensor(rng.normal(size=count))[group] + 0.6 * inputs[:, NOISE]
            inputs, label = with_columns(inputs, (TASK, inputs[group, TASK]), (NOISE, shared)), label[group]
        ids = torch.arange(count).repeat_interleave(2)
        concept = torch.tensor([-1, 1]).repeat(count)
        return Examples(with_concept(inputs[ids], concept), concept, label[ids], ids, group[ids])

    def singles(self, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Draw neutral inputs, concept values and labels. Confounded values match the label 80% of the time."""
        inputs, label = self.draw(count, rng)
        agrees = torch.tensor(rng.random(count)) < (0.8 if self.confounded else 0.5)
        return inputs, torch.where(agrees, label, -label), label


def with_concept(inputs: Tensor, concept: Tensor | float) -> Tensor:
    return with_columns(inputs, (CONCEPT, inputs[:, CONCEPT] + concept))


@cache
def _logit_terms(kind: Kind, confounded: bool, pairs: int) -> dict[tuple[int, int], tuple[Tensor, Tensor]]:
    """Return the logit's two terms on a large sample, for each combination of concept values at `main` and `side`."""
    inputs = Population(FEATURES, confounded).draw(pairs, np.random.default_rng(0))[0].double()
    mains = [kind.main(with_concept(inputs, value)) for value in (-1, 1)]
    sides = [kind.side(with_concept(inputs, value)) for value in (-1, 1)] if kind.side else mains
    return {(m, s): (kind.task(mains[m]), kind.effect(mains[m], sides[s])) for m in (0, 1) for s in (0, 1)}


@cache
def _labels(confounded: bool, pairs: int) -> Flags:
    return Population(FEATURES, confounded).draw(pairs, np.random.default_rng(0))[1].numpy() > 0


@lru_cache(maxsize=256)
def truth(kind: Kind, strength: float, confounded: bool, place: str = "input", pairs: int = TRUTH_PAIRS) -> Truth:
    """Compute the effect of changing the concept at `input`, `main`, `side` or `later` from the kind's formulas."""
    logit = {
        key: (task + strength * effect).numpy() for key, (task, effect) in _logit_terms(kind, confounded, pairs).items()
    }
    label = _labels(confounded, pairs)
    raised = {"main": (1, 0), "side": (0, 1)}.get(place, (1, 1)) if kind.side else (1, 1)
    return true_effect(logit[0, 0], logit[1, 1], logit[raised], logit[1 - raised[0], 1 - raised[1]], label=label)


@cache
def _truth_curve(kind: Kind, confounded: bool, place: str) -> list[Truth]:
    return [truth(kind, strength, confounded, place) for strength in STRENGTHS]


def strength_for(kind: Kind, multiple: float, confounded: bool, place: str, *scales: str) -> float:
    """Solve for the strength at which the largest effect over `scales` is this multiple of the margin."""
    reached = [
        max(true.multiple(scale) for scale in scales) >= multiple for true in _truth_curve(kind, confounded, place)
    ]
    if not multiple or reached[0]:
        return 0.0
    step = reached.index(True)

    def excess(strength: float) -> float:
        true = truth(kind, strength, confounded, place)
        return max(true.multiple(scale) for scale in scales) - multiple

    return float(brentq(excess, STRENGTHS[step - 1], STRENGTHS[step], rtol=1e-3))
