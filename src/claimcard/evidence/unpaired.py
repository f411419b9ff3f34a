"""The input effect, estimated from unedited outputs alone, and its sensitivity to confounding and label noise.

With pairs, each row is compared with its partner. Without pairs, the gap between two concept values' mean outputs
within each label is a proxy for the swap. That gap is the concept's effect only if nothing confounds the concept given
the label, and the concept does not cause the label.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import Jackknife, distinct, jackknife_variance, ratio, within
from claimcard.evidence.observed import Observed
from claimcard.evidence.probes import auc_within
from claimcard.evidence.records import ContrastEffect, TippingPoint
from claimcard.evidence.score_tests import Measured, Noise, moments
from claimcard.evidence.targets import Targets

NOISE_RATES = np.arange(0, 81) / 200  # From 0 to 40% of the labels.
ALPHA = 0.005


@dataclass(frozen=True, eq=False)
class _Cells:
    """The rows of one concept value, split by label, with a jackknife for each label."""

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
    """Measure one contrast on the marked rows. Returns None if either value has too few groups for an interval."""
    first_code, second_code = observed.contrast_codes[contrast]
    has_first = among & (observed.concept == first_code)
    has_second = among & (observed.concept == second_code)
    labels = np.intersect1d(observed.targets.label[has_first], observed.targets.label[has_second])
    if not len(labels):
        return None
    first = _Cells.of(observed, has_first, labels)
    second = _Cells.of(observed, has_second, labels)
    if min(len(distinct(observed.targets.group[cells.all_rows])) for cells in (first, second)) < 2:
        return None

    # Each label is weighted by the precision of its gap: n₁n₂ / (n₁ + n₂).
    weights = ratio(first.counts * second.counts, first.counts + second.counts)

    def mean(values: Floats) -> Floats:
        return ratio((weights * values).sum(1), weights.sum(1))

    first_logits = first.means(observed.logits)
    second_logits = second.means(observed.logits)
    # Each label's gap is an estimate, and its variance would otherwise count towards R².
    noise = Noise(mean(jackknife_variance(second_logits - first_logits)))
    probability_gap = None
    probabilities = observed.outputs.probabilities(observed.logits)
    if probabilities is not None:
        probability_gap = second.means(probabilities) - first.means(probabilities)
        noise = Noise(noise.logit, mean(jackknife_variance(probability_gap)))

    means = {name: mean(values) for name, values in moments(first_logits, second_logits, probability_gap)}
    statistics = observed.baseline.statistics(means, noise)
    signed = statistics["logit m"]
    statistics |= {"forward": signed, "backward": signed, "asymmetry": 0 * signed}
    groups = min(len(distinct(observed.baseline.blocks[cells.all_rows])) for cells in (first, second))
    flip_rate = _min_flip_rate(observed, first, second, weights[0, :, 0])
    return Measured.of(statistics, flip_rate, len(first.all_rows) + len(second.all_rows), max(groups - 1, 1))


def _min_flip_rate(observed: Observed, first: _Cells, second: _Cells, weights: Floats) -> Floats:
    """Return the lowest flip rate consistent with the two values' decision rates: their total variation distance."""
    decisions = observed.baseline.decided
    if observed.outputs.picks_one:
        decisions = np.broadcast_to(decisions.argmax(1)[:, None], decisions.shape)
    distance = np.zeros(decisions.shape[1])
    for decision in np.unique(decisions):
        has_decision = decisions == decision
        first_rates = np.array([has_decision[cell].mean(0) for cell in first.rows])
        second_rates = np.array([has_decision[cell].mean(0) for cell in second.rows])
        distance += weights @ abs(second_rates - first_rates) / 2
    return distance / weights.sum()


def swapped_logits(observed: Observed) -> Floats:
    """Return the logits after each paired swap, `[swaps, outputs]`, which are the partner's logits."""
    return observed.logits[observed.swaps.towards]


