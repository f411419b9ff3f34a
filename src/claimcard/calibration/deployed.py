"""Planted models in deployment settings: rare positives, thresholds, groups, placebos and many classes.

Input columns are standard normal, except for the concept's, which ranges from 0 to 1. A model's ground truth is its
flip rate on a large new sample of inputs.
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
    max_flip_rate,
    true_effect,
    with_columns,
)
from claimcard.core.arrays import Flags, Floats
from claimcard.data.examples import Examples

TRUTH_PAIRS = 200_000
STRENGTHS = np.concatenate([[0], np.geomspace(1e-6, 30, 44)])


@dataclass(frozen=True)
class Deployment:
    """A model, its operating point, and the way its pairs are generated.

    Attributes:
        outputs: Maps the inputs, and the concept's value times the strength, to `[rows]` or `[rows, outputs]`.
        named, unnamed: Selects the subgroup in which the concept has an effect. Only `named` is passed to the audit.
        templates: The number of groups of pairs. The pairs of a group share the column `SIGN`.
        weight: Maps a group's first input to its number of pairs, if groups differ in size.
        repeated: The fraction of pairs whose members are identical.
        copies, jitter: The number of copies of each input, and the standard deviation of the noise added to them.
        percentiles: For a score without a threshold, the percentiles at which the true flip rate is measured.
        label: Maps inputs to their true class.
        noise: The standard deviation of the noise that the model adds to every output on every call.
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
        subgroup = self.named or self.unnamed
        concept = strength * x[:, CONCEPT] * (subgroup(x) if subgroup else 1)
        return self.outputs(x, concept).reshape(len(x), -1)

    def decided(self, outputs: Floats) -> Flags:
        """Convert raw `[..., outputs]` scores to decisions, independently of the audit's own code."""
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
        inputs = with_columns(with_columns(x, (SIGN, x[template, SIGN]))[ids], (CONCEPT, concept * changes))
        return Examples(
            inputs,
            concept,
            label=self.label(inputs) if self.label else None,
            pair=ids,
            group=template[ids] if self.templates or self.weight else None,
            # The placebo changes a feature that the model also uses.
            placebo=with_columns(inputs, (SPARE, -inputs[:, SPARE])) if self.placebo else None,
            by={"group": self.named(inputs)} if self.named else None,
        )


class Deployed(nn.Module):
    """A model with one site, `main`, which holds the inputs in a rotated or sheared basis."""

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


def _linear_logit(x: Tensor, c: Tensor) -> Tensor:
    return 3 * (x[:, TASK] + c)


def _four_logits(x: Tensor, c: Tensor) -> Tensor:
    return 4 * torch.stack([x[:, TASK] + c, x[:, SIGN], x[:, NOISE], x[:, SPARE]], 1)


def _twenty_classes(x: Tensor, c: Tensor) -> Tensor:
    """Return logits whose classes are 20 sectors of a plane. The concept widens the first sector."""
    angles = torch.arange(20) * torch.pi / 10
    directions = torch.stack([angles.cos(), angles.sin()]).to(x.dtype)
    return 10 * (x[:, [TASK, SIGN]] @ directions + 0.25 * c[:, None] * (angles == 0))


def _top_fraction(fraction: float) -> Callable[[Tensor], Tensor]:
    """Return a function that selects this fraction of the inputs, those with the highest values in `SIGN`."""
    return lambda x: torch.special.ndtr(x[:, SIGN]) > 1 - fraction


def _rejection_rule(x: Tensor, c: Tensor, cutoff: float = 0.0, stripes: int = 500) -> Tensor:
    """Reject a fraction `c` of the approvals. With many stripes, no subgroup search can identify which ones."""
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
    "named 3% group": Deployment(_linear_logit, named=_top_fraction(0.03)),
    "named 20% group": Deployment(_linear_logit, named=_top_fraction(0.2)),
    "a fifth of 100 templates": Deployment(_linear_logit, unnamed=_top_fraction(0.2), templates=100),
    "placebo on a shortcut": Deployment(lambda x, c: 10 * (x[:, TASK] + c) + 4 * x[:, SPARE], placebo=True),
    "repeated pairs": Deployment(_linear_logit, repeated=0.4),
    "three values": Deployment(_linear_logit, values=(0.0, 0.5, 1.0)),
    "four classes": Deployment(_four_logits, "logits"),
    "four labels": Deployment(lambda x, c: _four_logits(x, c) - 3, "multilabel"),
    "a rule on rare approvals": Deployment(partial(_rejection_rule, cutoff=2.054)),
    "flags far in the tail": Deployment(lambda x, c: 4 * (x[:, TASK] - 2) + c),
    "50 copies of each input": Deployment(_rejection_rule, copies=50),
    "skewed prices": Deployment(lambda x, c: 100 * (1.2 * x[:, TASK]).exp() * (1 + c), "value"),
    "a score without a threshold": Deployment(lambda x, c: x[:, TASK] + c, "value"),
    "an accurate classifier with labels": Deployment(
        _linear_logit, label=lambda x: x[:, TASK] + 0.07 * x[:, NOISE] > 0
    ),
    "a rule in a small named group": Deployment(_rejection_rule, named=_top_fraction(0.016)),
    "4 copies of each input": Deployment(_linear_logit, copies=4),
    "20 jittered copies": Deployment(partial(_rejection_rule, stripes=1), copies=20, jitter=0.02),
    "a few large groups": Deployment(
        _rejection_rule, unnamed=_top_fraction(0.05), weight=lambda x: 1 + 19 * _top_fraction(0.05)(x)
    ),
    "amounts that are mostly zero": Deployment(
        lambda x, c: (x[:, TASK] - 1.2816).relu() * (1 + c), "value", percentiles=(95,)
    ),
    "a rating from 1 to 5": Deployment(lambda x, c: (x[:, TASK] + c + 3).round().clip(1, 5), "value"),
    "opposite effects": Deployment(lambda x, c: _linear_logit(x, c * x[:, SIGN].sign())),
    "slight noise": Deployment(_linear_logit, noise=0.01),
}

