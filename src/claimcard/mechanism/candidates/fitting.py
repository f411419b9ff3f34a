"""The input (`Fitting`) and output (`Candidate`) of a source of candidates."""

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
from claimcard.mechanism.fits import Fitter, shuffled_refits
from claimcard.mechanism.interventions import changes_under, concept_edit, state_steps
from claimcard.mechanism.states import ObservedStates, Split
from claimcard.network.edits import Edit, Run
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

MAX_FITTING_PAIRS = 512


@dataclass(frozen=True, eq=False)
class Fitting:
    """A site, and the rows on which a candidate may be fitted there."""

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
        """Prepare the activations for closed-form fits. The result is as large as they are, so it is not cached."""
        return Fitter(self.observed.captured[self.site][self.split.fit], self.targets.label)

    def swaps(self, max_pairs: int = MAX_FITTING_PAIRS) -> Swaps:
        """Sample swaps from the fitting rows."""
        swaps = self.observed.swaps
        return swaps.take(
            swaps.sample(max_pairs, self.observed.rng("fitting moves"), np.isin(swaps.rows, self.split.fit))
        )

    def mean_shift_rows(self, swaps: Swaps) -> Indices:
        """Without pairs: the rows that estimate these swaps' mean shift, which are their own side of the split.

        If that side lacks a concept value, all the rows are used.
        """
        concept = self.observed.concept
        rows = self.split.held_out if swaps.rows[0] in self.split.held_out else self.split.fit
        return rows if len(np.unique(concept[rows])) > concept.max() else self.observed.rows

    def steps(self, swaps: Swaps | None = None) -> Floats:
        """`[swaps, d]`: real activation changes, by default on the fitting rows."""
        swaps = self.swaps() if swaps is None else swaps
        return state_steps(self.observed, self.site, swaps, self.mean_shift_rows(swaps))

    def patch(self, swaps: Swaps, subspace: Subspace | None, dose: float | None = None) -> Edit:
        """Build the edit that changes the concept within a subspace, or at the whole site if `subspace` is None."""
        return concept_edit(self.observed, self.site, swaps, subspace, dose, self.mean_shift_rows(swaps))


@dataclass(frozen=True, eq=False)
class Candidate:
    """A subspace that may carry the concept, with the controls that it must beat.

    Attributes:
        controls: Builds the control subspaces. It is lazy, because only the selected candidate needs them.
        against: A description of the controls, for the report.
        units: The neurons, heads, components or features that the subspace consists of.
        arbitrary: For a learned subspace, the result of the same search for an arbitrary target.
    """

    subspace: Subspace
    controls: Callable[[], list[Subspace]]
    against: str
    units: str = ""
    arbitrary: Subspace | None = None


def against_refits(fitting: Fitting, subspace: Subspace, fit: str) -> Candidate:
    """Return a candidate whose controls are fitted to concept values shuffled within labels."""

    @cache
    def controls() -> list[Subspace]:
        # There are too few dimensions for a second subspace of this rank.
        if 2 * subspace.rank > min(fitting.width, len(fitting.split.fit)):
            return []
        rng = fitting.observed.rng("refits")
        return shuffled_refits(
            fitting.fitter(), fitting.targets, fit, subspace.rank, fitting.options.control_count, rng
        )

    return Candidate(subspace, controls, "refits on shuffled labels")


def changes_in_sigmas(runner: Runner, observed: ObservedStates, runs: Sequence[Edit | Run], swaps: Swaps) -> Floats:
    """`[runs, swaps, outputs]`, in σ: each run's change in the outputs of these swaps' rows."""
    return changes_under(runner, observed, runs, swaps.rows) / observed.share_unit


def patch_each(runner: Runner, fitting: Fitting, subspaces: Sequence[Subspace | None], swaps: Swaps) -> Floats:
    """`[subspaces, swaps, outputs]`, in σ: the output change when the swaps are patched within each subspace."""
    return changes_in_sigmas(
        runner, fitting.observed, [fitting.patch(swaps, subspace) for subspace in subspaces], swaps
    )
