import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.research.readout.adapters import KNOWN_ARCHITECTURES

from_model = cc.RepresentationGeometry.from_model
IDS = torch.tensor([[5, 6, 7, 8]])
SIZES = {**tiny.TEXT, "vocab_size": 80, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def decoder(kind, **changes):
    defaults = transformers.AutoConfig.for_model(kind)
    optional = {
        "intermediate_size": 24,
        "num_key_value_heads": 2,
        "ffn_dim": 24,
        "word_embed_proj_dim": 16,
        "rotary_dim": 4,
    }
    optional |= {"final_logit_softcapping": None, "attention_types": [[["global"], 1]], "attn_logit_softcapping": None}
    settings = {**SIZES, **{name: value for name, value in optional.items() if hasattr(defaults, name)}, **changes}
    if kind == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def changed(change, kind="gpt2"):
    model = decoder(kind)
    change(model)
    return model


@pytest.mark.parametrize("kind", sorted(KNOWN_ARCHITECTURES))
def test_the_readout_of_the_post_norm_state_gives_the_logits(kind):
    model = decoder(kind)
    if model.get_output_embeddings().bias is not None:
        nn.init.normal_(model.get_output_embeddings().bias)
    geometry = from_model(model)
    states = cc.Subject(model).capture(IDS, [geometry.basis.site], pool=False)[geometry.basis.site]
    assert_close(geometry.logits(states).float(), model(IDS).logits.detach(), atol=1e-4, rtol=0)
    assert from_model(model, verify=True).basis.site == geometry.basis.site


def test_the_snapshot_runs_nothing_changes_nothing_and_stays():
    model, tokenizer, calls = tiny.model("gpt2", n_embd=8, hidden_size=8).train(), tiny.tokenizer(), []
    model.transformer.h[0].register_forward_hook(lambda *args: calls.append(1))
    before = tiny.snapshot(model)
    geometry = from_model(model, tokenizer)
    assert (tiny.snapshot(model), calls) == (before, [])
    expected = geometry.concept_direction([("bad", "good"), ("[CLS]", "[SEP]")]).measurement
    nn.init.zeros_(model.lm_head.weight)
    tokenizer.add_tokens(["fine", "bad good"])
    assert torch.equal(geometry.concept_direction([("bad", "good"), ("[CLS]", "[SEP]")]).measurement, expected)
    assert not geometry.usable_pairs([("bad", "fine")]).kept


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Squashing(transformers.GPT2LMHeadModel):
    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        result.logits = result.logits.tanh()
        return result


def offload(model):
    model.lm_head._hf_hook = type("Hook", (), {"offload": True})()


def quantise(model):
    model.lm_head.weight = nn.Parameter(torch.ones(80, 16, dtype=torch.int8), requires_grad=False)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny.model("masked"), "not a raw causal decoder"),
        (lambda: tiny.model("bert"), "not a raw causal decoder"),
        (lambda: decoder("gpt2").transformer, "not a raw causal decoder"),
        (lambda: nn.Sequential(decoder("gpt2")), "not a raw causal decoder"),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=80, d_model=16, d_ff=8, num_layers=1)
            ),
            "not a raw causal decoder",
        ),
        (lambda: decoder("opt", word_embed_proj_dim=8), "projection lies between"),
        (lambda: decoder("gemma2", final_logit_softcapping=30.0), "soft cap"),
        (lambda: decoder("cohere"), "scales the logits"),
        (lambda: decoder("granite", logits_scaling=8.0), "scales the logits"),
        (lambda: changed(lambda m: nn.utils.parametrizations.weight_norm(m.lm_head)), "parametrised"),
        (lambda: changed(lambda m: setattr(m, "lm_head", Doubling(16, 80))), "custom forward"),
        (lambda: changed(lambda m: setattr(m.lm_head, "forward", lambda x: x)), "custom forward"),
        (lambda: changed(lambda m: m.lm_head.to("meta")), "meta device"),
        (lambda: changed(offload), "offloaded"),
        (lambda: changed(quantise), "quantised"),
        (lambda: changed(lambda m: setattr(m, "lm_head", nn.Linear(12, 80))), "mismatched"),
    ],
)
@pytest.mark.parametrize("verify", [False, True])
def test_what_is_no_linear_readout_is_refused(make, reason, verify):
    with pytest.raises(cc.InputError, match=reason):
        from_model(make(), verify=verify)


def test_a_tokenizer_larger_than_the_head_is_refused():
    with pytest.raises(cc.InputError, match="mismatched"):
        from_model(decoder("gpt2", vocab_size=20), tiny.tokenizer())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Squashing(decoder("gpt2").config), "custom output transform"),
        (
            lambda: changed(lambda m: m.lm_head.register_forward_hook(lambda _, args, logits: logits + 1)),
            "custom output transform",
        ),
        (lambda: decoder("opt", do_layer_norm_before=False), None),
        (
            lambda: changed(lambda m: setattr(m.transformer, "ln_f", nn.Tanh())),
            "does not read the output of a LayerNorm",
        ),
        (lambda: changed(lambda m: m.lm_head.register_forward_hook(lambda *args: None)), None),
        (lambda: decoder("gpt_bigcode"), None),
    ],
)
def test_where_inspection_cannot_tell_one_pass_decides(make, reason):
    with pytest.raises(cc.InputError, match="verify=True"):
        from_model(make())
    if reason:
        with pytest.raises(cc.InputError, match=reason):
            from_model(make(), verify=True)
    else:
        assert from_model(make(), verify=True).basis.verified


def test_a_geometry_saves_and_loads_with_its_tokenizer(tmp_path):
    geometry = from_model(decoder("phi"), tiny.tokenizer("[CLS] $A"), ridge=1e-3)
    geometry.save(tmp_path / "g.safetensors")
    loaded, states = cc.RepresentationGeometry.load(tmp_path / "g.safetensors"), torch.randn(3, 16)
    assert (loaded.fit, loaded.basis, loaded.token_ids) == (geometry.fit, geometry.basis, geometry.token_ids)
    assert torch.equal(loaded.logits(states), geometry.logits(states))
    assert_close(*(g.concept_direction([("bad", "good")]).intervention for g in (loaded, geometry)))
    assert "not in the vocabulary" in loaded.usable_pairs([("fine", "bad")]).dropped[0][1]


def test_a_direction_is_audited_and_steers_at_the_readout_only():
    subject = cc.Subject(decoder("llama"), tiny.tokenizer(), answers=(" bad", " good"))
    direction = from_model(subject.module, subject.tokenizer).concept_direction([("bad", "good")])
    card = cc.audit(subject, tiny.taste_examples(40), candidate=direction.subspace())
    assert (card.profile.site, card.sites["model.norm"].share) == ("model.norm@last", pytest.approx(1, abs=1e-3))
    clean, steered = subject.run(tiny.TEXTS, [(), direction.steer(3)]).diff()
    assert_close(steered - clean, torch.full((5, 1), 3.0), atol=1e-4, rtol=0)
    with pytest.raises(cc.InputError, match="transfer"):
        cc.audit(subject, tiny.taste_examples(40), ["model.layers.0@last"], candidate=direction.subspace())
    assert cc.Erase("model.layers.0@last", direction.subspace().transfer("model.layers.0@last")).subspace.rank == 1


def test_from_bridge_takes_only_a_bridge():
    with pytest.raises(cc.InputError, match="not a TransformerBridge"):
        cc.RepresentationGeometry.from_bridge(decoder("gpt2"))
