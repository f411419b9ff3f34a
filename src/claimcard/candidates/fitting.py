"""What a source of candidates is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from claimcard.candidates.request import Request
from claimcard.core.arrays import Floats
from claimcard.core.edits import Edit, Run
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import Fitter
from claimcard.geometry.targets import Targets
from claimcard.measure.interventions import changes_under, concept_edit, state_steps
from claimcard.measure.observed import Observed
from claimcard.measure.split import Split
from claimcard.measure.swaps import Swaps
from claimcard.models.runner import Runner
from claimcard.options import AuditOptions

MOST_FITTING_PAIRS = 512


@dataclass(frozen=True, eq=False)
class Fitting:
    """A site, and the rows that a candidate may be fitted on there."""

    observed: Observed
    site: Site
    split: Split
    request: Request
    options: AuditOptions

    @property
    def states(self) -> Floats:
        """`[fitting rows, d]`."""
        return self.observed.states(self.site)[self.split.fit]

    @property
    def targets(self) -> Targets:
        return self.observed.targets.take(self.split.fit)

    @property
    def width(self) -> int:
        return self.observed.model.at(self.site).width

    def fitter(self) -> Fitter:
        """The states, ready for closed-form fits. It is as large as they are, so it is not kept."""
        return Fitter(self.states, self.targets.label)

    def swaps(self, most: int = MOST_FITTING_PAIRS) -> Swaps:
        """A sample of the fitting rows' swaps."""
        swaps = self.observed.swaps
        return swaps.take(swaps.sample(most, self.observed.rng("fitting moves"), np.isin(swaps.rows, self.split.fit)))

    def steps(self) -> Floats:
        """`[swaps, d]`: real changes of the state, among the fitting rows."""
        return state_steps(self.observed, self.site, self.swaps())

    def patch(self, swaps: Swaps, subspace: Subspace | None, dose: float | None = None) -> Edit:
        """The edit that changes the concept within a subspace, or with None at the whole site."""
        return concept_edit(self.observed, self.site, swaps, subspace, dose)


@dataclass(frozen=True, eq=False)
class Candidate:
    """A subspace that may carry the concept, with the controls that it must beat.

    Attributes:
        controls: Makes them, which only the chosen candidate needs. `against` says what they are.
        units: The neurons, heads, components or features that it is made of.
        arbitrary: For a learned subspace, what the same search found for an arbitrary aim.
    """

    subspace: Subspace
    controls: Callable[[], list[Subspace]]
    against: str
    units: str = ""
    arbitrary: Subspace | None = None


def against_refits(fitting: Fitting, subspace: Subspace, fit: str) -> Candidate:
    """A candidate whose controls are fits to the concept shuffled within labels."""

    @cache
    def refits() -> list[Subspace]:
        rng = fitting.observed.rng("refits")
        fitter = fitting.fitter()
        targets = fitting.targets
        return [fitter.fit(fit, targets.shuffled(rng).values) for _ in range(fitting.options.control_count)]

    return Candidate(subspace, refits, "refits on shuffled labels")


def changes_in_sigmas(runner: Runner, observed: Observed, runs: Sequence[Edit | Run], swaps: Swaps) -> Floats:
    """`[runs, swaps, outputs]`: how far each run moves the outputs of these swaps' rows."""
    return changes_under(runner, observed, runs, swaps.rows) / observed.sigma


def patch_each(runner: Runner, fitting: Fitting, subspaces: Sequence[Subspace | None], swaps: Swaps) -> Floats:
    """`[subspaces, swaps, outputs]`, in σ: the change when the swaps are made within each subspace."""
    return changes_in_sigmas(runner, fitting.observed, [fitting.patch(swaps, each) for each in subspaces], swaps)
