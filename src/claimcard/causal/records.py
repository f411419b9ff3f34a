"""Effects as they stand on a card. σ is the standard deviation of the unedited output."""

import math
from numbers import Real
from typing import Any, Literal

from pydantic import BaseModel

from claimcard.core.errors import InputError
from claimcard.core.record import Estimate, Record, Value


class Margins(Record):
    """The smallest effects that count as use: `mean` for the signed effect M, and `size` for its root mean square R.

    They are policy. With `unit="logit"` they are divided by the logits' σ, and then hold on both scales.
    """

    mean: float = 0.1
    size: float = 0.2
    unit: Literal["sigma", "logit"] = "sigma"

    def __init__(self, mean: float = 0.1, size: float | None = None, unit: str = "sigma") -> None:
        size = 2 * mean if size is None and isinstance(mean, Real) else size
        positive = all(isinstance(margin, Real) and 0 < margin < math.inf for margin in (mean, size))
        if not positive or unit not in ("sigma", "logit"):
            raise InputError(f"The margins are {mean} and {size} {unit}. Give positive numbers, in 'sigma' or 'logit'.")
        BaseModel.__init__(self, mean=mean, size=size, unit=unit)

    def __str__(self) -> str:
        unit = "σ" if self.unit == "sigma" else " logits"
        return f"M {self.mean:g}{unit} and R {self.size:g}{unit}"

    def in_sigmas(self, sigma: Any) -> tuple[Any, Any]:
        """Both margins, for an output whose logit has this σ."""
        return (self.mean, self.size) if self.unit == "sigma" else (self.mean / sigma, self.size / sigma)


class Scale(Record):
    """An effect on one scale, in σ: its signed mean `m`, and its root mean square `r`."""

    m: Estimate
    r: Estimate


class Contrast(Record):
    """One output's change from one concept value to another. `mean` is in logits, and `m` and `r` in their σ."""

    first: Value
    second: Value
    output: str
    samples: int
    mean: float
    m: float
    r: float


class ContrastEffect(Contrast):
    """A contrast with all that a verdict needs.

    Attributes:
        low, high: The 95% interval of `mean`.
        forward, backward: The signed effect, in σ, of editing runs of the first value and of the second.
        asymmetry: Their difference.
        gain_free: On logits, once a rescaling of confidence is taken out.
    """

    low: float
    high: float
    flip_rate: float
    sigma: float
    forward: float
    backward: float
    asymmetry: Estimate
    logit: Scale
    probability: Scale | None
    gain_free: Scale | None


class Effect(ContrastEffect):
    """The contrast with the largest R, and in `others` each contrast that sets one of the bounds on the verdict.

    `total` counts the pairs (or, without pairs, the examples), and `fewest` those behind the thinnest contrast.
    """

    others: list[ContrastEffect]
    total: int
    fewest: int

    @property
    def decisive(self) -> list[ContrastEffect]:
        return [self, *self.others]


class Movement(Estimate):
    """The root mean square change of the output that moved most, in σ."""

    sigma: float


class Illusion(Record):
    """The illusion test.

    Attributes:
        moved, read: The share of the effect that is kept by the part that real inputs move, and that the model reads.
        stretch: The edit's length over that of a real change, in the states' own spread.
    """

    moved: float
    read: float | None
    stretch: float
    passed: bool
