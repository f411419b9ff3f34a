"""Needs the `lens` extra. `make test-lens` runs these in the environment that has it."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import claimcard as cc

bridges = pytest.importorskip("transformer_lens.model_bridge")
from_bridge = cc.RepresentationGeometry.from_bridge


@pytest.fixture
def boot(tmp_path):
    def boot(kind="gpt2"):
        model = tiny.model(kind, hidden_size=8)
        model.save_pretrained(tmp_path)
        tiny.tokenizer().save_pretrained(tmp_path)
        return model, bridges.TransformerBridge.boot_transformers(str(tmp_path), device="cpu")

    return boot


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("verify", [False, True])
def test_a_bridge_agrees_with_its_model(boot, kind, verify):
    model, bridge = boot(kind)
    geometry = from_bridge(bridge, verify=verify)
    assert_close(geometry.covariance, cc.RepresentationGeometry.from_model(model, tiny.tokenizer()).covariance)
    logits, cache = bridge.run_with_cache(torch.tensor([[5, 6, 7]]))
    assert_close(geometry.logits(cache[geometry.basis.site]).float(), logits, atol=1e-4, rtol=0)


def shadow(bridge):
    bridge.unembed._parameters["_processed_W_U"] = torch.nn.Parameter(2 * bridge.W_U.T)


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("gpt2", lambda bridge: bridge.enable_compatibility_mode(no_processing=True), "compatibility mode"),
        ("gpt2", lambda bridge: bridge.process_weights(), "were processed"),
        ("gpt2", shadow, "not the weight of its real head"),
        ("gpt2", lambda bridge: bridge.add_hook("unembed.hook_out", lambda logits, hook: 2 * logits), "verify=True"),
        ("gemma2", lambda bridge: None, "soft cap"),
    ],
)
def test_a_bridge_that_is_not_raw_is_refused(boot, kind, change, reason):
    bridge = boot(kind)[1]
    change(bridge)
    with pytest.raises(cc.InputError, match=reason):
        from_bridge(bridge)


@pytest.mark.verify
def test_both_adapters_agree_on_gpt2():
    subject = cc.Subject.load("openai-community/gpt2")
    geometries = (
        cc.RepresentationGeometry.from_model(subject.module, subject.tokenizer),
        from_bridge(bridges.TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")),
    )
    assert_close(*(geometry.concept_direction([(" king", " queen")]).intervention for geometry in geometries))
