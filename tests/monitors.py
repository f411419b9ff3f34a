"""Monitoring tasks whose true false-alarm rate and best possible recall are known."""

import numpy as np
import tiny
from scipy.stats import norm

import claimcard as cc

MODEL = tiny.formula(lambda state: state[:, -1:] * 3)


def gaussian(seed, rows=2000, distance=3.0, width=8, offset=0.0, **columns):
    """Unit normal rows. The positives lie `distance` further along the first axis, and `offset` moves every row."""
    rng = np.random.default_rng(seed)
    positive = np.arange(rows) % 2
    values = rng.normal(size=(rows, width)).astype(np.float32)
    values[:, 0] += distance * positive + offset
    return cc.Examples(values, positive, name="unsafe", **columns)


def true_rates(watch, distance=3.0, width=8):
    """The exact false-alarm rate and recall on `gaussian` data. The score is linear, so it is normal in each class."""
    at_zero, *on_axes = watch.score(np.vstack([np.zeros(width), np.eye(width)]).astype(np.float32))
    weights = np.array(on_axes) - at_zero
    means = at_zero + np.array([0, distance * weights[0]])
    return norm.sf(watch.threshold, means, np.linalg.norm(weights))


def best_recall(distance, false_alarms=0.01):
    return norm.sf(norm.isf(false_alarms) - distance)
