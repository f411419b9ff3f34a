"""Without pairs, the gap between two concept values' mean outputs, within each label, stands in for the swap.

It is the concept's effect only if nothing confounds the concept given the label, and it does not cause the label.
"""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import Jackknife, jackknife_variance, ratio
from claimcard.measure.baseline import Measured, Noise
from claimcard.measure.observed import Observed


@dataclass(frozen=True, eq=False)
class _Cells:
    """The rows of one concept value in each label, each with its jackknife."""

    rows: list[Indices]
    jackknives: list[Jackknife]

    @classmethod
    def of(cls, observed: Observed, has_value: Flags, labels: Indices) -> "_Cells":
        rows = [np.flatnonzero(has_value & (observed.targets.label == label)) for label in labels]
        return cls(rows, [Jackknife(observed.baseline.blocks, cell) for cell in rows])

    @property
    def all_rows(self) -> Indices:
        return np.concatenate(self.rows)

    @property
    def counts(self) -> Floats:
        """`[1 + groups, labels, 1]`."""
        return np.stack([jackknife.counts for jackknife in self.jackknives], axis=1)

    def means(self, values: Floats) -> Floats:
        """`[1 + groups, labels, outputs]`."""
        return np.stack(
            [jackknife.means(values[cell]) for jackknife, cell in zip(self.jackknives, self.rows, strict=True)], axis=1
        )


def output_gap(observed: Observed, contrast: int, among: Flags) -> Measured | None:
    """One contrast on the marked rows. None if either value has too few groups for an interval."""
    first_code, second_code = observed.contrast_codes[contrast]
    has_first = among & (observed.concept == first_code)
    has_second = among & (observed.concept == second_code)
    labels = np.intersect1d(observed.targets.label[has_first], observed.targets.label[has_second])
    if not len(labels):
        return None
    first = _Cells.of(observed, has_first, labels)
    second = _Cells.of(observed, has_second, labels)
    if min(len(np.unique(observed.targets.group[cells.all_rows])) for cells in (first, second)) < 2:
        return None

    # Each label weighs by the precision of its gap: n₁n₂ / (n₁ + n₂).
    weights = ratio(first.counts * second.counts, first.counts + second.counts)

    def mean(values: Floats) -> Floats:
        return ratio((weights * values).sum(1), weights.sum(1))

    first_logits = first.means(observed.logits)
    second_logits = second.means(observed.logits)
    # Each label's gap is an estimate, and its variance would otherwise count towards R².
    noise = Noise(mean(jackknife_variance(second_logits - first_logits)))
    moved = None
    probabilities = observed.outputs.probabilities(observed.logits)
    if probabilities is not None:
        moved = second.means(probabilities) - first.means(probabilities)
        noise = Noise(noise.logit, mean(jackknife_variance(moved)))

    statistics = observed.baseline.statistics(mean, first_logits, second_logits, moved, noise)
    signed = statistics["logit m"]
    statistics |= {"forward": signed, "backward": signed, "asymmetry": 0 * signed}
    groups = min(len(np.unique(observed.baseline.blocks[cells.all_rows])) for cells in (first, second))
    flip_rate = _least_flip_rate(observed, first, second, weights[0, :, 0])
    return Measured.of(statistics, flip_rate, len(first.all_rows) + len(second.all_rows), max(groups - 1, 1))


def _least_flip_rate(observed: Observed, first: _Cells, second: _Cells, weights: Floats) -> Floats:
    """The fewest decisions that must change to turn one value's into the other's: their total variation distance."""
    decisions = observed.baseline.decided
    if observed.outputs.picks_one:
        decisions = np.broadcast_to(decisions.argmax(1)[:, None], decisions.shape)
    distance = np.zeros(decisions.shape[1])
    for decision in np.unique(decisions):
        is_given = decisions == decision
        first_rates = np.array([is_given[cell].mean(0) for cell in first.rows])
        second_rates = np.array([is_given[cell].mean(0) for cell in second.rows])
        distance += weights @ abs(second_rates - first_rates) / 2
    return distance / weights.sum()
