"""Probes and fits give the same results on a PyTorch device as in NumPy, and those of scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import claimcard as cc
from claimcard.core import linalg
from claimcard.evidence.probes import PENALTIES, ridge


@pytest.fixture(params=[None, torch.device("cpu")])
def device(request, monkeypatch):
    monkeypatch.setattr(linalg, "MIN_ELEMENTS", 1)
    with linalg.on_device(request.param):
        yield


@pytest.mark.parametrize("rows", [8, 40])
def test_ridge_equals_scikit_learns(device, rows):
    rng = np.random.default_rng(0)
    train, targets, test = rng.normal(size=(rows, 12)), rng.normal(size=(rows, 3)), rng.normal(size=(5, 12))
    mean_eigenvalue = (train**2).sum() / min(train.shape)
    fits = [Ridge(penalty * mean_eigenvalue, fit_intercept=False).fit(train, targets) for penalty in PENALTIES]
    np.testing.assert_allclose(ridge(train, targets, test), [fit.predict(test) for fit in fits], atol=1e-8)


def test_leace_leaves_no_covariance_within_labels(device):
    rng = np.random.default_rng(0)
    concept, label = rng.integers(2, size=60), rng.integers(3, size=60)
    states = rng.normal(size=(60, 5)) + concept[:, None] + 3 * label[:, None] * np.arange(5)
    erased = np.asarray(cc.leace(states, concept, label).erase(states))
    centred = concept - np.array([concept[label == each].mean() for each in label])
    np.testing.assert_allclose(centred @ erased, 0, atol=1e-3)
