"""Keeping the examples that fit a subspace apart from those that test it. Groups are never divided."""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.core.stats import split_groups, stream
from claimcard.measure.states import ObservedStates


@dataclass(frozen=True, eq=False)
class Split:
    """Rows to `fit` on, the `held_out` rows of other groups, and the places of a sample of their swaps to `test`."""

    fit: Indices
    held_out: Indices
    test: Indices


def split_in_half(observed: ObservedStates, seed: int, tested: int | None = None) -> Split:
    """So many pairs of the held-out half are `tested`, by default the most that a candidate gets."""
    half = split_groups(observed.targets.group, 2, stream(seed, "candidate split"), observed.targets.cells)
    return holding_out(observed, half == 1, tested or observed.effort.tested[1])


def split_again(observed: ObservedStates, split: Split, tested: int | None = None) -> Split:
    """Of the fitting half, two thirds of the groups to fit on, and a third to choose among the fits.

    A fitting half of one group both fits and chooses.
    """
    rng = observed.rng("inner split")
    chooses = split_groups(observed.targets.group[split.fit], 3, rng, observed.targets.cells[split.fit]) == 1
    choosing = split.fit[chooses] if chooses.any() else split.fit
    test = observed.sample(tested or observed.effort.tested[1], np.isin(observed.swaps.rows, choosing))
    return Split(split.fit[~chooses], choosing, test)


def holding_out(observed: ObservedStates, held_out: Flags, tested: int) -> Split:
    """The marked rows are held out, and all the others fit."""
    test = observed.sample(tested, held_out[observed.swaps.rows])
    return Split(np.flatnonzero(~held_out), np.flatnonzero(held_out), test)
