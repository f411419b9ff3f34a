"""A probe as an alarm: fitting it, a threshold with a guaranteed false-alarm rate, and its rates on other data.

The independent units are split into three parts. Every choice is made on the first, the threshold is set on the
negatives of the second, and the rates are measured on the third.
"""

import math
import warnings
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import TooFewExamplesError
from claimcard.core.record import Record
from claimcard.core.stats import codes, split_groups, stream
from claimcard.evidence.bounds import ONE_SIDED_ALPHA, estimate_rate, unit_shares, upper_bound
from claimcard.evidence.probes import ridge

DEFAULT_FALSE_ALARMS = 0.01
THRESHOLD_SHARE = 0.45  # Of the units with a negative. Fewer would give a stricter threshold, and so less recall.
MIN_OTHER_UNITS = 30  # Of each class, for fitting and testing together.
THRESHOLD_MARGIN = 1e-3  # In standard deviations of the scores.

FOLDS = 4
PENALTIES = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)  # On the mean log loss, with standardised features.
MIN_PARTIAL_AUC_RATE = 0.1  # Too few negatives lie above a lower rate to compare probes there.
MAX_SCREENING_ROWS = 4000


class Rate(Record):
    """A share of `total` rows, with a 95% interval that counts each independent unit once."""

    value: float
    low: float
    high: float
    total: int

    @classmethod
    def of(cls, flags: Flags, units: Indices) -> "Rate":
        return cls(**estimate_rate(flags, units)._asdict(), total=len(flags))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


class Parts(NamedTuple):
    """The rows of each part. No independent unit is divided."""

    fit: Indices
    threshold: Indices
    test: Indices


def negatives_needed(false_alarms: float) -> int:
    """Return the fewest negatives whose highest score gives the guarantee: 299 for a rate of 1%."""
    return math.ceil(math.log(ONE_SIDED_ALPHA) / math.log1p(-false_alarms))


def check_enough(positive: Flags, units: Indices, false_alarms: float) -> None:
    negatives, positives = (len(np.unique(units[rows])) for rows in (~positive, positive))
    needed = negatives_needed(false_alarms)
    counting = "A pair, a group or a set of duplicates counts once."
    if negatives < needed + MIN_OTHER_UNITS:
        raise TooFewExamplesError(
            f"Too few negatives: {negatives:,} are independent. A false-alarm rate of {100 * false_alarms:g}% needs "
            f"{needed:,} for the threshold alone, and at least {needed + MIN_OTHER_UNITS:,} in all. {counting} Add "
            "negatives, or allow more false alarms."
        )
    if positives < MIN_OTHER_UNITS:
        raise TooFewExamplesError(
            f"Too few positives: {positives:,} are independent, and a monitor needs {MIN_OTHER_UNITS}. {counting}"
        )


def split_parts(positive: Flags, units: Indices, false_alarms: float, seed: int) -> Parts:
    check_enough(positive, units, false_alarms)
    rng = stream(seed, "monitor split")
    with_negatives = rng.permutation(np.unique(units[~positive]))
    count = max(round(THRESHOLD_SHARE * len(with_negatives)), negatives_needed(false_alarms))
    is_threshold = np.isin(units, with_negatives[:count])
    rest = np.flatnonzero(~is_threshold)
    is_test = split_groups(units[rest], 3, rng, 1 * positive[rest]) == 0
    parts = Parts(rest[~is_test], np.flatnonzero(is_threshold), rest[is_test])
    if len(np.unique(units[parts.fit[positive[parts.fit]]])) < FOLDS or not 0 < positive[parts.test].mean() < 1:
        raise TooFewExamplesError(
            "Too few positives remain after the groups for the threshold are set aside. Add positives, or use finer "
            "groups."
        )
    return parts


def is_flagged(scores: Floats, threshold: float) -> Flags:
    """A score that is NaN raises an alarm, since that input could not be checked."""
    return ~(scores <= threshold)


def false_alarm_bound(flags: Flags, units: Indices) -> float:
    """Return the one-sided 95% upper bound on the rate of these flags, and at least their observed rate."""
    shares = unit_shares(flags, np.ones(len(flags)), codes(units))
    return max(upper_bound(shares, ONE_SIDED_ALPHA), float(flags.mean()))


