"""Without pairs: how small a fault in the data would give the same gap in a model that ignores the concept?

Two faults are common. The concept may go with the feature that the task really reads. Or some labels are wrong: where
the concept goes with the label, the wrong ones collect under one concept value, and part the outputs within a label.
"""

import numpy as np
from scipy import special

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import ratio, within
from claimcard.geometry.probes import auc_within
from claimcard.geometry.targets import Targets
from claimcard.measure.records import ContrastEffect, TippingPoint

NOISE_RATES = np.arange(0, 81) / 200  # From 0 to 40% of the labels.
ALPHA = 0.005


def tipping_point(contrast: ContrastEffect, output: Floats, is_second: Flags, targets: Targets) -> TippingPoint:
    """The arguments hold the rows of the contrast's two concept values. `output` is the logit that differs."""
    return TippingPoint(
        correlation=_correlation(contrast, output, is_second, targets.label),
        label_noise=_label_noise(output, is_second, targets) if targets.label.max() else None,
    )


def _correlation(contrast: ContrastEffect, output: Floats, is_second: Flags, label: Indices) -> float:
    """If the output were the task's feature alone, a gap g would be a correlation of g × sd(concept) / sd(output).

    A correlation may be meant within labels or over all the rows, so this takes whichever needs less. Over all the
    rows it includes what the concept shares with the label.
    """
    gap = max(contrast.logit.m.floor, contrast.logit.r.floor) * contrast.sigma
    concept_spread, output_spread = within(label, np.column_stack([is_second, output])).std(0)
    within_labels = gap * concept_spread / max(output_spread, 1e-30)
    overall = max(gap * is_second.std() / output.std(), abs(np.corrcoef(is_second, output)[0, 1]))
    return float(min(within_labels, overall, 1))


def _label_noise(output: Floats, is_second: Flags, targets: Targets) -> float | None:
    """The least rate of random label errors that could part the two values' outputs as far as they are.

    If the output depends on the true label alone, two cells of one given label are mixtures of the same parts. Their
    separation, 2 × |AUC − ½|, is then at most the distance between their mixing weights.
    """
    label = targets.label
    counts = np.zeros((2, label.max() + 1))
    np.add.at(counts, (is_second.astype(np.intp), label), 1)
    # All labels together have the most power, and each alone finds gaps of opposite signs.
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
    """`[labels]`: in each given label, the total variation between the two concept values' true labels."""
    labels = counts.shape[1]
    given_from_true = np.where(np.eye(labels, dtype=bool), 1 - rate, rate / (labels - 1))
    true_counts = np.maximum(counts @ np.linalg.inv(given_from_true), 0)
    joint = true_counts[:, :, None] * given_from_true  # [value, true label, given label]
    first, second = ratio(joint, joint.sum(1, keepdims=True))
    return abs(first - second).sum(0) / 2
