"""An autoencoder gets the states that it was trained on: at its hook, and centred if they were."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import claimcard as cc

CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
PAIRS = tiny.taste_examples(24)


def autoencoder(folder, hook, width=32, old=False, **metadata):
    """A standard autoencoder, after a round of saving and loading, and its tensors."""
    torch.manual_seed(0)
    encoder = torch.randn(width, 12) + 0.5
    tensors = {"W_enc": encoder, "W_dec": encoder.T.contiguous() / width, "b_enc": torch.randn(12)}
    tensors["b_dec"] = torch.randn(width)
    stated = {"hook_point": hook, **metadata} if old else {"metadata": {"hook_name": hook, **metadata}}
    (folder / "cfg.json").write_text(json.dumps({"d_in": width, "d_sae": 12, **stated}))
    save_file(tensors, folder / "sae_weights.safetensors")
    cc.SparseAutoencoder.load(folder).save(folder / "again")
    return cc.SparseAutoencoder.load(folder / "again"), tensors


def with_centred_weights(subject):
    """The same GPT-2, with each weight that writes to the residual stream centred as TransformerLens does it."""
    model = tiny.model("gpt2", tie_word_embeddings=False)
    model.load_state_dict(subject.module.state_dict())
    for name, weight in model.named_parameters():
        if any(writer in name for writer in ("wte", "wpe", "c_proj")):
            weight.data = weight.data - weight.data.mean(-1, keepdim=True)
    return cc.Subject(model, subject.tokenizer, answers=tiny.ANSWERS)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.1.hook_resid_pre", "transformer.h.0@last"),
        ("blocks.1.hook_mlp_out", "transformer.h.1.mlp@last"),
        ("blocks.1.attn.hook_z", "transformer.h.1.attn.c_proj:input@last"),
    ],
)
def test_features_are_those_of_the_model_with_centred_weights(tmp_path, hook, site, old):
    subject, (sae, tensors) = tiny.subject("gpt2"), autoencoder(tmp_path, hook, old=old, **CENTRED)
    raw, trained_on = (each.capture(tiny.TEXTS, [site])[site] for each in (subject, with_centred_weights(subject)))
    features = ((trained_on - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"]).relu()
    close = {"atol": 1e-3, "rtol": 1e-4}
    assert_close(sae.encode(raw), features, **close)
    assert_close(raw - sae.reconstruct(raw), trained_on - features @ tensors["W_dec"] - tensors["b_dec"], **close)
    assert_close(sae.subspace([0, 3]).coordinates(raw), sae.subspace([0, 3]).coordinates(trained_on), **close)


def test_a_ranking_and_an_audit_agree_with_the_model_with_centred_weights(tmp_path):
    subject, site = tiny.subject("gpt2"), "transformer.h.1@last"
    sae, _ = autoencoder(tmp_path, "blocks.1.hook_resid_post", **CENTRED)
    models = subject, with_centred_weights(subject)
    raw, centred = (cc.rank_features(model, PAIRS, site, sae, top=3) for model in models)
    assert raw.unexplained == pytest.approx(centred.unexplained, rel=1e-3)
    assert [f.effect.r for f in raw.features] == pytest.approx([f.effect.r for f in centred.features], abs=1e-3)
    raw, centred = (cc.audit(model, PAIRS, [site], candidate=[sae]).comparison for model in models)
    assert str(raw.summary) == str(centred.summary)


@pytest.mark.parametrize(
    ("kind", "hook", "right", "wrong"),
    [
        ("gpt2", "blocks.1.hook_resid_pre", "transformer.h.0", "transformer.h.1"),
        ("gpt2", "blocks.0.hook_resid_pre", "transformer.h.0:input", "transformer.h.0"),
        ("gpt2", "blocks.1.hook_resid_post", "transformer.h.2.ln_1:input", "transformer.h.2"),
        ("gpt2", "blocks.1.hook_resid_mid", "transformer.h.1.ln_2:input", "transformer.h.1.mlp:input"),
        ("gpt2", "hook_embed", "transformer.wte", "transformer.h.0:input"),
        ("gpt2", "transformer.h.1", "transformer.h.1", "transformer.h.0"),
        ("neox", "blocks.1.hook_mlp_out", "gpt_neox.layers.1.mlp", "gpt_neox.layers.1"),
        ("llama", "blocks.1.hook_attn_out", "model.layers.1.self_attn", "model.layers.1.mlp"),
        ("llama", "blocks.1.attn.hook_z", "model.layers.1.self_attn.o_proj:input", "model.layers.1.self_attn"),
        ("llama", "blocks.1.mlp.hook_post", "model.layers.1.mlp.down_proj:input", "model.layers.1.mlp.up_proj"),
        ("gemma2", "blocks.1.hook_mlp_out", "model.layers.1.post_feedforward_layernorm", "model.layers.1.mlp"),
        ("bloom", "blocks.1.hook_mlp_out", "transformer.h.1.mlp.dense_4h_to_h", "transformer.h.1.mlp"),
        ("bloom", "blocks.1.hook_attn_out", "transformer.h.1.self_attention.dense", "transformer.h.1.self_attention"),
    ],
)
def test_a_subspace_is_used_only_at_its_hook(tmp_path, kind, hook, right, wrong):
    sae, _ = autoencoder(tmp_path, hook, 48 if "mlp.hook_post" in hook else 32)
    sae.subspace(0).save(tmp_path / "feature.safetensors")
    subject, feature = tiny.subject(kind), cc.Subspace.load(tmp_path / "feature.safetensors")
    subject.run(tiny.TEXTS[:1], [cc.Erase(right + "@last", feature), cc.Erase(wrong, feature.transfer(wrong))])
    with pytest.raises(cc.InputError, match=f"trained at '{hook}', which is"):
        subject.run(tiny.TEXTS[:1], [cc.Erase(wrong, feature)])


def test_a_head_is_part_of_the_hook(tmp_path):
    feature = autoencoder(tmp_path, "blocks.1.attn.hook_z", 8, hook_head_index=2)[0].subspace(0)
    subject = tiny.subject("llama")
    subject.run(tiny.TEXTS[:1], [cc.Erase("model.layers.1.self_attn/head=2", feature)])
    with pytest.raises(cc.InputError, match="head=2"):
        subject.run(tiny.TEXTS[:1], [cc.Erase("model.layers.1.self_attn/head=1", feature)])


@pytest.mark.parametrize(
    ("kind", "hook", "site", "metadata", "message"),
    [
        ("gpt2", "blocks.1.hook_resid_pre", "transformer.h.1", {}, "'transformer.h.0' in this model"),
        ("gpt2", "blocks.9.hook_resid_pre", "transformer.h.1", {}, "cannot be found"),
        ("llama", "blocks.1.hook_resid_post", "model.layers.1", CENTRED, "RMS"),
        (
            "gpt2",
            "blocks.1.attn.hook_z",
            "transformer.h.1.attn.c_proj:input",
            {"model_from_pretrained_kwargs": {"fold_value_biases": True}},
            "fold_value_biases",
        ),
    ],
)
def test_states_that_it_was_not_trained_on_are_refused(tmp_path, kind, hook, site, metadata, message):
    subject, (sae, _) = tiny.subject(kind), autoencoder(tmp_path, hook, **metadata)
    with pytest.raises(cc.InputError, match=message):
        cc.rank_features(subject, PAIRS, site + "@last", sae)
    with pytest.raises(cc.InputError, match=message):
        cc.audit(subject, PAIRS, [site + "@last"], candidate=sae)


def test_an_unknown_hook_can_be_placed_by_its_path(tmp_path):
    sae, _ = autoencoder(tmp_path, "blocks.1.hook_of_my_own", hf_hook_name="transformer.h.1.mlp.input")
    assert cc.rank_features(tiny.subject("gpt2"), PAIRS, "transformer.h.1.ln_2@last", sae, top=1).features