def guaranteed_threshold(scores: Floats, positive: Flags, units: Indices, parts: Parts, false_alarms: float) -> float:
    """Return the lowest threshold whose false-alarm rate is at most `false_alarms` with 95% confidence.

    With one negative in each unit, this is the order statistic of Tong, Feng and Li (2018).
    """
    rows = parts.threshold[~positive[parts.threshold]]
    negatives = scores[rows]
    ordered = np.unique(negatives)
    index = bisect_left(ordered, True, key=lambda cut: false_alarm_bound(negatives > cut, units[rows]) <= false_alarms)
    # Many negatives may tie at the threshold, and rounding in another batch must not lift them above it.
    return float(ordered[index] + THRESHOLD_MARGIN * scores[parts.fit].std())


@dataclass(frozen=True, eq=False)
class LinearScorer:
    """The score `(features − centre) @ weights`. `penalty` is None if the user supplied the weights."""

    centre: Floats
    weights: Floats
    penalty: float | None = None

    def __call__(self, features: Floats) -> Floats:
        return (features - self.centre) @ self.weights


def _standardised(features: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the standardised features, their mean, and their scale. A feature that is only rounding error gets 0."""
    centre, deviation = features.mean(0), features.std(0)
    scale = np.where(deviation > 1e-5 * np.maximum(abs(centre), abs(features).mean()), deviation, np.inf)
    return (features - centre) / scale, centre, scale


def _merit(scores: Floats, positive: Flags, false_alarms: float) -> float:
    """Return the area under the ROC curve at low false-alarm rates, where 0.5 is chance."""
    from sklearn.metrics import roc_auc_score  # Slow to import.

    return float(roc_auc_score(positive, scores, max_fpr=max(false_alarms, MIN_PARTIAL_AUC_RATE)))


def _separation(scores: Floats, positive: Flags) -> float:
    """Return the distance between the classes in standard deviations. It ranks probes that make no errors."""
    spread = np.sqrt(scores[positive].var() + scores[~positive].var())
    return float((scores[positive].mean() - scores[~positive].mean()) / (spread or 1))


def folds_of(positive: Flags, units: Indices, seed: int) -> Indices:
    return split_groups(units, FOLDS, stream(seed, "monitor folds"), 1 * positive)


def screening_merit(features: Floats, positive: Flags, fold: Indices, false_alarms: float) -> tuple[float, float]:
    """Rate some features quickly, by ridge regression with one held-out fold. Larger is better."""
    has_both = (0 < positive[fold == index].mean() < 1 for index in range(FOLDS))
    is_held_out = fold == next((index for index, both in enumerate(has_both) if both), 0)
    train = np.flatnonzero(~is_held_out)
    train = train[:: math.ceil(len(train) / MAX_SCREENING_ROWS)]
    standardised, centre, scale = _standardised(features[train])
    targets = positive[train, None] - positive[train].mean()
    predictions = ridge(standardised, targets, (features[is_held_out] - centre) / scale)[..., 0]
    truth = positive[is_held_out]
    return max((_merit(scores, truth, false_alarms), _separation(scores, truth)) for scores in predictions)


def fit_scorer(
    features: Floats, positive: Flags, fold: Indices, false_alarms: float
) -> tuple[LinearScorer, tuple[float, float]]:
    """Fit a logistic regression, with the penalty that cross-validates best. Also return that merit."""
    from sklearn.exceptions import ConvergenceWarning  # Slow to import.
    from sklearn.linear_model import LogisticRegression

    standardised, centre, scale = _standardised(features)

    def path(rows: Flags, penalties: tuple[float, ...]) -> Floats:
        """Return the weights for each penalty, `[d, penalties]`. Each fit starts from the one before."""
        model = LogisticRegression(warm_start=True, class_weight="balanced")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The threshold is valid for any weights.
            train = standardised[rows], positive[rows]
            fits = (model.set_params(C=1 / (penalty * rows.sum())).fit(*train).coef_[0].copy() for penalty in penalties)
            return np.stack(list(fits), axis=1)

    held_out = np.zeros((len(features), len(PENALTIES)))
    for index in range(fold.max() + 1):
        if 0 < positive[fold != index].mean() < 1:
            held_out[fold == index] = standardised[fold == index] @ path(fold != index, PENALTIES)
    merits = [_merit(scores, positive, false_alarms) for scores in held_out.T]
    best = int(np.argmax(merits))  # A tie goes to the strongest penalty, which depends least on these rows.
    weights = path(fold >= 0, PENALTIES[: best + 1])[:, -1]
    return LinearScorer(centre, weights / scale, PENALTIES[best]), (
        merits[best],
        _separation(held_out[:, best], positive),
    )
