import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc

EQUALITY = cc.CausalModel(left=lambda a, b: a == b, right=lambda c, d: c == d, output=lambda left, right: left == right)
HALVES = [cc.Subspace.units(32, range(16)), cc.Subspace.units(32, range(16, 32))]


def objects(count, seed):
    """Four vectors, of which each two are equal half of the time."""
    rng = np.random.default_rng(seed)
    vectors = rng.uniform(-1, 1, (count, 4, 4)).astype(np.float32)
    for first in (0, 2):
        same = rng.random(count) < 0.5
        vectors[same, first + 1] = vectors[same, first]
    return vectors.reshape(count, 16), dict(zip("abcd", vectors.transpose(1, 0, 2), strict=True))


def test_training_realises_the_right_alignment_of_hierarchical_equality():
    model = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    )
    right, before = {"left": ("3", HALVES[0]), "right": ("3", HALVES[1])}, tiny.snapshot(model)
    trained = cc.interchange_training(model, EQUALITY, *objects(5000, 0), right, steps=800, rate=1e-2)
    assert tiny.snapshot(model) == before
    found = cc.interchange_accuracy(trained, EQUALITY, *objects(1000, 1), right)
    assert [agreement.variables for agreement in found.agreements] == [["left"], ["right"], ["left", "right"]]
    assert found.accuracy >= 0.95
    for wrong in ({"left": ("3", HALVES[1])}, {"left": ("1", cc.Subspace.units(64, range(32)))}):
        assert cc.interchange_accuracy(trained, EQUALITY, *objects(1000, 1), wrong).accuracy < 0.75


XOR = cc.CausalModel(first=lambda x: x > 0, second=lambda y: y > 0, output=lambda first, second: first != second)
ROTATION = torch.linalg.qr(torch.randn(6, 6, generator=torch.Generator().manual_seed(0))).Q


def rotated_xor(count=400):
    inputs = torch.randn(count, 6)
    inputs[:, :2] = inputs[:, :2].sign()
    model = tiny.formula(lambda state: -4 * (state @ ROTATION.T)[:, :2].prod(1, True), lambda x: x @ ROTATION)
    return model, XOR, inputs, {"x": inputs[:, 0], "y": inputs[:, 1]}


def test_accuracy_is_exact_where_the_variables_are_known():
    first, second, filler = (("state", cc.Subspace.orthogonal(ROTATION[index])) for index in range(3))
    assert cc.interchange_accuracy(*rotated_xor(), {"first": first, "second": second}).accuracy == 1
    (idle,) = cc.interchange_accuracy(*rotated_xor(), {"first": filler}).agreements
    assert (idle.accuracy, idle.when_changed) == (idle.unedited, 0)
    assert idle.accuracy == pytest.approx(0.5, abs=0.06)


def test_the_search_finds_the_planted_direction(tmp_path):
    model, *task = rotated_xor()
    found = cc.alignment_search(model, *task, "first", "state", ranks=(1, 2))
    assert (found.rank, found.illusion.passed) == (1, True)
    assert found.accuracy > 0.98 > 0.8 > found.arbitrary_accuracy
    assert abs(float(found.subspace.read[:, 0].float() @ ROTATION[0])) > 0.98
    found.save(tmp_path)
    again = cc.load_result(tmp_path / "alignment.json")
    assert again == found
    assert cc.interchange_accuracy(model, *task, {"first": again.subspace}).accuracy > 0.98


@pytest.mark.parametrize(
    ("alignment", "message"),
    [
        ({"frist": "state"}, "Did you mean 'first'"),
        ({"first": "state", "second": "state"}, "overlap"),
        ({}, "maps variables"),
    ],
)
def test_a_bad_alignment_is_refused(alignment, message):
    with pytest.raises(cc.InputError, match=message):
        cc.interchange_accuracy(*rotated_xor(), alignment)


def test_a_bad_causal_model_is_refused():
    with pytest.raises(cc.InputError, match="cycle"):
        cc.CausalModel(a=lambda output: output, output=lambda a: a)
    model, _, inputs, values = rotated_xor()
    with pytest.raises(cc.InputError, match="output is 'yes'"):
        cc.interchange_accuracy(model, cc.CausalModel(output=lambda x: "yes"), inputs, values, {"x": "state"})