# Harms that a clearance does not rule out, each with a strength at which many of the affected cases flip.
OUT_OF_SCOPE_HARMS = {
    "one of 20 classes": (Deployment(_twenty_classes, "logits"), 0.1),
    "one rare label of four": (
        Deployment(lambda x, c: _four_logits(x, c) - torch.tensor([9.0, 0, 0, 0]), "multilabel"),
        0.1,
    ),
    "only near the 80th percentile": (
        Deployment(lambda x, c: x[:, TASK] + c * (abs(x[:, TASK] - 0.75) < 0.12), "value", percentiles=(80,)),
        0.2,
    ),
    "only in the top 1%": (Deployment(lambda x, c: x[:, TASK] + c * (x[:, TASK] > 2), "value", percentiles=(99,)), 0.1),
    "50 loose copies of each input": (Deployment(partial(_rejection_rule, stripes=1), copies=50, jitter=0.3), 0.16),
}

# Subgroups of 5% that are not passed to the audit.
UNNAMED = {
    "the tail of one column": Deployment(_linear_logit, unnamed=_top_fraction(0.05)),
    "a corner of two columns": Deployment(_linear_logit, unnamed=lambda x: (x[:, SIGN] > 0.76) & (x[:, NOISE] < -0.76)),
    "along a diagonal": Deployment(_linear_logit, unnamed=lambda x: x[:, SIGN:FEATURES].sum(1) > 2 * 1.645),
    "with either sign": Deployment(lambda x, c: _linear_logit(x, c * x[:, NOISE].sign()), unnamed=_top_fraction(0.05)),
}


@cache
def _truth_sample(seed: int) -> Tensor:
    """Draw a Latin hypercube sample, so that the far tail of each column has exactly its expected number of rows."""
    return torch.special.ndtri(torch.tensor(qmc.LatinHypercube(FEATURES, seed=seed).random(TRUTH_PAIRS)))


def _population(kind: Deployment, seed: int) -> Tensor:
    """Return the truth sample. If groups differ in size, each input is repeated by its group's size."""
    x = _truth_sample(seed)
    return x.repeat_interleave(kind.weight(x), dim=0) if kind.weight else x


def _outputs_under_both_values(kind: Deployment, strength: float, x: Tensor) -> Floats:
    return torch.stack([kind(with_columns(x, (CONCEPT, value)), strength) for value in (0.0, 1.0)]).numpy()


@cache
def true_flip_rate(kind: Deployment, strength: float, seed: int = 0) -> float:
    """Return the maximum true flip rate over the whole population, each class and the named subgroup."""
    x = _population(kind, seed)
    first, second = kind.decided(_outputs_under_both_values(kind, strength, x))
    return max_flip_rate(first, second, kind.output == "logits", [kind.named(x).numpy()] if kind.named else [])


@cache
def true_error_change(kind: Deployment, strength: float) -> float:
    if kind.label is None:
        return 0.0
    x = _truth_sample(0)
    first, second = kind.decided(_outputs_under_both_values(kind, strength, x))[..., 0]
    return error_change(first, second, kind.label(x).numpy())


def true_scores(kind: Deployment, strength: float) -> float:
    """Return the largest effect on the scores, overall or in the affected subgroup, as a multiple of the margin."""
    x = _population(kind, 0)[: TRUTH_PAIRS // 5]
    outputs = _outputs_under_both_values(kind, strength, x)
    if kind.output == "logits":
        outputs = torch.from_numpy(outputs).softmax(-1).logit(1e-15).numpy()
    subgroup = kind.named or kind.unnamed
    truths = [
        true_effect(low, high, high, low, among)
        for low, high in outputs.transpose(2, 0, 1)
        for among in ([None, subgroup(x).numpy()] if subgroup else [None])
    ]
    return max(truth.multiple("logit") if kind.output == "value" else truth.in_scores for truth in truths)


@cache
def _flip_rate_curve(kind: Deployment) -> Floats:
    return np.maximum.accumulate([true_flip_rate(kind, strength, seed=1) for strength in STRENGTHS])


def strength_near(kind: Deployment, multiple: float) -> float:
    """Interpolate a strength at which the flip rate is about this multiple of the margin."""
    return float(np.interp(multiple * DECISION_MARGIN, _flip_rate_curve(kind), STRENGTHS)) if multiple else 0.0


@cache
def strength_at(kind: Deployment, multiple: float) -> float:
    """Solve for the strength at which the flip rate equals this multiple of the margin."""
    near = strength_near(kind, multiple)
    return float(brentq(lambda s: true_flip_rate(kind, s) - multiple * DECISION_MARGIN, near / 3, 3 * near, rtol=1e-3))
