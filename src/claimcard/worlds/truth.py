"""True effects from a whole population, computed plainly and apart from the audit's own statistics."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from claimcard.core.arrays import Floats

Class = Literal["use", "confidence", "null", "between"]
MARGINS = {"logit": (0.1, 0.2), "probability": (0.1, 0.2), "gain_free": (0.2, 0.4)}


@dataclass(frozen=True)
class Truth:
    """The mean change of logit, and (M, R) on each scale."""

    mean: float
    scales: dict[str, tuple[float, float]]

    def multiple(self, scale: str) -> float:
        """The effect, as a multiple of the default margin on that scale."""
        return max(abs(value) / margin for value, margin in zip(self.scales[scale], MARGINS[scale], strict=True))

    @property
    def kind(self) -> Class:
        """Use is at least twice the margin, and a null at most half of it. In between there is no right answer."""
        logit, probability, shift = (round(self.multiple(scale), 2) for scale in MARGINS)
        if probability >= 2 or shift >= 2:
            return "use"
        if probability > 0.5 or shift > 0.5:
            return "between"
        return "null" if logit <= 0.5 else "confidence" if logit >= 2 else "between"


def true_effect(low: Floats, high: Floats, raised: Floats, lowered: Floats) -> Truth:
    """From the logits at each concept value, and those of low runs patched up and of high runs patched down."""
    start, end = np.concatenate([low, lowered]), np.concatenate([raised, high])
    unedited, middle = np.concatenate([low, high]), (start + end) / 2
    gain = np.cov(end - start, middle)[0, 1] / middle.var(ddof=1) if middle.var() > 1e-12 else 0.0
    changes = {
        "logit": (end - start) / unedited.std(),
        "probability": (expit(end) - expit(start)) / max(expit(unedited).std(), 0.1),
        "gain_free": (end - start - gain * middle) / unedited.std(),
    }
    scales = {scale: (float(change.mean()), float(np.sqrt((change**2).mean()))) for scale, change in changes.items()}
    return Truth(float((end - start).mean()), scales)
