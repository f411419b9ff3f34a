"""What a source of candidates is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.site import Site
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.targets import Targets
from claimcard.mechanism.candidates.request import Request
from claimcard.mechanism.fits import Fitter, refits
from claimcard.mechanism.interventions import changes_under, concept_edit, state_steps
from claimcard.mechanism.states import ObservedStates, Split
from claimcard.network.edits import Edit, Run
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

MOST_FITTING_PAIRS = 512


@dataclass(frozen=True, eq=False)
class Fitting:
    """A site, and the rows that a candidate may be fitted on there."""

    observed: ObservedStates
    site: Site
    split: Split
    request: Request
    options: AuditOptions

    @property
    def states(self) -> Floats:
        """`[fitting rows, d]`."""
        return self.observed.states(self.site, self.split.fit)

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

    def rows_behind(self, swaps: Swaps) -> Indices:
        """Without pairs, the rows whose means give these swaps their shift: those of their own part of the split.

        A part that lacks a concept value has no shift of its own, and takes that of all the rows.
        """
        concept = self.observed.concept
        rows = self.split.held_out if swaps.rows[0] in self.split.held_out else self.split.fit
        return rows if len(np.unique(concept[rows])) > concept.max() else self.observed.rows

    def steps(self, swaps: Swaps | None = None) -> Floats:
        """`[swaps, d]`: real changes of the state, by default among the fitting rows."""
        swaps = self.swaps() if swaps is None else swaps
        return state_steps(self.observed, self.site, swaps, self.rows_behind(swaps))

    def patch(self, swaps: Swaps, subspace: Subspace | None, dose: float | None = None) -> Edit:
        """The edit that changes the concept within a subspace, or with None at the whole site."""
        return concept_edit(self.observed, self.site, swaps, subspace, dose, self.rows_behind(swaps))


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
    def controls() -> list[Subspace]:
        if 2 * subspace.rank > min(fitting.width, len(fitting.split.fit)):  # A second would not fit beside the first.
            return []
        rng = fitting.observed.rng("refits")
        return refits(fitting.fitter(), fitting.targets, fit, subspace.rank, fitting.options.control_count, rng)

    return Candidate(subspace, controls, "refits on shuffled labels")


def changes_in_sigmas(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], swaps: Swaps) -> Floats:
    """`[runs, swaps, outputs]`: how far each run moves the outputs of these swaps' rows."""
    return changes_under(runner, observed, runs, swaps.rows) / observed.sigma


def patch_each(runner: Runner, fitting: Fitting, subspaces: Sequence[Subspace | None], swaps: Swaps) -> Floats:
    """`[subspaces, swaps, outputs]`, in σ: the change when the swaps are made within each subspace."""
    return changes_in_sigmas(runner, fitting.observed, [fitting.patch(swaps, each) for each in subspaces], swaps)
