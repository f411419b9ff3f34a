import copy
import sys

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn

import claimcard as cc
from claimcard.calibration.digits import digits

CONCEPT = np.arange(200) % 2


def layers():
    """The concept is the largest direction in one layer, the smallest in the next, and absent in the last."""
    noise = np.random.default_rng(0).normal(size=(200, 5)) * [3, 3, 1, 1, 0.01]
    return {
        "layer2": noise + np.outer(CONCEPT, [0, 0, 30, 0, 0]),
        "layer10": noise + np.outer(CONCEPT, [0, 0, 0, 0, 1]),
        "layer11": noise,
    }


@pytest.mark.parametrize("method", ["pca", "tsne", pytest.param("umap", marks=pytest.mark.verify)])
def test_a_picture_stands_beside_its_controls(method):
    plain, hidden, absent = cc.view(layers(), CONCEPT, methods=[method]).layers
    assert (plain.projections[0].purity, plain.projections[0].full_purity) == (1, 1)
    assert plain.projections[0].shuffled_purity == pytest.approx(0.5, abs=0.03)
    assert absent.projections[0].trustworthiness > 0.85
    assert (hidden.concept.auc, absent.concept.decodable) == (1, False)
    assert method != "pca" or hidden.projections[0].purity < 0.6


def test_a_constant_layer_gets_a_note_and_no_figure():
    found = cc.view({"flat": np.ones((200, 3)), "line": CONCEPT[:, None] * 1.0}, CONCEPT, pair=np.arange(200) // 2)
    assert (found.layers[0].dimension, found.layers[0].projections, found.layers[1].participation) == (
        None,
        [],
        pytest.approx(1),
    )
    assert any("At flat" in note and "all equal" in note for note in found.notes)
    assert list(found.figures()) == ["profile", "pca", "tsne", "arrows"]


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "umap", None)
    with pytest.raises(cc.InputError, match=r'pip install "claimcard\[umap\]"'):
        cc.view(layers(), CONCEPT, methods=["umap"])


def test_the_commands_take_saved_states(command, tmp_path):
    np.savez(tmp_path / "a.npz", **layers())
    np.save(tmp_path / "one.npy", layers()["layer2"])
    save_file({name: torch.tensor(states) for name, states in layers().items()}, tmp_path / "b.safetensors")
    (tmp_path / "data.csv").write_text("site\n" + "<b>$x$\n_y\n" * 100)
    assert command("view", "one.npy", "data.csv", "--concept", "site", "--method", "pca", "--out", "out")[0] == 0
    assert command("compare", "a.npz", "b.safetensors", "--out", "out")[0] == 0
    found = cc.load_result(tmp_path / "out" / "comparison.json")
    assert found.first == found.second == list(layers())
    np.testing.assert_allclose(
        found.values, [[cc.cka(x, y) for y in layers().values()] for x in layers().values()], atol=1e-5
    )
    np.save(tmp_path / "deep.npy", np.zeros((3, 200, 5)))
    status, _, error = command("compare", "a.npz", "deep.npy")
    assert (status, "[3, 200, 5]" in error) == (2, True)


def test_models_are_viewed_and_compared_at_their_default_sites():
    first, second, examples = tiny.subject("gpt2"), tiny.subject("bert"), tiny.taste_examples(30)
    found = cc.compare(first, second, examples)
    x, y = first.capture(examples, found.first), second.capture(examples, found.second)
    assert found.values[1][2] == pytest.approx(cc.cka(x[found.first[1]], y[found.second[2]]), abs=1e-5)
    assert [layer.name for layer in cc.view(first, examples, methods=["pca"]).layers] == found.first


@pytest.mark.verify
def test_digit_networks_collapse_and_match_layer_by_layer():
    """Collapse is a finding about SGD with weight decay, so that is how these are trained."""
    images, labels = digits()[0], torch.tensor(load_digits().target)

    def states(model):
        return {
            site: value.flatten(1) for site, value in cc.Subject(model).capture(images, [*"0123"], pool=False).items()
        }

    def checkpoints(seed):
        """The model at its first epoch without an error, and at its last."""
        torch.manual_seed(seed)
        sizes = [(1, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 2)]
        blocks = (nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b, stride in sizes)
        model, first = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 10)), None
        optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 100)
        for _ in range(100):
            for rows in torch.randperm(len(images)).chunk(14):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimiser.step()
            schedule.step()
            if first is None and (cc.Subject(model).predict(images).argmax(1) == labels).all():
                first = copy.deepcopy(model)
        return first, model

    (early, late), (_, other) = checkpoints(0), checkpoints(1)
    assert all((cc.Subject(model).predict(images).argmax(1) == labels).all() for model in (early, late))
    before, after = (
        [m.value for m in cc.neural_collapse(states(model)["3"], labels, model[5].weight, model[5].bias).measures]
        for model in (early, late)
    )
    capacities = [cc.class_manifolds(layer, labels).value for layer in states(late).values()]
    matches = np.array(cc.compare(states(late), states(other)).values)
    print(before, after, capacities, matches.round(2), sep="\n")
    assert (after[0] < before[0] / 2, after[2] < before[2], after[3] < before[3], after[4]) == (True, True, True, 0)
    assert capacities == sorted(capacities)
    assert matches.argmax(1).tolist() == [0, 1, 2, 3]
