"""A head's site holds that head's output and nothing else, in every family, or else it is refused."""

import inspect
import warnings
from dataclasses import replace

import families
import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.operations import open_session
from claimcard.network.tracing.heads import attention_sites

QUICK = [
    ("masked", "modernbert", "sdpa"),
    ("masked", "modernbert", "eager"),
    ("masked", "bert", "eager"),
    ("causal", "deepseek_v3", "sdpa"),
    ("causal", "deepseek_v3", "eager"),
    ("causal", "gpt_oss", "eager"),
    ("causal", "qwen3_next", "sdpa"),
    ("causal", "bloom", "eager"),
    ("seq2seq", "t5", "eager"),
    ("image", "vit", "sdpa"),
]
WIDE = {
    "causal": """
        afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bamba bart beam bert bert-generation big_bird
        bigbird_pegasus biogpt blenderbot blenderbot-small bloom camembert codegen cohere cohere2 cohere2_moe cpmant
        ctrl cwm data2vec-text deepseek_v2 deepseek_v3 deepseek_v32 doge dots1 electra emu3 ergo ernie ernie4_5
        ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text
        gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite
        glm_moe_dsa got_ocr2 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa
        granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe
        hy_v3 hy_v4 hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3 iquestcoder jais2 jamba
        kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4 llama4_text marian mbart megatron-bert
        mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3
        mistral mixtral mllama modernbert-decoder moshi moss_transcribe_diarize mpt mvp nanochat nemotron nemotron_h
        olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe pegasus persimmon phi phi3 phi4_multimodal
        phimoe plbart qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
        qwen4 qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roc_bert
        roformer sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm
        xlm xlm-roberta xlm-roberta-xl youtu
    """,
    "masked": """
        albert bart bert big_bird camembert data2vec-text deberta deberta-v2 distilbert electra ernie esm eurobert
        flaubert funnel gte ibert jina_embeddings_v3 layoutlm mbart megatron-bert modernbert modernvbert mpnet mvp
        nomic_bert rembert roberta roberta-prelayernorm roc_bert roformer tapas ultrabert ultravbert xlm xlm-roberta
        xlm-roberta-xl
    """,
    "seq2seq": """
        audioflamingo3 bart bigbird_pegasus blenderbot blenderbot-small fsmt glmasr granite_speech
        granite_speech_plus longt5 m2m_100 marian mbart moss_transcribe_diarize mt5 musicflamingo mvp nllb-moe
        omniasr pegasus plbart qwen2_audio qwen3_asr seamless_m4t seamless_m4t_v2 switch_transformers t5 t5gemma
        t5gemma2 umt5 voxtral
    """,
    "image": """
        beit clip cvt data2vec-vision deit dinov2 dinov2_with_registers ijepa metaclip_2 pvt pvt_v2 segformer vit
        vit_msn
    """,
}
CASES = list(QUICK)
for task, names in WIDE.items():
    for family in names.split():
        CASES += [pytest.param(task, family, kind, marks=pytest.mark.verify) for kind in ("eager", "sdpa")]
IDS = {"input_ids": torch.arange(5, 12)[None]}


