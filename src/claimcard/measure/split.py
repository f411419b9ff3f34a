"""Keeping the examples that fit a subspace apart from those that test it. Groups are never divided."""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import split_groups, stream
from claimcard.measure.observed import Observed

MOST_TESTED = 256


@dataclass(frozen=True, eq=False)
class Split:
    """Rows to `fit` on, the `held_out` rows of other groups, and the places of a sample of their swaps to `test`."""

    fit: Indices
    held_out: Indices
    test: Indices


def split_in_half(observed: Observed, seed: int) -> Split:
    rng = stream(seed, "candidate split")
    half = split_groups(observed.targets.group, 2, rng, observed.targets.cells)
    return _holding_out(observed, half == 1, rng)


def mirrored(observed: Observed, split: Split) -> Split:
    """The same halves, with their roles exchanged."""
    return _holding_out(observed, np.isin(observed.rows, split.fit), observed.rng("mirrored split"))


def split_again(observed: Observed, split: Split) -> Split:
    """Of the fitting half, two thirds of the groups to fit on, and a third to choose among the fits."""
    rng = observed.rng("inner split")
    groups = observed.targets.group[split.fit]
    if len(np.unique(groups)) < 2:
        raise InputError("Choosing among candidates needs at least 3 groups. Use finer groups, or one candidate.")
    chooses = split_groups(groups, 3, rng, observed.targets.cells[split.fit]) == 1
    test = observed.swaps.sample(MOST_TESTED, rng, np.isin(observed.swaps.rows, split.fit[chooses]))
    return Split(split.fit[~chooses], split.fit[chooses], test)


def _holding_out(observed: Observed, held_out: Flags, rng: np.random.Generator) -> Split:
    test = observed.swaps.sample(MOST_TESTED, rng, held_out[observed.swaps.rows])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)
