"""A probe that is fitted on some rows and scored on others."""

from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.stats import within
from claimcard.geometry.probes import PENALTIES, best_auc, ridge
from claimcard.measure.states import ObservedStates

LEAST_AUC = 0.6


class Transfer(NamedTuple):
    """The AUC within labels with its 95% interval, beside that for shuffled values. `scores` has every row's."""

    auc: float
    low: float
    high: float
    shuffled_auc: float
    scores: Floats

    @property
    def is_decodable(self) -> bool:
        return self.auc > LEAST_AUC and self.low > max(0.5, self.shuffled_auc)


def transfer(
    observed: ObservedStates, features: Floats, train: Indices, test: Indices, penalty: float
) -> Transfer | None:
    """With one feature, training only sets the sign. None if the test rows have one concept value in each label."""
    targets = observed.targets
    shuffled = targets.shuffled(observed.rng("shuffled probe"))
    features = features if features.size else np.zeros((len(features), 1))
    label = targets.take(train).label
    values = np.hstack([targets.values, shuffled.values])[train]
    scores = ridge(within(label, features[train]), within(label, values), features)[PENALTIES.searchsorted(penalty)]
    real, control = np.split(scores, 2, axis=1)
    try:
        auc, low, high = best_auc(real[test], targets.take(test))
        shuffled_auc, _, _ = best_auc(control[test], shuffled.take(test))
    except InputError:
        return None
    return Transfer(auc, low, high, shuffled_auc, real)
