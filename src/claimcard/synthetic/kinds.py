"""The kinds of planted model, each as formulas on named features.

An input's first columns are the task feature, the concept's feature, a sign and a standard normal number. All the
others are filler. A model stores features at its sites, and its logit is the task's part plus the concept's part.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from claimcard.card.evidence import Verdict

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
