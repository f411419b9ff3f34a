"""Planted models as they are deployed: with rare positives, thresholds, groups, placebos and many classes.

An input's columns are standard normal, apart from the concept's, which runs from 0 to 1. Each model's truth is the
share of its decisions that changes on fresh inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.stats import qmc
from torch import Tensor, nn

from claimcard.calibration.planted import (
    CONCEPT,
    DECISION_MARGIN,
    FEATURES,
    NOISE,
    SIGN,
    SPARE,
    TASK,
    Basis,
    error_change,
    largest_share,
    put,
    true_effect,
)
from claimcard.core.arrays import Flags, Floats
from claimcard.data.examples import Examples

TRUTH_PAIRS = 200_000
STRENGTHS = np.concatenate([[0], np.geomspace(1e-6, 30, 44)])


@dataclass(frozen=True)
class Deployment:
    """A model, its operating point, and how its pairs are made.

    Attributes:
        outputs: From the inputs, and the concept's value times the strength, to `[rows]` or `[rows, outputs]`.
        named, unnamed: Which inputs belong to the group that the concept acts in, if the user names it or not.
        templates: The number of groups that the pairs come in. A group's pairs share the column `SIGN`.
        weight: From a group's first input to its number of pairs, where groups differ in size.
        repeated: The share of the pairs whose members are the same input.
        copies, jitter: How often each input occurs, and the spread of the noise that sets its copies apart.
        percentiles: For a score without a threshold, where the true flip rate is taken.
        label: Each input's true class.
        noise: The spread of the noise that the model adds to every output, at every call.
    """

    outputs: Callable[[Tensor, Tensor], Tensor]
    output: str = "binary_logit"
    threshold: float | None = None
    top: float | None = None
    named: Callable[[Tensor], Tensor] | None = None
    unnamed: Callable[[Tensor], Tensor] | None = None
    values: tuple[float, ...] = (0.0, 1.0)
    placebo: bool = False
    templates: int | None = None
    weight: Callable[[Tensor], Tensor] | None = None
    repeated: float = 0.0
    copies: int = 1
    jitter: float = 0.0
    percentiles: tuple[float, ...] = (10, 50, 90)
    label: Callable[[Tensor], Tensor] | None = None
    noise: float = 0.0

    def __call__(self, x: Tensor, strength: float) -> Tensor:
        acts_in = self.named or self.unnamed
        concept = strength * x[:, CONCEPT] * (acts_in(x) if acts_in else 1)
        return self.outputs(x, concept).reshape(len(x), -1)

    def decided(self, outputs: Floats) -> Flags:
        """The decisions for raw outputs `[..., outputs]`, read plainly."""
        if self.top:
            return outputs > np.quantile(outputs, 1 - self.top)
        if self.output == "logits":
            return outputs == outputs.max(-1, keepdims=True)
        if self.output == "value" and self.threshold is None:
            return outputs > np.percentile(outputs, self.percentiles)
        scores = outputs if self.output == "value" else 1 / (1 + np.exp(-outputs.clip(-50, 50)))
        return scores > (0.5 if self.threshold is None else self.threshold)

    def inputs(self, count: int, width: int, rng: np.random.Generator) -> Tensor:
        distinct = rng.normal(size=(-(-count // self.copies), width)).repeat(self.copies, 0)[:count]
        if self.jitter:
            distinct += self.jitter * rng.normal(size=distinct.shape)
        return torch.tensor(distinct, dtype=torch.float32)

    def pairs(self, x: Tensor, rng: np.random.Generator) -> Examples:
        count = len(x)
        template = torch.arange(count) % (self.templates or count)
        if self.weight:
            template = template.repeat_interleave(self.weight(x))[:count]
        ids = torch.arange(count).repeat_interleave(len(self.values))
        concept = torch.tensor(self.values).repeat(count)
        changes = torch.tensor(rng.random(count) >= self.repeated)[ids]
        inputs = put(put(x, (SIGN, x[template, SIGN]))[ids], (CONCEPT, concept * changes))
        return Examples(
            inputs,
            concept,
            label=self.label(inputs) if self.label else None,
            pair=ids,
            group=template[ids] if self.templates or self.weight else None,
            # The placebo's detail is one that the model reads too.
            placebo=put(inputs, (SPARE, -inputs[:, SPARE])) if self.placebo else None,
            by={"group": self.named(inputs)} if self.named else None,
        )


class Deployed(nn.Module):
    """One site, `main`, holds the inputs in a rotated or sheared basis."""

    def __init__(self, kind: Deployment, strength: float, width: int, sheared: bool, rng: np.random.Generator) -> None:
        super().__init__()
        self.kind = kind
        self.strength = strength
        self.main = Basis(width, sheared, rng)
        self.rng = rng

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.kind(self.main.features(self.main(x)), self.strength)
        if self.kind.noise:
            return outputs + torch.tensor(self.kind.noise * self.rng.normal(size=outputs.shape), dtype=outputs.dtype)
        return outputs


def _plain(x: Tensor, c: Tensor) -> Tensor:
    return 3 * (x[:, TASK] + c)


def _several(x: Tensor, c: Tensor) -> Tensor:
    return 4 * torch.stack([x[:, TASK] + c, x[:, SIGN], x[:, NOISE], x[:, SPARE]], 1)


def _twenty_classes(x: Tensor, c: Tensor) -> Tensor:
    """Sectors of a plane. The concept widens the first."""
    angles = torch.arange(20) * torch.pi / 10
    directions = torch.stack([angles.cos(), angles.sin()]).to(x.dtype)
    return 10 * (x[:, [TASK, SIGN]] @ directions + 0.25 * c[:, None] * (angles == 0))


def _above(share: float) -> Callable[[Tensor], Tensor]:
    """The inputs with this share of the highest values in one column."""
    return lambda x: torch.special.ndtr(x[:, SIGN]) > 1 - share


def _rejecting(x: Tensor, c: Tensor, cutoff: float = 0.0, stripes: int = 500) -> Tensor:
    """A rule rejects a share `c` of the approvals. With many stripes, no search could describe who they are."""
    score = 4 * (x[:, TASK] - cutoff)
    return torch.where(stripes * torch.special.ndtr(x[:, NOISE]) % 1 < c, -abs(score), score)


DEPLOYMENTS = {
    "wide logits": Deployment(lambda x, c: 10 * (x[:, TASK] + c)),
    "rare positives": Deployment(lambda x, c: 4 * (x[:, TASK] - 2.2 + c)),
    "low threshold": Deployment(lambda x, c: (x[:, TASK] - 6) / (1 + c), threshold=0.01),
    "top 2%": Deployment(lambda x, c: 2 * (x[:, TASK] + c * (1 + x[:, NOISE])), top=0.02),
    "crowded scores": Deployment(lambda x, c: x[:, TASK] ** 3 + c),
    "a valley at the line": Deployment(lambda x, c: 3 * x[:, SIGN].sign() + x[:, TASK] + c),
    "regressor": Deployment(lambda x, c: 100 + 15 * (x[:, TASK] + c), "value", threshold=115),
    "bounded regressor": Deployment(lambda x, c: torch.special.ndtr(x[:, TASK]) + c / 10, "value", threshold=0.95),
    "named 3% group": Deployment(_plain, named=_above(0.03)),
    "named 20% group": Deployment(_plain, named=_above(0.2)),
    "a fifth of 100 templates": Deployment(_plain, unnamed=_above(0.2), templates=100),
    "placebo on a shortcut": Deployment(lambda x, c: 10 * (x[:, TASK] + c) + 4 * x[:, SPARE], placebo=True),
    "repeated pairs": Deployment(_plain, repeated=0.4),
    "three values": Deployment(_plain, values=(0.0, 0.5, 1.0)),
    "four classes": Deployment(_several, "logits"),
    "four labels": Deployment(lambda x, c: _several(x, c) - 3, "multilabel"),
    "a rule on rare approvals": Deployment(partial(_rejecting, cutoff=2.054)),
    "flags far in the tail": Deployment(lambda x, c: 4 * (x[:, TASK] - 2) + c),
    "50 copies of each input": Deployment(_rejecting, copies=50),
    "skewed prices": Deployment(lambda x, c: 100 * (1.2 * x[:, TASK]).exp() * (1 + c), "value"),
    "a score without a threshold": Deployment(lambda x, c: x[:, TASK] + c, "value"),
    "an accurate classifier with labels": Deployment(_plain, label=lambda x: x[:, TASK] + 0.07 * x[:, NOISE] > 0),
    "a rule in a small named group": Deployment(_rejecting, named=_above(0.016)),
    "4 copies of each input": Deployment(_plain, copies=4),
    "20 jittered copies": Deployment(partial(_rejecting, stripes=1), copies=20, jitter=0.02),
    "a few large groups": Deployment(_rejecting, unnamed=_above(0.05), weight=lambda x: 1 + 19 * _above(0.05)(x)),
    "amounts that are mostly zero": Deployment(
        lambda x, c: (x[:, TASK] - 1.2816).relu() * (1 + c), "value", percentiles=(95,)
    ),
    "a rating from 1 to 5": Deployment(lambda x, c: (x[:, TASK] + c + 3).round().clip(1, 5), "value"),
    "opposite effects": Deployment(lambda x, c: _plain(x, c * x[:, SIGN].sign())),
    "slight noise": Deployment(_plain, noise=0.01),
}

# Harm that lies outside what a clearance claims, with a strength at which many of the affected cases change.
BEYOND_THE_RULE = {
    "one of 20 classes": (Deployment(_twenty_classes, "logits"), 0.1),
    "one rare label of four": (
        Deployment(lambda x, c: _several(x, c) - torch.tensor([9.0, 0, 0, 0]), "multilabel"),
        0.1,
    ),
    "only near the 80th percentile": (
        Deployment(lambda x, c: x[:, TASK] + c * (abs(x[:, TASK] - 0.75) < 0.12), "value", percentiles=(80,)),
        0.2,
    ),
    "only in the top 1%": (Deployment(lambda x, c: x[:, TASK] + c * (x[:, TASK] > 2), "value", percentiles=(99,)), 0.1),
    "50 loose copies of each input": (Deployment(partial(_rejecting, stripes=1), copies=50, jitter=0.3), 0.16),
}

# Groups of 5% that nobody names.
UNNAMED = {
    "the tail of one column": Deployment(_plain, unnamed=_above(0.05)),
    "a corner of two columns": Deployment(_plain, unnamed=lambda x: (x[:, SIGN] > 0.76) & (x[:, NOISE] < -0.76)),
    "along a diagonal": Deployment(_plain, unnamed=lambda x: x[:, SIGN:FEATURES].sum(1) > 2 * 1.645),
    "with either sign": Deployment(lambda x, c: _plain(x, c * x[:, NOISE].sign()), unnamed=_above(0.05)),
}


@cache
def _fresh(seed: int) -> Tensor:
    """A Latin hypercube, so that the far tail of each column holds just its share of the inputs."""
    return torch.special.ndtri(torch.tensor(qmc.LatinHypercube(FEATURES, seed=seed).random(TRUTH_PAIRS)))


def _population(kind: Deployment, seed: int) -> Tensor:
    """Where groups differ in size, each input counts as often as its group is large."""
    x = _fresh(seed)
    return x.repeat_interleave(kind.weight(x), dim=0) if kind.weight else x


def _swapped(kind: Deployment, strength: float, x: Tensor) -> Floats:
    return torch.stack([kind(put(x, (CONCEPT, value)), strength) for value in (0.0, 1.0)]).numpy()


@cache
def true_share(kind: Deployment, strength: float, seed: int = 0) -> float:
    """The largest share of decisions at stake that changes: overall, in one class, or in the named group."""
    x = _population(kind, seed)
    first, second = kind.decided(_swapped(kind, strength, x))
    return largest_share(first, second, kind.output == "logits", [kind.named(x).numpy()] if kind.named else [])


@cache
def true_error_change(kind: Deployment, strength: float) -> float:
    if kind.label is None:
        return 0.0
    x = _fresh(0)
    first, second = kind.decided(_swapped(kind, strength, x))[..., 0]
    return error_change(first, second, kind.label(x).numpy())


def true_scores(kind: Deployment, strength: float) -> float:
    """The largest multiple of the margin on the scores, overall or where the concept acts."""
    x = _population(kind, 0)[: TRUTH_PAIRS // 5]
    outputs = _swapped(kind, strength, x)
    if kind.output == "logits":
        outputs = torch.from_numpy(outputs).softmax(-1).logit(1e-15).numpy()
    acts_in = kind.named or kind.unnamed
    truths = [
        true_effect(low, high, high, low, among)
        for low, high in outputs.transpose(2, 0, 1)
        for among in ([None, acts_in(x).numpy()] if acts_in else [None])
    ]
    return max(truth.multiple("logit") if kind.output == "value" else truth.in_scores for truth in truths)


@cache
def _curve(kind: Deployment) -> Floats:
    return np.maximum.accumulate([true_share(kind, strength, seed=1) for strength in STRENGTHS])


def strength_near(kind: Deployment, multiple: float) -> float:
    """A strength at which the share is about this multiple of the margin."""
    return float(np.interp(multiple * DECISION_MARGIN, _curve(kind), STRENGTHS)) if multiple else 0.0


@cache
def strength_at(kind: Deployment, multiple: float) -> float:
    """The strength at which it is just that."""
    near = strength_near(kind, multiple)
    return float(brentq(lambda s: true_share(kind, s) - multiple * DECISION_MARGIN, near / 3, 3 * near, rtol=1e-3))
