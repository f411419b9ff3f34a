import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from hypothesis import given, strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import claimcard as cc
from claimcard.evidence.probes import PENALTIES, auc_within, quadratic_probe, ridge
from claimcard.evidence.targets import prepare_probe_inputs

FITS = [cc.mean_shift, cc.leace, cc.probe_direction]


def sample(rows=400, width=8, values=2, seed=0, gap=1.0):
    rng = np.random.default_rng(seed)
    concept = rng.permutation(np.arange(rows) % values)
    mixing = rng.normal(size=(width, width))
    return (rng.normal(size=(rows, width)) + gap * np.eye(width)[concept]) @ mixing + 3, concept


@pytest.mark.parametrize("shape", [(30, 5), (10, 40)])
def test_ridge_matches_scikit_learn(shape):
    rng = np.random.default_rng(0)
    train, targets, test = rng.normal(size=shape), rng.normal(size=(shape[0], 2)), rng.normal(size=(4, shape[1]))
    for found, penalty in zip(ridge(train, targets, test), PENALTIES * (train**2).sum() / min(shape), strict=True):
        np.testing.assert_allclose(
            found, Ridge(penalty, fit_intercept=False).fit(train, targets).predict(test), atol=1e-7
        )


def test_auc_and_its_error_match_scikit_learn_and_a_bootstrap():
    rng = np.random.default_rng(0)
    concept = np.arange(300) % 2
    scores = np.round(rng.normal(size=300) + concept, 1)
    auc, error = auc_within(scores, concept == 1, prepare_probe_inputs(scores[:, None], concept, None, None, False)[1])
    draws = [roc_auc_score(concept[rows], scores[rows]) for rows in rng.integers(300, size=(400, 300))]
    assert auc == pytest.approx(roc_auc_score(concept, scores))
    assert error == pytest.approx(np.std(draws), rel=0.12)


def test_a_probe_reaches_the_analytic_auc_and_its_control_stays_at_chance():
    found = cc.linear_probe(*sample(4000))
    assert found.low < 0.8413 < found.high  # Φ(d′ / √2), with d′ = √2
    assert found.shuffled_auc == pytest.approx(0.5, abs=0.04)


def test_a_probe_does_not_credit_what_the_label_explains():
    rng = np.random.default_rng(0)
    label = np.arange(1000) % 2
    concept, states = (
        np.where(rng.random(1000) < 0.9, label, 1 - label),
        rng.normal(size=(1000, 4)) + 3 * label[:, None],
    )
    assert cc.linear_probe(states, concept).decodable
    assert not cc.linear_probe(states, concept, label).decodable


def test_groups_never_straddle_a_split():
    group = np.arange(600) // 10
    states = np.random.default_rng(0).normal(size=(60, 200))[group]
    assert cc.linear_probe(states, group % 2).auc > 0.99
    assert not cc.linear_probe(states, group % 2, group=group).decodable


def test_an_exclusive_or_needs_the_nonlinear_probe():
    states = np.random.default_rng(0).normal(size=(600, 5))
    matrix, targets = prepare_probe_inputs(states, states[:, 0] * states[:, 1] > 0, None, None, False)
    assert not cc.linear_probe(states, targets.classes[:, 0]).decodable
    assert quadratic_probe(matrix, targets, 0).auc > 0.9


@pytest.mark.parametrize(("rows", "width", "values"), [(400, 8, 2), (400, 8, 4), (30, 50, 3)])
def test_leace_agrees_with_concept_erasure(rows, width, values):
    states, concept = map(torch.from_numpy, sample(rows, width, values))
    options = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-8}
    theirs = LeaceEraser.fit(states, torch.nn.functional.one_hot(concept).double(), **options)
    np.testing.assert_allclose(cc.leace(states, concept).erase(states), theirs(states), atol=1e-6, rtol=0)


@given(st.sampled_from(FITS[:2]), st.integers(2, 5), st.sampled_from([1e-9, 1.0, 1e7]), st.integers(0, 50))
def test_erasure_equalises_integer_categories_at_any_scale(fit, values, scale, seed):
    states, concept = sample(values=values, seed=seed)
    erased = fit(states * scale, concept).erase(states * scale).numpy() / scale
    assert np.ptp([erased[concept == value].mean(0) for value in range(values)], axis=0).max() < 1e-8


def test_the_mean_shift_is_taken_within_labels():
    label, concept = np.repeat([0, 0, 1, 1], [90, 10, 10, 90]), np.repeat([0, 1, 0, 1], [90, 10, 10, 90])
    direction = cc.mean_shift(np.stack([5.0 * label, concept], axis=1), concept, label).write[:, 0]
    np.testing.assert_allclose(direction.abs(), [0, 1], atol=1e-12)


@given(st.sampled_from(FITS), st.integers(0, 50))
def test_every_fit_turns_with_a_rotation(fit, seed):
    states, concept = sample(seed=seed, values=3)
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(8, 8)))[0]
    turned = fit(states @ rotation, concept).erase(states @ rotation)
    np.testing.assert_allclose(turned, fit(states, concept).erase(states).numpy() @ rotation, atol=1e-7)


@pytest.mark.parametrize("fit", FITS)
def test_constant_states_give_an_identity_eraser_and_chance(fit):
    states, concept = np.full((40, 3), 0.1), np.arange(40) % 2
    assert fit(states, concept).rank == 0
    np.testing.assert_array_equal(fit(states, concept).erase(states), states)
    assert cc.linear_probe(states, concept).auc == 0.5
