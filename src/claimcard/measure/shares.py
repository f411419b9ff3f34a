"""Setting one change of the outputs beside another. Changes are `[swaps, outputs]`, in σ."""

import numpy as np

from claimcard.core.arrays import Floats

NO_EFFECT = 1e-3
CARRIES = 0.5  # The largest miss of a change that still counts as carrying the whole.


def size(change: Floats) -> float:
    """The root mean square of the output that moved most."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float:
    """How much of `whole` a change reproduces: the slope of one on the other. 0 if there is nothing to share."""
    return float((part * whole).sum() / (whole**2).sum()) if size(whole) > NO_EFFECT else 0.0


def miss(part: Floats, whole: Floats) -> float:
    """How far a change lies from `whole`, swap by swap: 0 if they are equal, and 1 if it does nothing."""
    return float(np.linalg.norm(part - whole) / np.linalg.norm(whole)) if size(whole) > NO_EFFECT else 1.0
