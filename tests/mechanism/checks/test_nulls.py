"""Each statistic of a candidate, where the truth is that there is nothing to find."""

import numpy as np
import pytest
import tiny
import torch

import claimcard as cc
from claimcard.calibration import ladder
from claimcard.evidence.records import bounded_share

WIDTH = 24
HEAD = torch.linspace(1, 0, WIDTH)
MODEL = cc.Subject(tiny.formula(lambda state: state @ HEAD), output="binary_logit")


def noise(seed, paired):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(240, WIDTH)).astype(np.float32)
    return cc.Examples(inputs, np.arange(240) % 2, pair=np.arange(240) // 2 if paired else None)


def test_a_shares_interval_covers_although_rows_come_in_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(200) // 8
    covered = []
    for _ in range(400):
        whole = 1 + 0.5 * rng.normal(size=(200, 1))
        found = bounded_share((0.4 + 0.3 * rng.normal(size=(25, 1))[groups]) * whole, whole, groups)
        covered.append(found.low <= 0.4 <= found.high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.verify
def test_without_pairs_the_share_of_noise_is_zero():
    rows = [ladder.share_of_noise(16, index, seed=0) for index in range(24)]
    assert abs(np.mean([row["share"] for row in rows])) < 0.05
    assert np.mean([row["covered"] for row in rows]) >= 0.92


def test_without_pairs_a_real_share_lies_in_its_interval():
    """The shift is along one axis, and the candidate at 45° to it and to an axis that the head ignores."""
    model = cc.Subject(tiny.formula(lambda state: state[:, 0] + state[:, 1]), output="value")
    covered = []
    for seed in range(12):
        found = cc.audit(model, tiny.unpaired(300, seed=seed), ["state"], candidate=[0, 1, 1]).candidate
        covered.append(found.low <= 0.5 <= found.high and found.high - found.low < 1)
    assert sum(covered) >= 10


@pytest.mark.parametrize("paired", [True, False])
def test_no_check_passes_on_noise_more_often_than_by_chance(paired):
    tests = ["projection", "shuffled_labels", "stability", "mediation", "controls"] + ["patch"] * (not paired)
    profiles = [cc.profile(MODEL, noise(seed, paired), "state", tests=tests) for seed in range(20)]
    passes = {test: sum(profile[test].status == "passed" for profile in profiles) for test in tests}
    assert max(passes.values()) <= 3, passes


def test_a_direction_that_the_concept_does_not_move_has_no_share_in_any_check():
    model = cc.Subject(tiny.formula(lambda state: state[:, :3].sum(1)), output="binary_logit")
    found = cc.profile(model, tiny.paired(width=12), "state", torch.eye(12)[2])
    assert [found[test]["share"] for test in ("mediation", "addition", "controls")] == pytest.approx([0] * 3, abs=1e-5)
    assert found["removal"]["left"] == pytest.approx(1, abs=1e-5)
    assert {found[test].status for test in ("dose", "selective", "specificity", "rescue", "illusion")} == {"not run"}
    assert found["shuffled_labels"]["low"] <= 0.5 <= found["shuffled_labels"]["high"]


def test_the_patch_check_allows_for_the_placebo():
    """Making a pair redraws a feature that the head reads. So does making a twin, so it is not the concept's effect."""
    rng = np.random.default_rng(0)
    inputs = np.asarray(tiny.paired().inputs.items) * np.float32([1, 1, 0])
    made, twins = (inputs + np.float32(rng.normal(size=inputs.shape) * [0, 0, 0.5]) for _ in range(2))
    statuses = []
    for placebo in (None, twins):
        examples = cc.Examples(made, np.arange(800) % 2, pair=np.arange(800) // 2, placebo=placebo)
        model = cc.Subject(tiny.formula(lambda state: state[:, 0] + state[:, 2]), output="value")
        statuses.append(cc.profile(model, examples, "state", [0, 0, 1], ["patch"])["patch"].status)
    assert statuses == ["passed", "failed"]
