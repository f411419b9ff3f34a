"""True effects from a whole population, computed plainly and apart from the audit's own statistics."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from claimcard.core.arrays import Flags, Floats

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
