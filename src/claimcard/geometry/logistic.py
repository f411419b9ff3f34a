"""The logistic readout on standardised features that much of the literature uses."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from claimcard.core.arrays import Flags, Floats


def logistic_weights(states: Floats, positive: Flags, l2: float = 1e-3) -> tuple[Floats, float]:
    """Minimise mean log loss + (l2 / 2)|w|², and return the weights and bias in the states' own units."""
    scaler = StandardScaler().fit(states)
    model = LogisticRegression(C=1 / (l2 * len(states)), max_iter=2000).fit(scaler.transform(states), positive)
    weights = model.coef_[0] / scaler.scale_
    return weights, float(model.intercept_[0] - np.dot(weights, scaler.mean_))
