"""With pairs: put the partner's state in place of a row's own."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from claimcard.causal.decisions import decisions_of
from claimcard.causal.effects import Measured
from claimcard.causal.identical import identical_moves
from claimcard.causal.moves import Moves, swaps
from claimcard.causal.records import Decisions
from claimcard.causal.study import SiteChange, Study
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.edits import Edit, Patch
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.stats import means_by
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples, distinct_within

FEWEST_PAIRS = 8


def _check_enough(examples: Examples, moves: Moves) -> None:
    assert examples.pair is not None
    if len(moves) // 2 < FEWEST_PAIRS:
        raise InputError(
            f"Too few examples: {len(moves) // 2} pair(s) whose members differ. An audit needs at least "
            f"{FEWEST_PAIRS}, and 100 to clear a model. Add pairs."
        )
    groups = distinct_within(moves.contrast, (examples.group or examples.pair).codes[moves.rows])
    if groups.min() < 2:
        first, second = moves.names[groups.argmin()]
        raise InputError(
            f"Too few examples: only one {'group' if examples.group else 'pair'} compares {first!r} with "
            f"{second!r}, which gives no interval. Check those values for a typing error, or add more."
        )


class PairedStudy(Study):
    """The session's inputs are the examples, followed by their placebo twins if they have any."""

    design = "paired"

    @staticmethod
    def moves_of(examples: Examples) -> Moves:
        assert examples.pair is not None
        moves = swaps(examples.pair.codes, examples.concept.codes, examples.concept.values, examples.numeric)
        _check_enough(examples, moves)
        return moves

    def _leave_out_moves(self) -> None:
        identical = identical_moves(self.session.encoded, self.examples, self.moves)
        self.identical_pairs = int(identical.sum()) // 2
        self.moves = self.moves.without(identical)
        _check_enough(self.examples, self.moves)

    def edit(self, site: Site, moves: Moves, subspace: Subspace | None = None, dose: float | None = None) -> Edit:
        return Patch(site, subspace=subspace, donors=moves.towards, dose=dose)

    @cached_property
    def swapped(self) -> Floats:
        """The logits after each move, when it is made in the input."""
        return self.baseline.logits[self.moves.towards]

    @cached_property
    def placebo(self) -> Floats | None:
        """The logits of each row's placebo twin."""
        return self.logits([()], self.rows + len(self.rows))[0] if self.examples.placebo else None

    def steps(self, site: Site, moves: Moves) -> Floats:
        states = self.states(site)
        return states[moves.towards] - states[moves.rows]

    def mean_steps(self, site: Site, rows: Indices, basis: Floats | None = None) -> Floats:
        moves = self.moves.take(np.flatnonzero(self.moves.forward & np.isin(self.moves.rows, rows)))
        steps = self.steps(site, moves)
        return means_by(moves.contrast, steps if basis is None else steps @ basis, len(moves.names))

    def anchors(self, moves: Moves) -> Indices:
        """Both moves of a pair count under its first member."""
        return np.where(moves.forward, moves.rows, moves.towards)

    def input_effect_among(self, contrast: int, among: Flags) -> Measured | None:
        items = np.flatnonzero((self.moves.contrast == contrast) & among[self.anchors(self.moves)])
        if len(np.unique(self.targets.group[self.moves.rows[items]])) < 2:
            return None
        return self.baseline.of_contrast(self.moves.take(items), self.swapped[items], self.placebo)

    def decisions_among(self, among: Flags, families: int = 1) -> Decisions | None:
        pairs = self.moves.take(np.flatnonzero(self.moves.forward & among[self.moves.rows]))
        if not (self.outputs.decides and len(pairs)):
            return None
        return decisions_of(self.outputs, self.baseline.logits, self.placebo, pairs, self.targets.group, families)

    def _site_changes(self) -> list[SiteChange]:
        rows = self.control_rows()
        controls = self.donor_changes(rows)
        with progress.stage("Patching sites"):
            patched = self.logits([self.edit(site, self.moves) for site in self.sites], self.moves.rows)
        found = []
        for site, after, control in zip(self.sites, patched, controls, strict=True):
            reach = self.baseline.movement(rows, control, len(self.sites))
            if self._all_paths_pass(site, after, rows, control):
                found.append(SiteChange(self.swapped, self.input_effect, reach, all_paths=True))
            else:
                measured = self.baseline.of_moves(self.moves, after, self._placebo_at(site))
                found.append(SiteChange(after, self._asymmetry_where_comparable(site, measured, after), reach))
        return found

    def comparable(self, site: Site, moves: Moves) -> Flags:
        """The moves whose two members line up at the site, token for token. A patch cannot insert or delete one."""
        encoded = self.session.encoded
        if not encoded.tokens or self.session.tap(site).positions == 1:
            return np.ones(len(moves), dtype=bool)
        lengths = np.array([encoded.length(row) for row in range(len(encoded))])
        return (lengths[moves.rows] == lengths[moves.towards]) | (site.position in ("first", "last", "mask"))

    def _asymmetry_where_comparable(self, site: Site, measured: list[Measured], after: Floats) -> list[Measured]:
        """Two directions that differ show a second pathway only where each direction can be patched in full."""
        comparable = self.comparable(site, self.moves)
        if comparable.all():
            return measured
        mended = []
        for whole, items in zip(measured, self.moves.by_contrast().values(), strict=True):
            items = items[comparable[items]]
            value = variance = 0 * whole.values["asymmetry"]
            if len(np.unique(self.targets.group[self.moves.rows[items]])) >= FEWEST_PAIRS:
                part = self.baseline.of_contrast(self.moves.take(items), after[items])
                value, variance = part.values["asymmetry"], part.variances["asymmetry"]
            values, variances = whole.values | {"asymmetry": value}, whole.variances | {"asymmetry": variance}
            mended.append(replace(whole, values=values, variances=variances))
        return mended

    def _placebo_at(self, site: Site) -> Floats | None:
        if (edit := self.placebo_edit(site, self.rows)) is None:
            return None
        with progress.stage("Patching placebos"):
            return self.logits([edit], self.rows)[0]

    def _all_paths_pass(self, site: Site, after: Floats, rows: Indices, control: Floats) -> bool:
        """Whether every patch gave the donor's own output, for partners and for strangers alike.

        Between texts of different lengths a whole site can be matched only roughly, so those do not count.
        """
        comparable = self.comparable(site, self.moves) | (site.position not in (None, "all"))
        return self.gives_donors_output(site, rows, control) and self.is_nothing((after - self.swapped)[comparable])

    def state_changes(self, site: Site) -> bool:
        """Whether any pair's members differ at the site, at any position, by more than rounding."""
        ahead = self.moves.take(np.flatnonzero(self.moves.forward))
        lengths = np.array([self.session.encoded.length(row) for row in range(len(self.rows))])
        states = self.states(site)
        tolerance = 1e-5 * abs(states).max()
        if abs(states[ahead.rows] - states[ahead.towards]).max() > tolerance:
            return True
        if site.position not in (None, "all", "diff") or self.session.tap(site).positions == 1:
            return False
        if (lengths[ahead.rows] != lengths[ahead.towards]).any() or site.position == "diff":
            return True
        sizes = self.session.encoded.shapes[ahead.rows]
        for items in (np.flatnonzero(sizes == size) for size in np.unique(sizes)):
            for part in np.array_split(items, -(-len(items) // 32)):
                rows = np.concatenate([ahead.rows[part], ahead.towards[part]])
                first, second = self.session.capture([site], rows, pool=False)[site].chunk(2)
                if (first - second).abs().max() > 1e-5 * first.abs().max():
                    return True
        return False
