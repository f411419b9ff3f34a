"""A loaded model is the one that was asked for: in its dtype, at its revision, and with its own tokenizer."""

from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from huggingface_hub import errors
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.state_guard import fingerprint, placement

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """An empty download cache, and no network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def reversed_tokenizer():
    """The same words as `tiny.tokenizer`, under other ids."""
    vocabulary = {word: index for index, word in enumerate(tiny.SPECIALS + tiny.WORDS[::-1])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]")


def assert_scores_are_those_of(subject, model, tokenizer):
    text, answers = "the soup was", tokenizer.convert_tokens_to_ids(["good", "bad"])
    expected = model(torch.tensor([tokenizer.encode(text)])).logits[:, -1, answers]
    assert_close(subject.predict([text]), expected.detach())


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def t5():
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4)
    return transformers.T5ForConditionalGeneration(config)


def function_file(folder, body):
    (folder / "m.py").write_text(f"import torch, transformers\ndef build():\n    {body}\n")
    return f"{folder / 'm.py'}:build"


@pytest.mark.parametrize(("build", "dtype"), [(lambda: tiny.model("llama"), torch.bfloat16), (t5, torch.float16)])
@pytest.mark.parametrize("way", ["folder", "function", "sibling"])
def test_a_dtype_gives_the_model_that_transformers_gives(tmp_path, build, dtype, way):
    """It keeps Llama's rotary frequencies in float32, and the last layer of each of T5's MLPs."""
    model = build()
    source = saved(tmp_path / "model", model)
    expected = type(model).from_pretrained(source, dtype=dtype)
    assert {tensor.dtype for tensor in tensors(expected).values()} == {dtype, torch.float32}
    if way == "function":
        source = function_file(tmp_path, f"return transformers.{type(model).__name__}.from_pretrained({str(source)!r})")
    subject = cc.Subject.load(source, device="cpu", dtype=dtype)
    if way == "sibling":
        subject = subject.sibling(source)
    assert_close(tensors(subject.module), tensors(expected), atol=0, rtol=0)
    assert placement(subject.module)[1] == dtype


def test_fp8_weights_keep_their_scales(tmp_path, monkeypatch):
    """transformers keeps FP8 only beside a recent GPU, so the loader's result is made up."""
    model = tiny.model("llama").bfloat16()
    source, layer = saved(tmp_path / "model", model), model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(layer.weight.to(torch.float8_e4m3fn))
    layer.weight_scale_inv = nn.Parameter(torch.tensor(1.001))
    monkeypatch.setattr(type(model), "from_pretrained", lambda *args, **options: (model, {"missing_keys": []}))
    cc.Subject.load(source, device="cpu", dtype="bf16")
    assert layer.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(layer.weight_scale_inv, torch.tensor(1.001))
    assert placement(nn.Sequential(layer, nn.Linear(2, 2).bfloat16()))[1] == torch.bfloat16


def test_a_functions_model_is_cast_only_where_that_is_harmless(tmp_path):
    body = "m = torch.nn.Linear(2, 2); m.register_buffer('turn', torch.tensor(1j)); return m"
    model = cc.Subject.load(function_file(tmp_path, body), device="cpu", dtype="fp64").module
    assert (model.weight.dtype, model.turn.item()) == (torch.float64, 1j)
    with pytest.raises(cc.InputError, match="quantised"):
        cc.Subject.load(function_file(tmp_path, "return torch.nn.Linear(2, 2).to(torch.float8_e4m3fn)"), dtype="bf16")


@pytest.mark.parametrize("way", ["folder", "module", "function"])
def test_a_further_checkpoint_has_its_own_tokenizer(tmp_path, way):
    first = cc.Subject.load(saved(tmp_path / "a", tiny.model("llama"), tiny.tokenizer()), answers=tiny.ANSWERS)
    model, tokenizer = tiny.model("llama", seed=1), reversed_tokenizer()
    source = saved(tmp_path / "b", model, tokenizer)
    if way == "module":
        source = type(model).from_pretrained(source)
    if way == "function":
        saved(tmp_path / "c", model, tiny.tokenizer())
        parts = "transformers.LlamaForCausalLM.from_pretrained('c'), transformers.AutoTokenizer.from_pretrained('b')"
        source = function_file(tmp_path, f"return {parts}")
    assert_scores_are_those_of(first.sibling(source), model, tokenizer)
    assert_scores_are_those_of(first, tiny.model("llama"), tiny.tokenizer())


def test_a_checkpoint_without_a_tokenizer_borrows_one_that_fits(tmp_path):
    first = cc.Subject.load(saved(tmp_path / "a", tiny.model("llama"), tiny.tokenizer()))
    model = tiny.model("llama", seed=1)
    sibling = first.sibling(saved(tmp_path / "b", model)).configured(answers=tiny.ANSWERS)
    assert_scores_are_those_of(sibling, model, tiny.tokenizer())
    with pytest.raises(cc.InputError, match="has no tokenizer, and the first model's does not fit"):
        first.sibling(saved(tmp_path / "c", tiny.model("llama", vocab_size=40)))


