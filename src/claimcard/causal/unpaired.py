"""Without pairs: shift each state by the within-label difference of the concept's means."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from claimcard.causal.effects import Measured
from claimcard.causal.moves import Moves, shifts
from claimcard.causal.study import SiteChange, Study, targets_of
from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.edits import Add, Edit
from claimcard.core.errors import InputError
from claimcard.core.record import Value
from claimcard.core.site import Site
from claimcard.core.stats import Jackknife, codes, jackknife_variance, ratio, stream
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples, distinct_within
from claimcard.geometry.fits import mean_weights

FEWEST_IN_CELL = 10
REPLICATES = 32


def categories(examples: Examples) -> tuple[Indices, list[Value]]:
    """The values to compare. A number is split at its median."""
    if examples.numeric:
        return targets_of(examples).classes[:, 0].astype(np.intp), ["lower half", "upper half"]
    return examples.concept.codes, examples.concept.values


class UnpairedStudy(Study):
    """Valid only if nothing confounds the concept given the label, and the concept does not cause the label."""

    design = "unpaired"

    @staticmethod
    def moves_of(examples: Examples) -> Moves:
        concept, values = categories(examples)
        label = targets_of(examples).label
        cells = np.zeros((len(values), label.max() + 1), dtype=np.intp)
        np.add.at(cells, (concept, label), 1)
        if cells.min() < FEWEST_IN_CELL:
            value, stratum = divmod(int(cells.argmin()), cells.shape[1])
            where = f" with the label {examples.label.values[stratum]!r}" if examples.label else ""
            raise InputError(
                f"Too few examples: {cells.min()} of {values[value]!r}{where}. Without pairs, each concept value "
                f"needs {FEWEST_IN_CELL} in each label. Add examples, merge rare values or labels, or make pairs."
            )
        if examples.group and (groups := distinct_within(concept, examples.group.codes)).min() < 2:
            raise InputError(
                f"All the examples of {values[groups.argmin()]!r} are in one group, so the concept cannot be told "
                "from the group. Add groups, or use finer ones."
            )
        return shifts(concept, values)

    @cached_property
    def concept(self) -> Indices:
        return categories(self.examples)[0]

    def _mean_weights(self, rows: Indices) -> Floats:
        return mean_weights(np.eye(self.concept.max() + 1)[self.concept[rows]], self.targets.label[rows])

    def _shift(self, site: Site, moves: Moves, means: Floats) -> Edit:
        return Add(site, means[moves.towards] - means[self.concept[moves.rows]])

    def edit(self, site: Site, moves: Moves, subspace: Subspace | None = None, dose: float | None = None) -> Edit:
        means = self._mean_weights(self.rows) @ self.states(site)
        if subspace is not None:
            means = means @ to_floats(subspace.read) @ to_floats(subspace.write).T
        return self._shift(site, moves, means * (1.0 if dose is None else dose))

    def steps(self, site: Site, moves: Moves) -> Floats:
        means = self._mean_weights(self.rows) @ self.states(site)
        return means[moves.towards] - means[self.concept[moves.rows]]

    def mean_steps(self, site: Site, rows: Indices, basis: Floats | None = None) -> Floats:
        states = self.states(site)[rows]
        means = self._mean_weights(rows) @ (states if basis is None else states @ basis)
        first, second = np.triu_indices(len(means), 1)
        return means[second] - means[first]

    def anchors(self, moves: Moves) -> Indices:
        return moves.rows

    def input_effect_among(self, contrast: int, among: Flags) -> Measured | None:
        """The gap between two values' mean outputs within each label stands in for T."""
        baseline, label = self.baseline, self.targets.label
        values = [among & (self.concept == end[contrast]) for end in np.triu_indices(self.concept.max() + 1, 1)]
        strata = np.intersect1d(*(label[rows] for rows in values))
        cells = [[np.flatnonzero(rows & (label == stratum)) for stratum in strata] for rows in values]
        if not len(strata) or min(len(np.unique(self.targets.group[np.concatenate(side)])) for side in cells) < 2:
            return None
        knives = [[Jackknife(baseline.blocks, rows) for rows in side] for side in cells]

        def cell_means(values: Floats) -> tuple[Floats, Floats]:
            low, high = (
                np.stack([knife.means(values[rows]) for knife, rows in zip(*side, strict=True)], axis=1)
                for side in zip(knives, cells, strict=True)
            )
            return low, high

        low, high = (np.stack([knife.counts for knife in side], axis=1) for side in knives)
        weights = ratio(low * high, low + high)

        def mean(values: Floats) -> Floats:
            return ratio((weights * values).sum(1), weights.sum(1))

        logits, probabilities = cell_means(baseline.logits), self.outputs.probabilities(baseline.logits)
        change = None if probabilities is None else np.subtract(*cell_means(probabilities)[::-1])
        # Each label's gap is an estimate, and its variance would otherwise count towards R².
        noise = [
            np.zeros(1) if gap is None else mean(jackknife_variance(gap)) for gap in (logits[1] - logits[0], change)
        ]
        found = baseline.statistics(mean, logits, change, (noise[0], noise[1]))
        found |= {"forward": found["logit m"], "backward": found["logit m"], "asymmetry": 0 * found["logit m"]}
        sides = [np.concatenate(side) for side in cells]
        degrees = max(min(len(np.unique(baseline.blocks[rows])) for rows in sides) - 1, 1)
        return Measured.of(found, self._least_flips(cells, weights[0, :, 0]), sum(map(len, sides)), degrees)

    def _least_flips(self, cells: list[list[Indices]], weights: Floats) -> Floats:
        """The smallest share of decisions that must differ to turn one value's decisions into the other's."""
        decisions = self.outputs.decisions(self.baseline.logits)
        distance = np.zeros(decisions.shape[1])
        for decision in np.unique(decisions):
            low, high = (np.array([(decisions[rows] == decision).mean(0) for rows in side]) for side in cells)
            distance += weights @ abs(high - low) / 2
        return distance / weights.sum()

    def _site_changes(self) -> list[SiteChange]:
        rows = self.control_rows()
        donated = self.donor_changes(rows)
        controls = self._label_changes(rows) if self.targets.label.max() else donated
        with progress.stage("Shifting sites"):
            shifted = self.logits([self.edit(site, self.moves) for site in self.sites], self.moves.rows)
        found = []
        for site, after, control, change in zip(self.sites, shifted, controls, donated, strict=True):
            measured = self._with_shift_error(site, self.baseline.of_moves(self.moves, after))
            reach = self.baseline.movement(rows, control, len(self.sites))
            found.append(SiteChange(after, measured, reach, self.gives_donors_output(site, rows, change)))
        return found

    def _label_changes(self, rows: Indices) -> Floats:
        """The positive control: shift each state to another label, as the concept is shifted to another value."""
        label = self.targets.label
        weights = mean_weights(np.eye(label.max() + 1)[label], self.concept)
        other = (label[rows] + stream(self.seed, "labels").integers(1, label.max() + 1, len(rows))) % (label.max() + 1)
        means = [weights @ self.states(site) for site in self.sites]
        with progress.stage("Running the positive control"):
            edits = [Add(site, mean[other] - mean[label[rows]]) for site, mean in zip(self.sites, means, strict=True)]
            return self.changes(edits, rows)

    @cached_property
    def _resamples(self) -> list[tuple[Indices, Floats]]:
        """Bootstrap draws of whole groups, or of rows within concept × label cells, each with its mean weights."""
        rng = stream(self.seed, "shift bootstrap")
        key = self.targets.group if self.examples.group else self.concept * len(self.rows) + self.targets.label
        sets = np.split(np.argsort(key, kind="stable"), np.cumsum(np.bincount(codes(key)))[:-1])
        draws = []
        for _ in range(REPLICATES):
            if self.examples.group:
                draws.append(np.concatenate([sets[index] for index in rng.integers(len(sets), size=len(sets))]))
            else:
                draws.append(np.concatenate([rng.choice(rows, len(rows)) for rows in sets]))
        return [(rows, self._mean_weights(rows)) for rows in draws]

    def _with_shift_error(self, site: Site, measured: list[Measured]) -> list[Measured]:
        """The shift is an estimate too. Run each of its resamples on a few rows, and add the spread that they cause."""
        rng = stream(self.seed, "shift rows")
        each = int(np.clip(len(self.rows) // 16, 16, 128))
        sides = codes(self.moves.contrast * 2 + self.moves.forward)
        moves = self.moves.take(
            np.concatenate([rng.permutation(np.flatnonzero(sides == side))[:each] for side in range(sides.max() + 1)])
        )
        states = self.states(site)
        edits = [
            self.edit(site, moves),
            *(self._shift(site, moves, weights @ states[rows]) for rows, weights in self._resamples),
        ]
        with progress.stage("Resampling the shift"):
            afters = self.logits(edits, moves.rows)
        widened = []
        for index, contrast in enumerate(measured):
            items = np.flatnonzero(moves.contrast == index)
            draws = [self.baseline.pooled.move_statistics(moves.take(items), after[items]) for after in afters]
            errors = {}
            for name in draws[0]:
                values = np.array([draw[name][0] for draw in draws])
                values = np.sqrt(values) if name.endswith("square") else values
                errors[name] = np.sqrt(((values[1:] - values[0]) ** 2).mean(0))
            widened.append(replace(contrast, edit_errors=errors, degrees=min(contrast.degrees, REPLICATES)))
        return widened
