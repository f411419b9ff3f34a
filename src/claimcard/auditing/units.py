"""Candidates made of a few units of a dictionary: neurons, heads, principal components or features."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np

from claimcard.auditing.offers import Offer
from claimcard.auditing.trial import MOST_IN_A_SWEEP, Trial
from claimcard.causal.shares import miss
from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, listing
from claimcard.core.subspace import Subspace

SIZES = (1, 2, 4, 8, 16)
Span = Callable[[Sequence[int]], Subspace]


def fitting_steps(trial: Trial) -> Floats:
    """`[moves, d]`: changes of the state, on the rows that a candidate may be fitted on."""
    return trial.study.steps(trial.site, trial.fitting_moves(512))


def ranked(trial: Trial, span: Span, moved: Floats, most: int) -> list[int]:
    """The units that the concept moves most, in order of how near each one's patch comes to the whole site's."""
    moves, order = trial.fitting_moves(MOST_IN_A_SWEEP // 2), np.argsort(-moved, kind="stable")[:most].tolist()
    alone = {unit: subspace for unit in order if (subspace := _spanned(span, [unit]))}
    whole, *changes = trial.changes([trial.patch(subspace, moves) for subspace in (None, *alone.values())], moves)
    misses = dict(zip(alone, (miss(change, whole) for change in changes), strict=True))
    return sorted(misses, key=misses.__getitem__)


def best_unit(trial: Trial) -> int:
    moved = (fitting_steps(trial) ** 2).mean(0)
    return ranked(trial, partial(Subspace.units, len(moved)), moved, 8)[0]


def unit_offers(trial: Trial, name: str, span: Span, moved: Floats, kind: str = "") -> list[Offer]:
    """The best 1, 2, 4, ... units. Each set must beat as many of the other units that the concept moves most."""
    order = ranked(trial, span, moved, 2 * SIZES[-1])

    def controls(size: int) -> list[Subspace]:
        rng, rest = trial.rng("other units"), order[size:]
        drawn = (_spanned(span, rng.choice(rest, size, replace=False)) for _ in range(8 * trial.plan.controls))
        return list(islice(filter(None, drawn), trial.plan.controls))

    return [
        Offer(
            subspace.marked(name),
            cache(partial(controls, size)),
            f"draws of other {kind or name}",
            listing(order[:size], 4),
        )
        for size in SIZES
        if 2 * size <= len(order) and (subspace := _spanned(span, order[:size]))
    ]


def _spanned(span: Span, units: Any) -> Subspace | None:
    try:
        return span(units)
    except InputError:  # A dictionary's features can be dead, or depend on one another.
        return None
