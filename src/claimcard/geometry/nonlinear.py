"""A probe that can read codes which no linear one can, such as a magnitude or an exclusive or."""

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.stats import split_groups, stream
from claimcard.geometry.probes import probe
from claimcard.geometry.decoding import Decoding
from claimcard.geometry.targets import Targets

MOST_ROWS = 2000
COMPONENTS = 16


def quadratic_probe(states: Floats, targets: Targets, seed: int) -> Decoding:
    """Ridge on the leading principal components, whitened, and on all their products."""
    parts = int(np.ceil(len(states) / MOST_ROWS))
    if 1 < parts <= len(np.unique(targets.group)) // 10:
        part = split_groups(targets.group, parts, stream(seed, "nonlinear probe"), targets.cells)
        rows = np.flatnonzero(part == 0)
        states, targets = states[rows], targets.take(rows)
    # The components use no concept value, so finding them on all the rows leaks nothing.
    left, sizes, _ = np.linalg.svd(states - states.mean(0), full_matrices=False)
    white = (left[:, sizes > 1e-5 * sizes[0]] * np.sqrt(len(states)))[:, :COMPONENTS]
    first, second = np.triu_indices(white.shape[1])
    features = np.hstack([np.zeros((len(states), 1)), white, white[:, first] * white[:, second]])
    return probe(features, targets, seed, f"quadratic ridge on {white.shape[1]} principal components")
