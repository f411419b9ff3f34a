"""Where a deployed model draws the line between one decision and another."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.special import logit

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError

TIED = 1e-5  # Scores that are closer than this share of their size differ only by rounding.


@dataclass(frozen=True)
class OperatingPoint:
    """A decision is a score above `threshold`, or a place in the `top` share, or else the model's largest output."""

    threshold: float | None = None
    top: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.top is not None:
            raise InputError("threshold and top each say what a decision is. Give the one that you deploy.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
            raise InputError(f"threshold is {self.threshold!r}. Give a probability, or for a regressor a value.")
        if self.top is not None and not (isinstance(self.top, Real) and 0 < self.top < 1):
            raise InputError(f"top is {self.top!r}. Give a share between 0 and 1, such as 0.02 for the top 2%.")

    @property
    def is_given(self) -> bool:
        return self.threshold is not None or self.top is not None

    def cutoffs(self, scores: Floats, are_logits: bool) -> Floats | None:
        """`[outputs]`: the score that each output must pass, given the unedited scores `[rows, outputs]`."""
        if self.top is not None:
            return np.array([_below_top(column, self.top) for column in scores.T])
        if self.threshold is None:
            return None
        if are_logits and not 0 < self.threshold < 1:
            raise InputError(
                f"threshold is {self.threshold:g}, and a classifier's is a probability between 0 and 1. "
                "If the model returns a score of its own, declare output='value' (--output value)."
            )
        return np.full(scores.shape[1], logit(self.threshold) if are_logits else float(self.threshold))


def _below_top(scores: Floats, share: float) -> float:
    """Half way between the last score of the top share and the next. Ties with the last all count as top."""
    falling = np.sort(scores)[::-1]
    last = falling[max(round(share * len(scores)), 1) - 1]
    lower = falling[falling < last - TIED * max(abs(last), scores.std())]
    return float((last + lower[0]) / 2 if len(lower) else falling[-1] - 1)
