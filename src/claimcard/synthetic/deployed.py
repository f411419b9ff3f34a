"""Planted models as they are deployed: with rare positives, thresholds, groups, placebos and many classes.

An input's columns are standard normal, apart from the concept's, which runs from 0 to 1. Each model's truth is the
share of its decisions that changes on fresh inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.stats import qmc
from torch import Tensor, nn

from claimcard.core.arrays import Flags, Floats
from claimcard.data.examples import Examples
from claimcard.synthetic.kinds import CONCEPT, FEATURES, NOISE, SIGN, SPARE, TASK, put
from claimcard.synthetic.planted import Basis
from claimcard.synthetic.truth import DECISION_MARGIN, largest_share, true_effect

TRUTH_PAIRS = 200_000
STRENGTHS = np.concatenate([[0], np.geomspace(1e-6, 30, 44)])


@dataclass(frozen=True)
class Deployment:
    """A model, its operating point, and how its pairs are made.

    Attributes:
        outputs: From the inputs, and the concept's value times the strength, to `[rows]` or `[rows, outputs]`.
        named, unnamed: Which inputs belong to the group that the concept acts in, if the user names it or not.
        templates: The number of groups that the pairs come in. A group's pairs share the column `SIGN`.
        repeated: The share of the pairs whose members are the same input.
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
    repeated: float = 0.0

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
        scores = outputs if self.output == "value" else 1 / (1 + np.exp(-outputs.clip(-50, 50)))
        return scores > (0.5 if self.threshold is None else self.threshold)

    def pairs(self, count: int, width: int, rng: np.random.Generator) -> Examples:
        x = torch.tensor(rng.normal(size=(count, width)), dtype=torch.float32)
        template = torch.arange(count) % (self.templates or count)
        ids = torch.arange(count).repeat_interleave(len(self.values))
        concept = torch.tensor(self.values).repeat(count)
        changes = torch.tensor(rng.random(count) >= self.repeated)[ids]
        inputs = put(put(x, (SIGN, x[template, SIGN]))[ids], (CONCEPT, concept * changes))
        # The placebo's detail is one that the model reads too.
        twins = put(inputs, (SPARE, -inputs[:, SPARE])) if self.placebo else None
        by = {"group": self.named(inputs)} if self.named else None
        return Examples(
            inputs, concept, pair=ids, group=template[ids] if self.templates else None, placebo=twins, by=by
        )


class Deployed(nn.Module):
    """One site, `main`, holds the inputs in a rotated or sheared basis."""

    def __init__(self, kind: Deployment, strength: float, width: int, sheared: bool, rng: np.random.Generator) -> None:
        super().__init__()
        self.kind = kind
        self.strength = strength
        self.main = Basis(width, sheared, rng)

    def forward(self, x: Tensor) -> Tensor:
        return self.kind(self.main.features(self.main(x)), self.strength)


def _plain(x: Tensor, c: Tensor) -> Tensor:
    return 3 * (x[:, TASK] + c)


def _several(x: Tensor, c: Tensor) -> Tensor:
    return 4 * torch.stack([x[:, TASK] + c, x[:, SIGN], x[:, NOISE], x[:, SPARE]], 1)


def _above(share: float) -> Callable[[Tensor], Tensor]:
    """The inputs with this share of the highest values in one column."""
    return lambda x: torch.special.ndtr(x[:, SIGN]) > 1 - share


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


def _swapped(kind: Deployment, strength: float, x: Tensor) -> Floats:
    return torch.stack([kind(put(x, (CONCEPT, value)), strength) for value in (0.0, 1.0)]).numpy()


def true_share(kind: Deployment, strength: float, seed: int = 0) -> float:
    """The largest share of decisions at stake that changes: overall, in one class, or in the named group."""
    x = _fresh(seed)
    first, second = kind.decided(_swapped(kind, strength, x))
    return largest_share(first, second, kind.output == "logits", [kind.named(x).numpy()] if kind.named else [])


def true_scores(kind: Deployment, strength: float) -> float:
    """The largest multiple of the margin on the other scales, overall or in the group that the concept acts in."""
    x = _fresh(0)[: TRUTH_PAIRS // 5]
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
