"""A candidate as its source offers it: with the controls that it must beat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from claimcard.core.subspace import Subspace

if TYPE_CHECKING:
    from claimcard.auditing.trial import Trial


@dataclass(frozen=True, eq=False)
class Offer:
    """`units` says what it is made of, and `against` what the controls are.

    `doubt` is a further test on a trial's held-out moves. It gives whether the offer passed, and a sentence.
    """

    subspace: Subspace
    controls: Callable[[], list[Subspace]]
    against: str
    units: str = ""
    doubt: Callable[["Trial"], tuple[bool, str]] | None = None


def against_refits(trial: "Trial", subspace: Subspace, fit: str) -> Offer:
    @cache
    def refits() -> list[Subspace]:
        rng = trial.rng("refits")
        return [trial.fitter.fit(fit, trial.targets.shuffled(rng).values) for _ in range(trial.plan.controls)]

    return Offer(subspace, refits, "refits on shuffled labels")
