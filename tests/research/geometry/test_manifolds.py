import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import claimcard as cc


def sphere(dimension, count, rng):
    """Points of a sphere, bent into 200 dimensions."""
    points = rng.normal(size=(count, dimension + 1))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return np.sin(points @ rng.normal(size=(dimension + 1, 200)) + rng.uniform(0, 7, 200))


@pytest.mark.parametrize("dimension", [2, 5, 8])
def test_twonn_finds_the_dimension_of_a_bent_sphere(dimension):
    assert cc.intrinsic_dimension(sphere(dimension, 5000, np.random.default_rng(0))) == pytest.approx(
        dimension, rel=0.1
    )


@pytest.mark.parametrize("method", ["twonn", "mle"])
def test_duplicates_constants_and_scale_change_no_dimension(method):
    points = sphere(3, 600, np.random.default_rng(0))
    messy = np.pad(np.vstack([points, points[:300], points[:200] * (1 + 1e-7)]), ((0, 0), (0, 5)), constant_values=2)
    assert cc.intrinsic_dimension(1e-9 * messy, method) == pytest.approx(
        cc.intrinsic_dimension(points, method), rel=1e-4
    )
    assert cc.intrinsic_dimension(points, method) == pytest.approx(3, rel=0.15)


def test_the_participation_ratio_and_a_grid():
    assert cc.intrinsic_dimension(
        np.vstack([np.diag([1, 1, 2]), -np.diag([1, 1, 2])]), "participation"
    ) == pytest.approx(36 / 18)
    with pytest.raises(cc.InputError, match="grid"):
        cc.intrinsic_dimension(np.indices((10, 10)).reshape(2, -1).T)


@pytest.mark.verify
def test_the_published_manifolds():
    states = np.random.default_rng(0).normal(size=(5000, 5000))
    found = cc.class_manifolds(states, np.arange(5000) // 50)
    assert [measure.value for measure in found.measures[:3]] == pytest.approx([0.04, 1.47, 36.17], rel=0.05)


@pytest.mark.parametrize(("margin", "capacity"), [(0, 2), (1, 0.5196)])
def test_the_capacity_of_points(margin, capacity):
    found = cc.class_manifolds(np.random.default_rng(0).normal(size=(60, 100)), range(60), margin=margin, simulate=True)
    assert [measure.value for measure in found.measures[:3]] == pytest.approx([capacity, 0, 0], rel=0.005)
    assert found["simulated_capacity"].value == pytest.approx(2, rel=0.07)


@pytest.mark.verify
def test_the_capacity_of_discs_by_theory_and_by_simulation():
    """A ball of radius 1 in D dimensions has capacity 2 / (D + 1)."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 16, endpoint=False)
    frames = [np.linalg.qr(rng.normal(size=(200, 3)))[0].T for _ in range(40)]
    states = np.vstack([np.column_stack([np.ones(16), np.cos(angles), np.sin(angles)]) @ frame for frame in frames])
    found = cc.class_manifolds(states, np.arange(640) // 16, simulate=True)
    assert (found.value, found["simulated_capacity"].value) == pytest.approx((2 / 3, 2 / 3), rel=0.07)
    assert found["capacity"].chance < 0.3


def test_collapse_is_zero_on_a_simplex_and_follows_its_formula_elsewhere():
    rng, labels, corners = np.random.default_rng(0), np.arange(200) % 4, np.eye(4) - 0.25
    assert [m.value for m in cc.neural_collapse(corners[labels] + 3, labels, corners).measures] == pytest.approx(
        [0] * 5, abs=1e-12
    )
    states = rng.normal(size=(4, 300))[labels] + rng.normal(size=(200, 300))
    means = np.array([states[labels == code].mean(0) for code in range(4)])
    within, between = np.cov((states - means[labels]).T, bias=True), np.cov(means.T, bias=True)
    found = cc.neural_collapse(states, labels)["nc1"]
    assert found.value == pytest.approx(np.trace(within @ np.linalg.pinv(between, 1e-9)))
    assert found.chance > 10 * found.value


def test_relations_and_angles():
    rng, labels = np.random.default_rng(0), np.arange(120) % 2
    states = rng.normal(size=(120, 5)) + 9 * labels[:, None]
    found = cc.relations(states, labels)
    assert (found["purity"].value, found["purity"].chance, found.value) == (1, pytest.approx(0.5, abs=0.05), 1)
    assert found["euclidean_within"].value == pytest.approx(np.mean([pdist(states[::2]), pdist(states[1::2])]))
    assert found["cosine_between"].value == pytest.approx(cdist(states[::2], states[1::2], "cosine").mean())
    tilted = np.eye(50)[:, :2] + np.outer(np.eye(50)[2], [0, 1])
    angles = cc.principal_angles(cc.Subspace.units(50, [0, 1]), tilted)
    assert [angle.value for angle in angles.measures] == pytest.approx([0, 45], abs=1e-6)
    assert angles["angle_1"].chance > 70
