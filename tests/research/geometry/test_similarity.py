import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import pdist
from scipy.stats import ortho_group, spearmanr
from torch import nn

import claimcard as cc

MEASURES = ["cka", "rbf_cka", "svcca", "pwcca", "procrustes", "rsa", "overlap"]


def related(seed, rows=80, width=6):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, width))
    return x, x @ rng.normal(size=(width, width)) + 2 * rng.normal(size=(rows, width)), rng


def value(x, y, measure):
    return cc.similarity(x, y, measure, permutations=0).value


def test_the_published_check_values():
    legacy = np.random.RandomState(1337)
    x = legacy.randn(100, 10)
    y = legacy.randn(100, 10) + x
    found = cc.cka(x, y, unbiased=False), cc.cka(x, y), cc.cka(x, y, "rbf", unbiased=False, width=0.5)
    assert found == pytest.approx((0.55761, 0.51346, 0.65483), abs=1e-5)


@given(st.integers(0, 999), st.integers(1, 90), st.sampled_from(["linear", "rbf"]), st.booleans())
def test_cka_is_the_same_for_any_batching_order_and_padding(seed, size, kernel, unbiased):
    x, y, rng = related(seed)
    order, expected = rng.permutation(80), cc.cka(x, y, kernel, unbiased=unbiased)
    assert cc.cka(x[order], torch.tensor(y[order]), kernel, unbiased=unbiased, batch_size=size) == pytest.approx(
        expected
    )
    assert cc.cka(
        np.pad(x, ((0, 0), (0, 100)), constant_values=7), y + 1e6, kernel, unbiased=unbiased
    ) == pytest.approx(expected)
    assert cc.cka(x, x, kernel, unbiased=unbiased) == pytest.approx(1)


def test_each_measure_equals_a_plain_computation():
    x, y, _ = related(0)
    a, b = ((part - part.mean(0)) / np.linalg.norm(part - part.mean(0)) for part in (x, y))
    squares, weights = np.linalg.eig(np.linalg.solve(a.T @ a, a.T @ b) @ np.linalg.solve(b.T @ b, b.T @ a))
    variates = a @ weights / np.linalg.norm(a @ weights, axis=0)
    neighbours = [np.argsort(np.linalg.norm(part[:, None] - part, axis=2))[:, 1:11] for part in (x, y)]
    expected = {
        "cka": cc.cka(x, y),
        "rbf_cka": cc.cka(x, y, "rbf"),
        "svcca": np.sqrt(squares).mean(),
        "pwcca": np.average(np.sqrt(squares), weights=abs(variates.T @ a).sum(1)),
        "procrustes": 1 - ((a @ orthogonal_procrustes(a, b)[0] - b) ** 2).sum() / 2,
        "rsa": spearmanr(pdist(x), pdist(y)).statistic,
        "overlap": np.mean([len(set(one) & set(other)) for one, other in zip(*neighbours, strict=True)]) / 10,
    }
    assert {name: value(x, y, name) for name in MEASURES} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("measure", MEASURES)
@given(st.integers(0, 999), st.floats(1e-8, 1e8))
def test_the_stated_invariances(measure, seed, scale):
    x, y, rng = related(seed)
    first, second = ortho_group.rvs(6, size=2, random_state=rng)
    if measure == "pwcca":
        first, second = np.eye(6)[rng.permutation(6)], second * rng.uniform(0.1, 10, 6)
    assert value(scale * (x @ first + 5), y @ second - 3, measure) == pytest.approx(value(x, y, measure), abs=1e-4)


@pytest.mark.parametrize("measure", MEASURES)
def test_stretching_one_axis_is_not_ignored(measure):
    x, y = np.random.default_rng(0).normal(size=(2, 200, 6))
    y[:, 0] = x[:, 0]
    assert abs(value(x * [100, 1, 1, 1, 1, 1], y, measure) - value(x, y, measure)) > 0.02


@pytest.mark.parametrize("measure", MEASURES)
def test_chance_is_what_unrelated_states_give_even_when_they_are_wide(measure):
    x, y = np.random.default_rng(0).normal(size=(2, 40, 300))
    x[1], x[:, 0] = x[0], 1
    found = cc.similarity(x, y, measure)[measure]
    assert found.value == pytest.approx(found.chance, abs=0.1)
    assert found.value < 0.99
    assert value(x, x, measure) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("function", [cc.cka, cc.similarity])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.full((20, 3), 0.1), "all equal"),
        (np.eye(20), "equally far"),
        (np.ones((19, 3)), "19 and 20"),
        (np.full((20, 3), np.nan), "NaN"),
    ],
)
def test_states_without_an_answer_are_refused(function, x, message):
    with pytest.raises(cc.InputError, match=message):
        function(x, np.random.default_rng(0).normal(size=(20, 3)))


def test_stir_tells_apart_models_that_cka_finds_alike():
    """The second also reads four inputs that hardly vary in the data, and that the first ignores."""
    inputs, models = torch.randn(200, 8) * torch.tensor([1.0] * 4 + [0.05] * 4), []
    for gain in (0.0, 3.0):
        models.append(nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2)))
        models[-1][0].weight.data = torch.tensor([1.0] * 4 + [gain] * 4).diag()
    found = cc.stir(*models, inputs, steps=300)
    assert found["cka"].value > 0.95
    assert found["first_given_second"].value - found["second_given_first"].value > 0.2
    assert max(found["first_residual"].value, found["second_residual"].value) < 1e-3
    assert all(weight.grad is None and weight.requires_grad for model in models for weight in model.parameters())