def test_token_ids_are_no_answers_for_another_tokenizer(tmp_path):
    with pytest.raises(cc.InputError, match="Give the answers as texts"):
        tiny.subject("llama", answers=(7, 8)).sibling(saved(tmp_path / "b", tiny.model("llama"), reversed_tokenizer()))


@pytest.mark.parametrize("has_its_own", [True, False])
def test_a_further_checkpoint_has_its_own_image_processor(tmp_path, has_its_own):
    model, image = tiny.model("vit"), Image.new("RGB", (20, 20), (200, 30, 90))
    usual, own = (transformers.ViTImageProcessor(size=16, image_mean=[mean] * 3) for mean in (0.5, 0.1))
    first = cc.Subject.load(saved(tmp_path / "a", model, usual), device="cpu")
    first.predict([image])
    sibling = first.sibling(saved(tmp_path / "b", model, *[own][:has_its_own]))
    expected = model(**(own if has_its_own else usual)(image, return_tensors="pt")).logits
    assert_close(sibling.predict([image]), expected.detach())


def test_an_adapters_own_tokenizer_goes_before_its_base_models(tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.LlamaForCausalLM.from_pretrained(
        saved(tmp_path / "base", tiny.model("llama"), tiny.tokenizer())
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    folder = saved(tmp_path / "adapter", model, reversed_tokenizer())
    assert_scores_are_those_of(cc.Subject.load(folder, device="cpu", answers=tiny.ANSWERS), model, reversed_tokenizer())
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(cc.InputError, match=r"needs the base model.*does not exist"):
        cc.Subject.load(folder)


@pytest.mark.parametrize(("revision", "commit"), [(None, NEW), ("step1", OLD), (OLD, OLD)])
def test_the_revision_reaches_the_tokenizer_and_the_card(hub, revision, commit):
    versions = {OLD: (tiny.model("llama"), reversed_tokenizer()), NEW: (tiny.model("llama", 1), tiny.tokenizer())}
    repository = hub / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, at in [("step1", OLD), ("main", NEW)]:
        saved(repository / "snapshots" / at, *versions[at])
        (repository / "refs" / branch).write_text(at)
    subject = cc.Subject.load("someone/tiny", device="cpu", revision=revision, answers=tiny.ANSWERS)
    assert_scores_are_those_of(subject, *versions[commit])
    card = cc.audit(subject, tiny.taste_examples(10), ["model.layers.0@last"])
    assert card.boundary.revision == commit


@pytest.mark.parametrize("way", ["disk", "cpu"])
def test_offloaded_weights_count_in_the_fingerprint(tmp_path, way):
    accelerate = pytest.importorskip("accelerate")
    folder = saved(tmp_path / "model", tiny.model("llama").bfloat16())
    whole = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = fingerprint(whole)
    if way == "disk":
        places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "disk"}
        options = {"device_map": places | {"model.rotary_emb": "cpu"}, "offload_folder": tmp_path / "offloaded"}
        offloaded = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    else:
        offloaded = accelerate.cpu_offload(whole, torch.device("cpu"))
    assert fingerprint(offloaded) == expected
    assert offloaded.lm_head.weight.is_meta


def test_the_fingerprint_that_saved_subspaces_hold_is_unchanged():
    model = nn.Linear(3, 2)
    model.load_state_dict({"weight": torch.arange(6.0).reshape(2, 3), "bias": torch.ones(2)})
    assert fingerprint(model) == "4e486defa2e2d249"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./runs/finall", r"folder './runs/finall' does not exist\. Did you mean 'runs/final'"),
        ("runs/finall", r"folder 'runs/finall' does not exist.*Did you mean 'runs/final'"),
        ("run/final/", r"does not exist\. Did you mean 'runs/final'"),
        ("runs", r"has no config\.json.*Did you mean 'runs/final'"),
        ("runs/final/model.safetensors", "is a file"),
    ],
)
def test_a_wrong_path_is_named_as_one(tmp_path, source, message):
    tiny.model("bert").config.save_pretrained(tmp_path / "runs" / "final")
    safetensors.torch.save_file({}, tmp_path / "runs" / "final" / "model.safetensors")
    with pytest.raises(cc.InputError, match=message):
        cc.Subject.load(source)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "no model of that name"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
        (errors.HfHubHTTPError, "does not exist, and the Hub refused"),
    ],
)
def test_a_refusal_by_the_hub_is_named(monkeypatch, error, message):
    download = mock.Mock(side_effect=error("refused", response=mock.MagicMock()))
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    with pytest.raises(cc.InputError, match=message):
        cc.Subject.load("someone/model", revision="v2")