def input_contrasts(observed: Observed) -> dict[int, Measured]:
    if observed.is_paired:
        return observed.baseline.measure_input_swaps(observed.swaps, observed.twins)
    return output_gaps(observed, np.ones(len(observed.rows), dtype=bool))


def output_gaps(observed: Observed, among: Flags, only: int | None = None) -> dict[int, Measured]:
    """Measure every unpaired contrast, or `only` one, on the marked rows. Omits contrasts with too few groups."""
    contrasts = range(len(observed.swaps.names)) if only is None else [only]
    return {contrast: gap for contrast in contrasts if (gap := output_gap(observed, contrast, among)) is not None}


def tipping_point(contrast: ContrastEffect, output: Floats, is_second: Flags, targets: Targets) -> TippingPoint:
    """Find the least confounding, and the least label noise, that would explain an unpaired gap without any use.

    The concept may be correlated with the feature that the model really uses. Or some labels may be wrong: if the
    concept is correlated with the label, mislabelled rows concentrate under one concept value, which separates the
    outputs within a label.

    The arguments cover the rows of the contrast's two concept values. `output` is the logit that differs.
    """
    return TippingPoint(
        correlation=_min_correlation(contrast, output, is_second, targets.label),
        label_noise=_min_label_noise(output, is_second, targets) if targets.label.max() else None,
    )


def _min_correlation(contrast: ContrastEffect, output: Floats, is_second: Flags, label: Indices) -> float:
    """Convert a gap g to the correlation g × sd(concept) / sd(output), taking the output as the task's feature.

    The correlation can be measured within labels or over all rows, and the smaller of the two is returned. Over all
    rows, it includes the concept's correlation with the label.
    """
    gap = max(contrast.logit.m.floor, contrast.logit.r.floor) * contrast.sigma
    concept_spread, output_spread = within(label, np.column_stack([is_second, output])).std(0)
    within_labels = gap * concept_spread / max(output_spread, 1e-30)
    overall = max(gap * is_second.std() / output.std(), abs(np.corrcoef(is_second, output)[0, 1]))
    return float(min(within_labels, overall, 1))


def _min_label_noise(output: Floats, is_second: Flags, targets: Targets) -> float | None:
    """Return the lowest rate of random label errors that could explain the separation of the two values' outputs.

    If the output depends only on the true label, the two cells of one observed label are mixtures of the same
    components. Their separation, 2 × |AUC − ½|, is then at most the distance between their mixing weights.
    """
    label = targets.label
    counts = np.zeros((2, label.max() + 1))
    np.add.at(counts, (is_second.astype(np.intp), label), 1)
    # Pooling the labels has the most power, and testing each one separately detects gaps of opposite signs.
    tested = [np.ones(counts.shape[1], dtype=bool), *np.eye(counts.shape[1], dtype=bool)]
    quantile = special.ndtri(1 - ALPHA / len(tested))
    separations = []
    for labels in tested:
        rows = np.flatnonzero(labels[label])
        auc, error = auc_within(output[rows], is_second[rows], targets.take(rows))
        separations.append(2 * (abs(auc - 0.5) - quantile * error))
    weights = np.array(tested) * counts.prod(0) / counts.sum(0)  # Each label's weight in each of those AUCs.
    for rate in NOISE_RATES:
        if (separations <= weights @ _mixing_distance(counts, rate) / weights.sum(1)).all():
            return float(rate)
    return None


def _mixing_distance(counts: Floats, rate: float) -> Floats:
    """For each observed label, return the total variation distance between the two concept values' true labels."""
    labels = counts.shape[1]
    transition = np.where(np.eye(labels, dtype=bool), 1 - rate, rate / (labels - 1))
    true_counts = np.maximum(counts @ np.linalg.inv(transition), 0)
    joint = true_counts[:, :, None] * transition  # [value, true label, observed label]
    first, second = ratio(joint, joint.sum(1, keepdims=True))
    return abs(first - second).sum(0) / 2