class AllLogits(nn.Module):
    """Every logit of every token, as one row of outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.options = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}

    def forward(self, **inputs):
        return self.model(**inputs, **self.options).logits.flatten(1)


def built(task, family, attention="eager"):
    model = families.model(task, family, attention)
    if model is None:
        pytest.skip(f"This transformers has no {family} with {attention} attention.")
    return AllLogits(model)


def captured(model, inputs, site):
    return cc.Subject(model).capture(inputs, [site], pool=False)[site]


def seen_by_a_hook(model, inputs, path, io="input"):
    seen = []
    hook = model.get_submodule(path).register_forward_hook(
        lambda _, args, result: seen.append(args[0] if io == "input" else result)
    )
    with hook, torch.no_grad():
        model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return seen[0]


def assert_erasing_a_head_silences_it(model, inputs, site):
    """Setting the site to zero must give the logits of a model in which that head attends to nothing."""
    with torch.no_grad():
        clean = model(**inputs)
        with families.silenced(model.get_submodule(site.path), 1, site.call) as counts:
            expected = model(**inputs)
    head = replace(site, head=1, position="all")
    everything = cc.Subspace.orthogonal(torch.eye(captured(model, inputs, head).shape[-1]))
    found = cc.Subject(model).run(inputs, [cc.Erase(head, everything)])[0]
    assert (found - expected).abs().max() < 0.01 * (clean - expected).abs().max()
    with pytest.raises(cc.InputError, match=f"has {counts[0]} heads"):
        captured(model, inputs, replace(site, head=counts[0]))


@pytest.mark.parametrize(("task", "family", "attention"), CASES)
def test_erasing_a_head_equals_silencing_its_attention(task, family, attention):
    model = built(task, family, attention)
    inputs = {"pixel_values": torch.randn(1, 3, 32, 32)} if task == "image" else dict(IDS)
    if task == "seq2seq":
        inputs["decoder_input_ids"] = torch.arange(5, 8)[None]
    with open_session(cc.Subject(model), inputs) as session:
        sites = attention_sites(session.trace)
    for site in {sites[0], sites[-1]}:
        assert_erasing_a_head_silences_it(model, inputs, site)


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        ("olmo2", "q_proj", 8),  # A norm over all the heads follows it.
        ("qwen3", "k_proj", 8),
        ("deepseek_v3", "q_b_proj", 10),
        ("afmoe", "gate_proj", 8),
    ],
)
def test_a_head_of_the_queries_keys_or_gate(family, name, size):
    model, path = built("causal", family, "sdpa"), f"model.model.layers.0.self_attn.{name}"
    expected = seen_by_a_hook(model, IDS, path, "output")[..., size : 2 * size]
    assert_close(captured(model, IDS, f"{path}/head=1"), expected)


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("gpt2", "transformer.h.0.attn.c_attn", r"fused.*attn\.c_proj:input"),
        ("gpt_neox", "gpt_neox.layers.0.attention.query_key_value", "fused"),
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj", "fused"),
        ("deepseek_v3", "model.layers.0.self_attn.q_a_proj", "shared by the heads"),
        ("qwen3", "model.layers.0.self_attn.q_norm", "not one slice for each head"),
        ("llama", "model.layers.0.self_attn:input", "not one slice for each head"),
        ("llama", "model.layers.0.self_attn.q_proj:input", "not one slice for each head"),
        ("llama", "model.layers.0.mlp", "not part of a softmax attention"),
        ("diffllama", "model.layers.0.self_attn", "no heads that a hook can reach"),
    ],
)
def test_a_site_that_is_not_a_slice_for_each_head_is_refused(family, site, message):
    with pytest.raises(cc.InputError, match=message):
        captured(built("causal", family), IDS, f"model.{site}/head=0")


def test_a_norm_between_the_heads_and_their_projection_is_passed():
    model, path = built("causal", "bitnet"), "model.model.layers.0.self_attn"
    assert_close(captured(model, IDS, f"{path}/head=1"), seen_by_a_hook(model, IDS, f"{path}.o_proj")[..., 8:16])


def with_adapter(model):
    peft = pytest.importorskip("peft")
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False), model)


def quantised(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def with_a_kernel(model):
    """Like flash attention, it computes out of PyTorch's sight."""

    def kernel(module, query, key, value, attention_mask, **options):
        result = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return torch.from_numpy(result.transpose(1, 2).numpy().copy()), None

    transformers.AttentionInterface.register("unseen", kernel)
    model.set_attn_implementation("unseen")
    return model


@pytest.mark.parametrize("change", [with_adapter, quantised, with_a_kernel, nn.Module.bfloat16])
def test_heads_are_found_in_a_changed_model_which_is_left_as_it_was(change):
    model, path = change(tiny.model("llama")), "model.layers.1.self_attn"
    before = tiny.snapshot(model), model.config._attn_implementation
    found = captured(model, IDS, f"{path}/head=2")
    assert (tiny.snapshot(model), model.config._attn_implementation) == before
    assert_close(found, seen_by_a_hook(model, IDS, f"{path}.o_proj")[..., 16:24].float())


def test_heads_of_a_transformer_lens_bridge(tmp_path):
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    tiny.model("gpt2").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    bridge = bridges.TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    _, cache = bridge.run_with_cache(IDS["input_ids"])
    for path, hook in [("attn", "hook_z"), ("attn.hook_z", "hook_z"), ("attn.hook_q", "hook_q")]:
        found = captured(bridge, IDS["input_ids"], f"blocks.1.{path}/head=1")
        assert_close(found, cache[f"blocks.1.attn.{hook}"][:, :, 1])


class Mixer(nn.Module):
    """Attention with three heads of size 5, in which no name says so."""

    def __init__(self, style):
        super().__init__()
        self.style = style
        self.first = nn.Linear(6, 45)
        self.second = nn.Linear(15, 6)
        self.head_dim = 3  # Misleading.

    def forward(self, x):
        query, key, value = self.first(x).unflatten(-1, (3, 3, 5)).unbind(2)  # [batch, tokens, heads, size]
        if self.style == "einsum":
            weights = torch.einsum("bihd,bjhd->bhij", query, key).softmax(-1)
            heads = torch.einsum("bhij,bjhd->bihd", weights, value)
        else:
            each = [(query[:, :, h] @ key[:, :, h].mT).softmax(-1) @ value[:, :, h] for h in range(3)]
            heads = torch.stack(each, 3 if self.style == "interleaved" else 2)
        return self.second(heads.flatten(2))


@pytest.mark.parametrize("style", ["einsum", "one by one"])
def test_heads_are_found_whatever_the_names(style):
    model, inputs = nn.Sequential(Mixer(style), nn.Flatten()), torch.randn(2, 4, 6)
    assert_close(captured(model, inputs, "0/head=2"), seen_by_a_hook(model, inputs, "0.second")[..., 10:])


def test_heads_that_no_hook_can_take_apart_are_refused():
    with pytest.raises(cc.InputError, match="no heads that a hook can reach"):
        captured(nn.Sequential(Mixer("interleaved"), nn.Flatten()), torch.randn(2, 4, 6), "0/head=0")
    fused = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), nn.Flatten())
    with pytest.raises(cc.InputError, match="no heads that a hook can reach"):
        captured(fused, torch.randn(2, 4, 6), "0.self_attn/head=0")
