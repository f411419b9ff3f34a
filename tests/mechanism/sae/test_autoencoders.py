import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

import claimcard as cc

SAVED = Path(__file__).parent / "sae_lens"


@pytest.mark.parametrize(
    "name", ["standard", "unshifted", "constant_norm", "layer_norm", "topk", "rescaled", "jumprelu", "gated"]
)
def test_features_equal_those_of_sae_lens(name, tmp_path):
    expected = load_file(SAVED / name / "expected.safetensors")
    cc.SparseAutoencoder.load(SAVED / name).save(tmp_path)
    sae, states = cc.SparseAutoencoder.load(tmp_path), expected["states"]
    torch.testing.assert_close(sae.encode(states), expected["features"], atol=1e-5, rtol=0)
    torch.testing.assert_close(sae.reconstruct(states), expected["reconstruction"], atol=1e-5, rtol=0)
    # With every feature at zero, the error and what the decoder adds by itself are all that is left.
    left = sae.edit(states, dict.fromkeys(range(10), 0)) - (states - expected["reconstruction"])
    if "norm" not in name:
        torch.testing.assert_close(left, load_file(SAVED / name / "sae_weights.safetensors")["b_dec"].expand(16, 6))
    assert torch.equal(sae.edit(states, {2: sae.encode(states)[:, 2]}), states)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "transcoder"}, "architecture"),
        ({"d_in": 7}, "do not fit"),
        ({"k": 99}, "k is 99"),
        ({"activation_fn_str": "tanh-relu"}, "tanh-relu"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(change, message, tmp_path):
    config = Path(shutil.copytree(SAVED / "topk", tmp_path / "sae")) / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(cc.InputError, match=message):
        cc.SparseAutoencoder.load(config.parent)


@pytest.fixture(scope="module")
def superposition():
    """Forty sparse features in twenty dimensions. The output reads feature 0, and feature 1 does nothing."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(40, 20))
    directions = torch.tensor(directions / np.linalg.norm(directions, axis=1, keepdims=True), dtype=torch.float32)
    features = torch.tensor((rng.random((8000, 40)) < 0.04) * rng.uniform(0.5, 1.5, (8000, 40)), dtype=torch.float32)
    model = tiny.formula(lambda state: 4 * (state @ directions[0])[:, None] - 2, lambda x: x @ directions)
    return directions, features, model, cc.train_autoencoder(features @ directions, 60, 3)


def pairs_changing(features, which):
    inputs = features[:300].repeat_interleave(2, 0)
    inputs[:, which] = (torch.arange(600) % 2).float()[:, None]
    return cc.Examples(inputs, np.arange(600) % 2, pair=np.arange(600) // 2)


def test_the_trained_autoencoder_recovers_the_features(superposition):
    directions, _, _, sae = superposition
    assert ((directions @ sae.directions.T).amax(1) > 0.9).float().mean() >= 0.9


def test_the_comparison_prefers_the_feature_to_any_neurons(superposition):
    directions, features, model, sae = superposition
    found = cc.audit(model, pairs_changing(features, [0]), ["state"], candidate=["neurons", sae]).comparison
    assert (found.smallest, found["features"].rank) == ("features", 1)
    assert found["neurons"].rank > 1
    assert float(found.subspace.write[:, 0].float() @ directions[0]) > 0.9


def test_a_feature_can_be_decodable_and_do_little(superposition):
    directions, features, model, sae = superposition
    idle = int((directions @ directions[0]).abs().argmin())
    ranking = cc.rank_features(model, pairs_changing(features, [0, idle]), "state", sae)
    used, unused = (
        next(f for f in ranking.features if f.index == (sae.directions @ directions[i]).argmax()) for i in (0, idle)
    )
    assert (ranking.features[0], min(used.auc, unused.auc) > 0.9) == (used, True)
    assert (used.effect.mean, unused.effect.mean) == (pytest.approx(4, rel=0.25), pytest.approx(0, abs=0.3))
    assert list(ranking.figures()) == ["features"]


def test_a_trained_autoencoder_states_its_dtype_as_sae_lens_does(superposition, tmp_path):
    superposition[-1].save(tmp_path)
    ours, theirs = (json.loads((folder / "cfg.json").read_bytes()) for folder in (tmp_path, SAVED / "topk"))
    assert ours["dtype"] == theirs["dtype"]


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        ({"signed": True}, True),
        ({"use_bias": False}, True),
        ({"activation_fn_kwargs": {"postact_fn": "tanh"}}, True),
        ({"signed": False, "lr": 0.1, "hook_point_layer": 3, "metadata": {"author": "x"}}, False),
    ],
)
def test_a_setting_that_may_change_the_features_is_refused(settings, is_refused, tmp_path):
    cc.train_autoencoder(torch.randn(64, 4), features=8, k=2, steps=1).save(tmp_path)
    config = tmp_path / "cfg.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(cc.InputError, match=next(iter(settings))) if is_refused else nullcontext():
        assert len(cc.SparseAutoencoder.load(tmp_path).directions) == 8
