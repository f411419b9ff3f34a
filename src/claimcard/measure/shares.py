"""Setting one change of the outputs beside another. Changes are `[swaps, outputs]`, in σ."""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance, ratio

NO_EFFECT = 1e-3
CARRIES = 0.5  # The largest miss of a change that still counts as carrying the whole.
WIDEST = 10.0  # A bound of ±1000% stands for none, since a stored number must be finite.


@dataclass(frozen=True)
class Share:
    """A share with its 95% interval. By default, that of an effect which cannot be told from zero."""

    value: float = 0.0
    low: float = -WIDEST
    high: float = WIDEST

    @property
    def is_bounded(self) -> bool:
        return self.low > -WIDEST and self.high < WIDEST

    @property
    def rest(self) -> "Share":
        return Share(1 - self.value, 1 - self.high, 1 - self.low) if self.is_bounded else Share(1 - self.value)

    def figures(self, name: str) -> dict[str, float]:
        """As a finding stores it."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __str__(self) -> str:
        return f"{self.value:z.0%} ({self.low:z.0%} to {self.high:z.0%})" if self.is_bounded else "an unknown share"


def size(change: Floats) -> float:
    """The root mean square of the output that moved most."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float:
    """How much of `whole` a change reproduces: the slope of one on the other. 0 if there is nothing to share."""
    return float((part * whole).sum() / (whole**2).sum()) if size(whole) > NO_EFFECT else 0.0


def bounded_share(part: Floats, whole: Floats, groups: Indices, edit_error: float = 0.0) -> Share:
    """`share`, with an interval from leaving out each group. `edit_error` is a further, independent standard error."""
    if size(whole) <= NO_EFFECT:
        return Share()
    if len(np.unique(groups)) < 2:
        return Share(share(part, whole))
    jackknife = Jackknife(blocks_of(groups))
    products = jackknife.sums((part * whole).sum(1, keepdims=True))
    squares = jackknife.sums((whole**2).sum(1, keepdims=True))
    slopes = ratio(products, squares)
    error = np.sqrt(jackknife_variance(slopes) + edit_error**2)
    found = Confidence(jackknife.degrees).signed(slopes[0], error).at(0)
    return Share(found.value, max(found.low, -WIDEST), min(found.high, WIDEST))


def miss(part: Floats, whole: Floats) -> float:
    """How far a change lies from `whole`, swap by swap: 0 if they are equal, and 1 if it does nothing."""
    return float(np.linalg.norm(part - whole) / np.linalg.norm(whole)) if size(whole) > NO_EFFECT else 1.0
